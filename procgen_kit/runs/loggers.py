"""Feeds a run's loggers. Each has a process of its own, so none can stall, crash or disturb training."""

import json
import logging
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from procgen_kit.config.names import LOGGERS
from procgen_kit.config.schema import Experiment
from procgen_kit.system import project
from procgen_kit.system.errors import describe

log = logging.getLogger(__name__)
WAIT_SECONDS = 30.0
HURRIED_SECONDS = 2.0
GIVE_UP_SECONDS = 120.0  # after the run has ended, for a logger to finish by itself


class Loggers:
    def __init__(self, run: Path, experiment: Experiment) -> None:
        start = (str(run.resolve()), experiment.to_data()[experiment.name])
        self._feeds = [
            _Feed(run, name, options, start)
            for entry in experiment.config.loggers
            for name, options in entry.items()
        ]

    def send(self, method: str, *arguments: Any) -> None:
        for feed in self._feeds:
            feed.messages.put(json.dumps([method, arguments]))

    def close(self, hurried: bool = False) -> None:
        deadline = time.monotonic() + (HURRIED_SECONDS if hurried else WAIT_SECONDS)
        for feed in self._feeds:
            feed.messages.put(None)
        for feed in self._feeds:
            feed.join(max(0, deadline - time.monotonic()))
            if feed.is_alive():
                log.warning(
                    "The logger %s is still busy, and gets %g s more to end.", feed.name, GIVE_UP_SECONDS
                )


class _Feed(threading.Thread):
    def __init__(self, run: Path, name: str, options: dict[str, Any], start: tuple[Any, ...]) -> None:
        super().__init__(name=name, daemon=True)
        self.output = run / "loggers.log"
        self.messages: SimpleQueue[str | None] = SimpleQueue()
        self.messages.put(json.dumps([LOGGERS.get(name, name), start, options]))
        self.start()

    def run(self) -> None:
        command = [sys.executable, "-m", __name__]
        environ = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        with suppress(OSError), self.output.open("a") as output:
            # In a session of its own, so that Ctrl-C lets it write the last rows.
            pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": output, "text": True}
            child = subprocess.Popen(command, env=environ, start_new_session=True, **pipes)
            assert child.stdin
            with suppress(BrokenPipeError):
                while message := self.messages.get():
                    print(message, file=child.stdin, flush=True)
            cause, _ = child.communicate()
            if child.returncode:
                cause = cause.strip() or f"It ended with the status {child.returncode}; see {self.output}."
                log.warning("The logger %s failed, and the run goes on without it. %s", self.name, cause)


def _serve() -> None:
    """The logger's own process. Its stdout carries only the cause of a failure."""
    causes = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    messages: SimpleQueue[Any] = SimpleQueue()

    def read() -> None:
        for line in sys.stdin:
            messages.put(json.loads(line))
        messages.put(None)
        time.sleep(GIVE_UP_SECONDS)
        os._exit(1)

    threading.Thread(target=read, daemon=True).start()
    try:
        target, (run, experiment), options = messages.get()
        logger = project.import_target(target)(Path(run), experiment, **options)
        while message := messages.get():
            getattr(logger, message[0], lambda *_: None)(*message[1])
        getattr(logger, "close", lambda: None)()
    except Exception as error:
        print(describe(error), file=causes, flush=True)
        os._exit(1)


if __name__ == "__main__":
    _serve()

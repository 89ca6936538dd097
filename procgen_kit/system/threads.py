"""Runs users' code on threads that can be watched, cancelled and, if they hang, left behind."""

import logging
import math
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import closing
from queue import SimpleQueue
from typing import Any, TypeVar

from procgen_kit.system import clock
from procgen_kit.system.errors import Failed, format_frames

log = logging.getLogger(__name__)
Item = TypeVar("Item")
Result = TypeVar("Result")
START_SECONDS = 60.0  # imports give no sign of life
HANG_SECONDS = 4.0  # for cancelled work to notice
_TICK_SECONDS = 0.2


class Cancelled(BaseException):
    """The work must end now. It is no `Exception`, so that a user's `except` cannot swallow it."""


class Watchdog:
    """Watches one job for signs of life.

    Every env step and every pass through the model calls `beat`. That is where work is cancelled,
    and how `wait` tells slow work from stuck work.
    """

    def __init__(self, job: str = "Training") -> None:
        self.job = job
        self.deadline = math.inf  # by `clock.now`
        self.stuck = False  # a thread was left behind, and takes no more work
        self.busy: set[threading.Thread] = set()
        self._cancel_at = math.inf
        self._beats = 0

    def beat(self) -> None:
        self._beats += 1
        if clock.now() >= min(self.deadline, self._cancel_at):
            raise Cancelled

    def cancel(self, seconds: float = 0) -> None:
        """Ends the work at its first beat after so many seconds, or soon after that if it hangs."""
        self._cancel_at = min(self._cancel_at, clock.now() + seconds)

    def lift_limits(self) -> None:
        """For work that follows the job, such as playing its policy."""
        if not self.stuck:
            self.deadline = self._cancel_at = math.inf

    def wait(self, future: Future[Result], stall_seconds: float) -> Result:
        seen = self._beats
        since = clock.now()
        try:
            while not wait([future], _TICK_SECONDS).done:
                now = clock.now()
                if seen != self._beats:
                    seen = self._beats
                    since = now
                if now - since >= stall_seconds:
                    raise Failed(
                        f"{self.job} stalled: no progress for {stall_seconds:g} s. If this code is only "
                        f"slow, raise config.stall_timeout_s.\n{self._where()}"
                    )
                if stall_seconds < math.inf and now > self._cancel_at + HANG_SECONDS:
                    log.warning("This code did not return, and is left behind:\n%s", self._where().rstrip())
                    raise Cancelled
        except BaseException:
            self.stuck = True
            self._cancel_at = -math.inf  # the work ends at its next beat, if it has one
            raise
        return future.result()

    def run(self, work: Callable[[], Result], stall_seconds: float = math.inf) -> Result:
        """Does some work on a thread of its own. With no `stall_seconds`, it is always waited for."""
        with closing(Threads(1, self)) as thread:
            return self.wait(thread.submit(work), stall_seconds)

    def _where(self) -> str:
        """The stack of a busy thread: if possible, of one that is not just waiting for another."""
        frames = sys._current_frames()
        stacks = [traceback.extract_stack(frames[t.ident]) for t in list(self.busy) if t.ident in frames]
        stacks.sort(key=lambda stack: stack[-1].filename == threading.__file__)
        return format_frames(stacks[0]) if stacks else ""


class Threads:
    """A pool whose threads never keep the process alive. Each begins with `prepare`."""

    def __init__(self, count: int, watchdog: Watchdog, prepare: Callable[[], object] = lambda: None) -> None:
        self._watchdog = watchdog
        self._jobs: SimpleQueue[tuple[Future, Callable[[], Any]] | None] = SimpleQueue()
        self._threads = [
            threading.Thread(target=self._serve, args=[prepare], daemon=True) for _ in range(count)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def inside(self) -> bool:
        return threading.current_thread() in self._threads

    @property
    def width(self) -> int:
        """How many items `map` would work on at once."""
        return 1 if self.inside else max(1, len(self._threads))

    def submit(self, work: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        self._jobs.put((future, work))
        return future

    def map(self, work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Yields the results in the items' order. A pool's own thread does the work itself."""
        items = list(items)
        if self.width == 1 or len(items) == 1:
            yield from map(work, items)
            return
        futures = deque(self.submit(lambda item=item: work(item)) for item in items)  # type: ignore[misc]
        try:
            while futures:
                yield futures.popleft().result()
        finally:
            running = [future for future in futures if not future.cancel()]
            if not self._watchdog.stuck:
                wait(running)

    def close(self) -> None:
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join(0.05 if self._watchdog.stuck else 1)
        self._threads = []

    def _serve(self, prepare: Callable[[], object]) -> None:
        prepare()
        while job := self._jobs.get():
            self._do(*job)
            del job  # or an idle thread would hold on to its last batch

    def _do(self, future: Future, work: Callable[[], Any]) -> None:
        finish: Callable[[Any], None]
        if future.set_running_or_notify_cancel():
            self._watchdog.busy.add(threading.current_thread())
            try:
                finish = future.set_result
                outcome = work()
            except BaseException as error:
                finish = future.set_exception
                outcome = error
            self._watchdog.busy.discard(threading.current_thread())
            finish(outcome)

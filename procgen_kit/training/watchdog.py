"""Turns a hang into an error that shows where the code is stuck."""

import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from procgen_kit.errors import Failed, format_frames
from procgen_kit.learning import pulse
from procgen_kit.learning.config import Config

START_SECONDS, COMPILE_SECONDS = 60, 1200  # imports and torch.compile give no sign of life
_TICK_SECONDS = 0.5


@contextmanager
def watchdog(config: Config, starting: bool = False) -> Iterator[None]:
    """Raises `Failed` in the main thread once nothing has called `pulse.beat` for `stall_timeout_s`.

    It counts its own ticks rather than reading a clock, so a suspended process is not a stalled one.
    """
    main = threading.main_thread()
    if threading.current_thread() is not main:
        yield
        return
    done = threading.Event()
    timeout = max(config.stall_timeout_s, START_SECONDS * starting, COMPILE_SECONDS * config.torch_compile)

    def watch() -> None:
        seen, quiet = pulse.beats, 0.0
        while not done.wait(_TICK_SECONDS):
            seen, quiet = pulse.beats, (quiet + _TICK_SECONDS if seen == pulse.beats else 0.0)
            if quiet >= timeout:
                signal.pthread_kill(main.ident or 0, signal.SIGUSR2)

    def stalled(_: int, frame: Any) -> None:
        frames = sys._current_frames()
        lanes = [frames.get(t.ident or 0) for t in threading.enumerate() if t.name.startswith("lane")]
        busy = [lane for lane in lanes if lane and lane.f_code.co_name != "_worker"]
        raise Failed(
            f"Training stalled: no progress for {timeout:g} s. If this code is only slow, raise "
            f"config.stall_timeout_s.\n{format_frames(traceback.extract_stack((busy or [frame])[0]))}"
        )

    previous = signal.signal(signal.SIGUSR2, stalled)
    thread = threading.Thread(target=watch, name="watchdog", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        signal.signal(signal.SIGUSR2, previous)

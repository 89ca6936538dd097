"""A clock that stands still while the process is suspended, as by Ctrl-Z."""

import threading
import time

_LONGEST_TICK_SECONDS = 1.0


class _Clock:
    def __init__(self) -> None:
        self._lock = threading.RLock()  # a signal handler reads the clock too
        self._seconds = 0.0
        self._wall = time.monotonic()
        self._cpu = time.process_time()

    def now(self) -> float:
        """Seconds since some fixed moment.

        While work is under way, its watchdog reads the clock several times a second. So a long gap in
        which the process used no CPU is a suspension, and does not count.
        """
        with self._lock:
            wall = time.monotonic()
            cpu = time.process_time()
            self._seconds += min(wall - self._wall, _LONGEST_TICK_SECONDS + cpu - self._cpu)
            self._wall = wall
            self._cpu = cpu
            return self._seconds


now = _Clock().now

"""Signs of life. Every env step and every chunk of an update calls `beat`.

That is where long work is cancelled, and how the watchdog tells slow work from stuck work.
"""

import math
import time

beats = 0
cancel_at = math.inf  # on the clock of time.monotonic


class Cancelled(BaseException):
    """Time is up. It is no `Exception`, so that a user's `except` cannot swallow it."""


def beat() -> None:
    global beats
    beats += 1
    if time.monotonic() > cancel_at:
        raise Cancelled

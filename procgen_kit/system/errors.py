"""The two ways in which a command ends badly, and how a problem is worded."""

import difflib
import errno
import logging
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True)
class Problem:
    code: str
    file: str
    message: str
    fix: str
    line: int | None = None
    severity: Literal["error", "warning"] = "error"

    def __str__(self) -> str:
        place = self.file if self.line is None else f"{self.file}:{self.line}"
        return f"{place}: {self.message}\n    Fix: {self.fix}"


class Failed(RuntimeError):
    """The work began and failed: exit status 1."""


class Refused(ValueError):
    """The input or the machine was refused before work began: exit status 2."""

    def __init__(self, reason: str | list[Problem]) -> None:
        self.problems = [] if isinstance(reason, str) else reason
        super().__init__(reason if isinstance(reason, str) else "\n".join(map(str, reason)))


def suggest(word: object, options: Iterable[str]) -> str:
    """Names the option nearest to a misspelt word, or all of them if none is near."""
    by_lower = {option.lower(): option for option in options}
    near = difflib.get_close_matches(str(word).lower(), by_lower, n=1)
    if near:
        return f"Did you mean `{by_lower[near[0]]}`?"
    return f"Use one of: {', '.join(by_lower.values())}." if by_lower else "Remove it."


def describe(error: BaseException) -> str:
    """The cause of a failure, with the frames of the user's own code where there are any."""
    if isinstance(error, Failed | Refused):
        return str(error)
    if isinstance(error, OSError) and error.errno in DISK_FULL:
        return f"The disk is full ({error}). Free some space, then repeat the command."
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, OSError) and error.filename and not _users_own(frames):
        return f"Cannot use {error.filename}: {error.strerror}. Check that path and its permissions."
    cause = "".join(traceback.format_exception_only(error)).rstrip()
    if isinstance(error, SyntaxError) or (isinstance(error, ImportError) and not _users_own(frames)):
        return cause
    return f"{cause}\n{format_frames(frames)}".rstrip()


def format_frames(frames: list[traceback.FrameSummary]) -> str:
    return "".join(traceback.format_list(_users_own(frames) or frames[-8:]))


def _users_own(frames: list[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    libraries = (str(Path(__file__).parents[1]), str(Path(traceback.__file__).parent), "<")
    return [
        frame
        for frame in frames
        if not frame.filename.startswith(libraries) and "site-packages" not in frame.filename
    ]


@contextmanager
def logged(level: int) -> Iterator[list[str]]:
    """Collects what the kit tells its user, in a process whose output the user does not see."""
    messages: list[str] = []
    logger = logging.getLogger("procgen_kit")
    handler = logging.Handler(level)
    handler.emit = lambda record: messages.append(record.getMessage())  # type: ignore[method-assign]
    logger.setLevel(min(level, logger.getEffectiveLevel()))
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)

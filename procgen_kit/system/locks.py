"""Holds a folder for one process at a time."""

import errno
import fcntl
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from procgen_kit.system.errors import Refused

LOCK = ".lock"
POLL_SECONDS = 0.05
HEARTBEAT_SECONDS = 1.0
SILENT_SECONDS = 15.0  # after which the holder of a lock without flock is taken for dead
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextmanager
def locked(folder: Path, fix: str, seconds: float = 0) -> Iterator[None]:
    """Makes a folder and holds it, after waiting up to `seconds` for it. The lock ends with the process."""
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            stack.callback(os.close, descriptor)
            deadline = time.monotonic() + seconds
            while not _acquire(descriptor, folder, stack):
                if time.monotonic() >= deadline:
                    raise Refused(f"Another process is using {folder}. {fix}")
                time.sleep(POLL_SECONDS)
        except OSError as error:
            raise Refused(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from None
        yield


def _acquire(descriptor: int, folder: Path, stack: ExitStack) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        return _acquire_by_heartbeat(folder / f"{LOCK}.held", stack)
    stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked child may still have the descriptor
    return True


def _acquire_by_heartbeat(mark: Path, stack: ExitStack) -> bool:
    """For a file system without flock. The holder keeps touching a mark, so a killed one falls silent.

    Only changes of the mark's time are looked at, since the holder may be on a host with another clock.
    """
    with suppress(FileNotFoundError):
        seen = mark.lstat().st_mtime_ns
        deadline = time.monotonic() + SILENT_SECONDS
        while time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            if mark.lstat().st_mtime_ns != seen:
                return False
        mark.unlink()
    try:
        mark.touch(exist_ok=False)
    except FileExistsError:
        return False
    released = threading.Event()

    def beat() -> None:
        while not released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(mark)

    threading.Thread(target=beat, daemon=True).start()
    stack.callback(mark.unlink, missing_ok=True)
    stack.callback(released.set)
    return True

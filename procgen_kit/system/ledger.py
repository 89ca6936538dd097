"""What the kit has done for this user, kept in their cache folder, where no file that they are sent can lie.

It holds the code that their runs trained with, and marks for the files and runs that the kit made. If it
is lost, the kit only becomes more careful: it keeps a file, or asks for trust.
"""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path


def folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "procgen-kit")


def note(*fact: object) -> None:
    with suppress(OSError):
        _mark(fact).parent.mkdir(parents=True, exist_ok=True)
        _mark(fact).touch()


def knows(*fact: object) -> bool:
    return os.path.exists(_mark(fact))


def _mark(fact: tuple[object, ...]) -> Path:
    return folder() / "marks" / hashlib.sha256(json.dumps(fact, default=str).encode()).hexdigest()

"""Looks into a folder that a container wrote, without following any link in it."""

import os
import re
import stat
from pathlib import Path

MAX_BYTES = 8 * 2**20


def subfolders(folder: Path) -> list[Path]:
    try:
        with os.scandir(folder) as entries:
            return sorted(Path(entry.path) for entry in entries if entry.is_dir(follow_symlinks=False))
    except OSError:
        return []


def find_run(outputs: Path) -> Path | None:
    """The last folder there that holds a checkpoint. The container must have ended."""
    for run in reversed([outputs, *subfolders(outputs)]):
        checkpoints = run / "checkpoints"
        if checkpoints in subfolders(run) and any(
            re.fullmatch(r"step-\d+", p.name) for p in subfolders(checkpoints)
        ):
            return run
    return None


def read(path: Path) -> str:
    """The text of a regular file of modest size. Anything else, such as a link or a pipe, is empty."""
    try:
        if not stat.S_ISREG(path.lstat().st_mode):
            return ""
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            return file.read(MAX_BYTES).decode(errors="replace")
    except OSError:
        return ""

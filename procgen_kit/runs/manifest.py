"""Finds a run's checkpoints, and tells the whole ones from the damaged, without torch."""

import re
import zlib
from pathlib import Path

from procgen_kit.system.files import read_json

MANIFEST = "checkpoint.json"
MODEL = "model.safetensors"
STATE = "training.safetensors"
WRAPPERS = "wrappers.safetensors"  # only if a wrapper has a state


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def by_step(checkpoints: Path) -> list[Path]:
    """Newest first, by the number in the name: times change when a folder is copied."""
    found = [path for path in checkpoints.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=step_of, reverse=True)


def damage(checkpoint: Path) -> str | None:
    """What is wrong with it, if anything. One that lacks its training state can still be played."""
    if (manifest := read_json(checkpoint / MANIFEST)) is None:
        return f"{MANIFEST} is missing or unreadable"
    try:
        names = [MODEL]
        if (checkpoint / STATE).exists():
            names.append(STATE)
        if WRAPPERS in manifest["crc32"]:
            names.append(WRAPPERS)
        for name in names:
            if checksum(checkpoint / name) != manifest["crc32"][name]:
                return f"{name} has the wrong checksum"
    except (OSError, LookupError, TypeError) as error:
        return str(error)
    return None


def newest_whole(run: Path) -> Path | None:
    return next((path for path in by_step(run / "checkpoints") if not damage(path)), None)


def checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            total = zlib.crc32(block, total)
    return total

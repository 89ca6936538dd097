"""Reads files as people save them, and writes files that a crash cannot tear."""

import json
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import chardet
from filelock import FileLock, Timeout

from procgen_kit.system.errors import Problem, Refused

log = logging.getLogger(__name__)
FORMAT_VERSION = 1
MAX_TEXT_BYTES = 256 * 1024
_SEVEN_BIT = ("utf-7", "hz", "iso2022_kr", "iso2022_jp_2", "iso2022_jp_2004", "iso2022_jp_ext")


def decode(data: bytes) -> str:
    """Valid UTF-8 is always read as that. The excluded encodings could be mistaken for it."""
    found = chardet.detect(data, max_bytes=len(data) + 1, exclude_encodings=_SEVEN_BIT)
    return data.decode(found["encoding"] or "utf-8", errors="replace")


def read_text(path: Path) -> str:
    """A small text file, in whatever encoding it was saved."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        message = f"cannot be read: {error.strerror}"
        raise Refused([Problem("unreadable", str(path), message, "Check the path.")]) from None
    if len(data) > MAX_TEXT_BYTES:
        message = f"is larger than {MAX_TEXT_BYTES // 1024} KiB"
        raise Refused([Problem("unreadable", str(path), message, "Keep only settings in it.")])
    return decode(data)


def sync(path: Path) -> None:
    """Forces a file, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomic(path: Path, content: str | bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def check_writable(path: Path, option: str) -> None:
    """Refuses a file that could not be written, before the work that makes it begins."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") if path.exists() else tempfile.TemporaryFile(dir=path.parent):
            pass
    except OSError as error:
        raise Refused(
            f"{option} {path}: cannot be written ({error.strerror}). Choose another place."
        ) from None


def set_aside(path: Path) -> None:
    """Keeps a file that the kit is about to replace, but did not write in this form."""
    kept = path.with_name(f"{path.name}.kept-{path.stat().st_mtime_ns // 10**6}")
    write_atomic(kept, path.read_bytes())
    log.warning(
        "%s is not as the kit wrote it. It is written anew, and yours is kept as %s.", path, kept.name
    )


def write_json(path: Path, content: dict[str, Any]) -> None:
    if path.is_file() and read_json(path) is None:
        set_aside(path)
    write_atomic(path, json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any] | None:
    """What `write_json` stored, or None if the file is missing or damaged."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    if not isinstance(content, dict) or not isinstance(content.get("format_version"), int):
        return None
    if content["format_version"] > FORMAT_VERSION:
        raise Refused(
            f"{path} has format version {content['format_version']}, and this kit reads up to "
            f"{FORMAT_VERSION}. Update procgen-kit."
        )
    return content


@contextmanager
def locked(folder: Path, fix: str, seconds: float = 0) -> Iterator[None]:
    """Makes a folder and holds it for this process alone. The lock ends with the process."""
    try:
        held = FileLock(folder / ".lock").acquire(seconds)
    except Timeout:
        raise Refused(f"Another process is using {folder}. {fix}") from None
    except OSError as error:
        raise Refused(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from None
    with held:
        yield

"""Reads files as people save them. Writes them whole or not at all, and never through a link."""

import hashlib
import json
import logging
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import chardet

from procgen_kit.system import ledger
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


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a new file to fill, which then takes the place of one of the kit's own."""
    partial = path.with_name(f".partial-{secrets.token_hex(8)}{path.suffix}")
    try:
        yield partial
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomic(path: Path, content: str | bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


@contextmanager
def writing_for_user(path: Path) -> Iterator[Path]:
    """Like `replacing`, for a place that the user named. What the kit did not write there is kept."""
    with replacing(path) as partial:
        yield partial
        digest = _digest(partial)
        if path.is_symlink() or (path.exists() and not is_as_written(path) and _digest(path) != digest):
            set_aside(path)
    ledger.note("wrote", path.resolve(), digest)


def write_for_user(path: Path, content: str | bytes) -> None:
    with writing_for_user(path) as partial:
        partial.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)


def is_as_written(path: Path) -> bool:
    """Whether `writing_for_user` wrote this file here, and nobody has changed it since."""
    return path.is_file() and not path.is_symlink() and ledger.knows("wrote", path.resolve(), _digest(path))


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_writable(path: Path, option: str) -> None:
    """Refuses a file that could not be written, before the work that makes it begins."""
    if path.is_symlink() or (path.exists() and not path.is_file()):
        kind = "a link" if path.is_symlink() else "no plain file"
        raise Refused(f"{option} {path}: it is {kind}, so it cannot be written. Choose another name.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") if path.exists() else tempfile.TemporaryFile(dir=path.parent):
            pass
    except OSError as error:
        raise Refused(
            f"{option} {path}: cannot be written ({error.strerror}). Choose another place."
        ) from None


def set_aside(path: Path, reason: str = "is not as the kit wrote it") -> None:
    """Keeps a file that the kit is about to replace, under a name that is free."""
    number = path.lstat().st_mtime_ns // 10**6
    while os.path.lexists(kept := path.with_name(f"{path.name}.kept-{number}")):
        number += 1
    path.rename(kept)
    log.warning("%s %s. It is written anew, and the earlier one is kept as %s.", path, reason, kept.name)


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

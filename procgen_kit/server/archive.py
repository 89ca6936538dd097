"""Unpacks an uploaded .tar.gz: plain files and folders only, within limits."""

import gzip
import shutil
import tarfile
import zlib
from pathlib import Path, PurePosixPath
from typing import Any

from procgen_kit.competition.tree import MAX_ENTRIES, MAX_UNPACKED_BYTES, Tree, is_sendable
from procgen_kit.system.errors import Refused

_MAX_PADDING = 2**20
_HEADER_BYTES = 16 * 1024  # for one entry's name and attributes, which tarfile holds in memory


class TooLarge(Refused):
    pass


class _Metered:
    """Lets tarfile read only as much as it has been allowed."""

    def __init__(self, file: gzip.GzipFile) -> None:
        self.file = file
        self.allowed = _HEADER_BYTES

    def read(self, size: int) -> bytes:
        self.allowed -= size
        if self.allowed < 0:
            raise TooLarge(f"An entry's header is larger than {_HEADER_BYTES // 1024} KiB.")
        return self.file.read(size)


def unpack(archive: Path, target: Path, check_end: bool = True) -> Tree:
    """Only an archive that was accepted before may skip `check_end`."""
    files: dict[str, bool] = {}
    total = 0
    try:
        with gzip.GzipFile(archive) as unzipped:
            source: Any = _Metered(unzipped)
            with tarfile.open(fileobj=source, mode="r|", bufsize=4096) as entries:
                for count, entry in enumerate(entries, 1):
                    name = _checked_name(entry)
                    total += entry.size
                    if count > MAX_ENTRIES:
                        raise TooLarge(f"The archive has more than {MAX_ENTRIES} files. Leave some out.")
                    if total > MAX_UNPACKED_BYTES:
                        limit = MAX_UNPACKED_BYTES // 10**6
                        raise TooLarge(f"The archive unpacks to more than {limit} MB. Leave some files out.")
                    source.allowed = entry.size + _HEADER_BYTES
                    if entry.isreg():
                        files[name] = bool(entry.mode & 0o100)
                        _write(entries.extractfile(entry), target, name, files[name])
                end = entries.offset
            if check_end:
                _check_end(unzipped, end)
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ValueError, RecursionError) as error:
        if isinstance(error, Refused):
            raise
        raise Refused(f"The upload is no whole .tar.gz ({error}). Send it with `submit --server`.") from None
    return Tree(target, files)


def _check_end(unzipped: gzip.GzipFile, end: int) -> None:
    """tarfile takes a cut or damaged header for the end, and never reads as far as gzip's checksum."""
    unzipped.seek(end)
    rest = unzipped.read(_MAX_PADDING + 1)
    if not tarfile.BLOCKSIZE <= len(rest) <= _MAX_PADDING or rest.strip(b"\0"):
        raise ValueError("it is cut or damaged after an entry")


def _checked_name(entry: tarfile.TarInfo) -> str:
    path = PurePosixPath(entry.name)
    if path.is_absolute() or ".." in path.parts:
        problem = "points outside the archive"
    elif not (entry.isreg() or entry.isdir()) or entry.issparse() or entry.size < 0:
        problem = "is a link, a device or another special file"
    elif not is_sendable(entry.name):
        problem = "has too long, too deep or an unprintable name"
    else:
        return str(path)
    raise Refused(f"The entry {entry.name[:100]!a} {problem}. Send plain files with relative paths.")


def _write(content: Any, target: Path, name: str, executable: bool) -> None:
    path = target / name
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            shutil.copyfileobj(content, file)
    except (FileExistsError, NotADirectoryError):
        raise Refused(f"The archive has the name {name!a}, or one of its folders, twice.") from None
    path.chmod(0o755 if executable else 0o644)

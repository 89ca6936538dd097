"""Unpacks an uploaded .tar.gz: plain files and folders only, within limits."""

import gzip
import shutil
import tarfile
import zlib
from pathlib import Path, PurePosixPath
from typing import Any

from procgen_kit.competition.tree import Tree
from procgen_kit.errors import Refused

MAX_UPLOAD_BYTES = 100 * 10**6
MAX_UNPACKED_BYTES = 300 * 10**6
MAX_ENTRIES = 5000
MAX_DEPTH = 16
_HEADER_BYTES = 16 * 1024  # for one entry's name and attributes, which tarfile holds in memory


class TooLarge(Refused):
    pass


class _Metered:
    """Lets tarfile read only as much as it has been allowed."""

    def __init__(self, file: gzip.GzipFile) -> None:
        self.file, self.allowed = file, _HEADER_BYTES

    def read(self, size: int) -> bytes:
        self.allowed -= size
        if self.allowed < 0:
            raise TooLarge(f"An entry's header is larger than {_HEADER_BYTES // 1024} KiB.")
        return self.file.read(size)


def unpack(archive: Path, target: Path) -> Tree:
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
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ValueError, RecursionError) as error:
        if isinstance(error, Refused):
            raise
        raise Refused(f"The upload is no whole .tar.gz ({error}). Send it with `submit --server`.") from None
    return Tree(target, files)


def _checked_name(entry: tarfile.TarInfo) -> str:
    path = PurePosixPath(entry.name)
    if path.is_absolute() or ".." in path.parts:
        problem = "points outside the archive"
    elif not (entry.isreg() or entry.isdir()) or entry.issparse() or entry.size < 0:
        problem = "is a link, a device or another special file"
    elif not entry.name.isprintable() or len(path.parts) > MAX_DEPTH or len(entry.name.encode()) > 255:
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

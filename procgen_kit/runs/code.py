"""Which code made a run: its commit, and the user's files that its experiment imports."""

import ast
import hashlib
import logging
import re
import subprocess
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from procgen_kit.runs.migrations import SAME_CODE
from procgen_kit.system import ledger, project
from procgen_kit.system.files import set_aside, write_atomic
from procgen_kit.system.sources import follow_imports

log = logging.getLogger(__name__)
COPY = "code"  # a folder in the run's
Version = dict[str, Any]  # `commit`, `from_step`, and `files` with their hashes
MAX_COMMITS = 200  # of one file, that are searched for an earlier version of it


def locate(name: str) -> Path | None:
    """The user's file that an import would find under this name, apart from installed libraries."""
    own = [entry for entry in sys.path if not entry.startswith(sys.base_prefix) and "-packages" not in entry]
    places = [*project.import_roots(), *map(Path, own)]
    return next((root / name for root in places if (root / name).is_file()), None)


def modules_of(targets: list[str]) -> list[str]:
    return [target.partition(":")[0] for target in targets]


def users_files(targets: list[str]) -> dict[str, Path]:
    """The files that are imported for these targets, apart from the kit and installed libraries."""
    return follow_imports(locate, modules_of(targets))[0]


def snapshot(targets: list[str]) -> dict[str, bytes]:
    """The files as they are now. The user is about to train with them, so they are trusted from here on."""
    contents = {name: path.read_bytes() for name, path in sorted(users_files(targets).items())}
    for name, content in contents.items():
        _trust(name, content)
    return contents


def hashes(contents: dict[str, bytes]) -> dict[str, str]:
    return {name: hashed(content) for name, content in contents.items()}


def hashed(content: bytes) -> str:
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]


def keep(run: Path, contents: dict[str, bytes], earlier: list[Version], step: int) -> list[Version]:
    """Copies the code unless it is that of the last of the run's `earlier` versions. Returns them all."""
    now = {"commit": _commit(), "from_step": step, "files": hashes(contents)}
    if earlier and earlier[-1]["files"] == now["files"]:
        return earlier
    if earlier and earlier[-1]["from_step"] < step:
        before = run / f"{COPY}-until-{step}"
        if changed := edited([earlier[-1], now]):
            log.warning(
                "This run goes on with other code than it had so far: %s. The earlier is kept in %s.",
                ", ".join(changed),
                before,
            )
        with suppress(OSError):
            (run / COPY).rename(before)
    for name, content in contents.items():
        copy = run / COPY / name
        known = [version["files"].get(name) for version in (*earlier, now)]
        if copy.exists() and hashed(copy.read_bytes()) not in known:
            set_aside(copy)
        copy.parent.mkdir(parents=True, exist_ok=True)
        write_atomic(copy, content)
    return [*(version for version in earlier if version["from_step"] < step), now]


def versions_until(versions: list[Version], steps: int) -> list[Version]:
    """Those that had trained the weights after so many steps."""
    return [version for version in versions if version["from_step"] < max(steps, 1)]


def copy_at(run: Path, versions: list[Version], steps: int) -> Path:
    """The folder with the run's copy of the code that saved the weights after so many steps."""
    later = versions[len(versions_until(versions, steps)) :]
    return run / (f"{COPY}-until-{later[0]['from_step']}" if later else COPY)


def edited(versions: list[Version]) -> list[str]:
    """The files that are not the same in all of them, apart from the kit's own updates."""
    names = sorted({name for version in versions for name in version["files"]})
    digests = {name: {version["files"].get(name) for version in versions} for name in names}
    return [
        name
        for name in names
        if len(digests[name]) > 1 and not all(is_shipped(name, digest) for digest in digests[name])
    ]


def is_shipped(name: str, digest: str | None) -> bool:
    """Whether it is one of the kit's own files, in a version that computes what today's does."""
    return name in SAME_CODE and digest in (None, *SAME_CODE[name])


def trusted_source(name: str, digest: str) -> Path | None:
    """That version of a file, if the user has it now, has trained with it, or has it in their git history."""
    current = locate(name)
    if current and hashed(current.read_bytes()) == digest:
        return current
    if not re.fullmatch(r"[0-9a-f]{16}", digest) or not re.fullmatch(r"(\w+/)*\w+\.py", name):
        return None
    kept = _kept(name, digest)
    if not kept.is_file():
        commits = (
            _git("log", f"--max-count={MAX_COMMITS}", "--format=%H", "HEAD", "--", name).decode().split()
        )
        contents = (_git("show", f"{commit}:./{name}") for commit in commits)
        if (content := next((each for each in contents if hashed(each) == digest), None)) is not None:
            _trust(name, content)
    return kept if kept.is_file() and hashed(kept.read_bytes()) == digest else None


def has_trained_with(name: str, path: Path) -> bool:
    return _kept(name, hashed(path.read_bytes())).is_file()


def any_source(name: str, digest: str, copy: Path) -> Path | None:
    """That version of a file, to be read or copied. It may be the run's own copy, and must not be run."""
    own = copy / name
    if re.fullmatch(r"(\w+/)*\w+\.py", name) and own.is_file() and hashed(own.read_bytes()) == digest:
        return own
    return trusted_source(name, digest)


def meaning(name: str, digest: str, copy: Path) -> str:
    """The same for two versions of a file that differ only in comments, docstrings and layout."""
    if is_shipped(name, digest):
        digest = SAME_CODE[name][-1]
    source = any_source(name, digest, copy)
    return syntax_hash(source) if source else digest


def shipped_meaning(name: str) -> str | None:
    return meaning(name, SAME_CODE[name][-1], project.starter()) if name in SAME_CODE else None


def syntax_hash(path: Path) -> str:
    content = path.read_bytes()
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(content)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return hashed(content)
    for node in ast.walk(tree):
        if (
            isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
            and ast.get_docstring(node) is not None
        ):
            del node.body[0]
    return hashed(ast.dump(tree).encode())


def _kept(name: str, digest: str) -> Path:
    return ledger.folder() / "code" / digest / name


def _trust(name: str, content: bytes) -> None:
    kept = _kept(name, hashed(content))
    with suppress(OSError):  # without it, an edited file's runs need the user's word
        if not kept.is_file():
            kept.parent.mkdir(parents=True, exist_ok=True)
            write_atomic(kept, content)


def _commit() -> str | None:
    """It ends in `-dirty` if tracked files have changes."""
    return _git("describe", "--always", "--dirty", "--abbrev=40", "--exclude=*").decode().strip() or None


def _git(*arguments: str) -> bytes:
    """What git prints in the user's project, or nothing if it cannot."""
    with suppress(OSError):
        command = ["git", "-C", str(project.code_roots()[0]), *arguments]
        return subprocess.run(command, capture_output=True, check=False).stdout
    return b""

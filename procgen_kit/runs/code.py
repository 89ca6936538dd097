"""Which code made a run: its commit, and a copy of the user's files that its experiment imports."""

import hashlib
import logging
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from procgen_kit.system import project
from procgen_kit.system.errors import Refused
from procgen_kit.system.files import write_atomic
from procgen_kit.system.sources import follow_imports

log = logging.getLogger(__name__)
COPY = "code"  # a folder in the run's
Version = dict[str, Any]  # `commit`, `from_step`, and `files` with their hashes


def users_files(targets: list[str], roots: list[Path] | None = None) -> dict[str, Path]:
    """The files that are imported for these targets, apart from the kit and installed libraries."""
    own = [
        Path(entry)
        for entry in sys.path
        if not entry.startswith(sys.base_prefix) and "-packages" not in entry
    ]
    places = roots or [*project.import_roots(), *own]

    def locate(name: str) -> Path | None:
        return next((root / name for root in places if (root / name).is_file()), None)

    return follow_imports(locate, [target.partition(":")[0] for target in targets])[0]


def keep(run: Path, targets: list[str], earlier: list[Version], step: int) -> list[Version]:
    """Copies the code unless it is that of the last of the run's `earlier` versions. Returns them all."""
    contents = {name: path.read_bytes() for name, path in sorted(users_files(targets).items())}
    now = {"commit": _commit(), "from_step": step, "files": {k: _hashed(v) for k, v in contents.items()}}
    if earlier and not (changed := differing([earlier[-1], now])):
        return earlier
    if earlier and earlier[-1]["from_step"] < step:
        log.warning(
            "This run goes on with other code than it had so far: %s. The earlier is kept in %s.",
            ", ".join(changed),
            before := run / f"{COPY}-until-{step}",
        )
        with suppress(OSError):
            (run / COPY).rename(before)
    for name, content in contents.items():
        (run / COPY / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomic(run / COPY / name, content)
    return [*(version for version in earlier if version["from_step"] < step), now]


def differing(versions: list[Version]) -> list[str]:
    """The files that are not the same in all of them."""
    names = {name for version in versions for name in version["files"]}
    return sorted(name for name in names if len({version["files"].get(name) for version in versions}) > 1)


def check_playable(run: Path, targets: list[str]) -> None:
    """A stored policy runs the caller's own code. What its folder holds runs only if the caller asks."""
    copies = users_files(targets, [run / COPY])
    found = users_files(targets)
    ask = f"If you trust the copy that came with it, set {project.CODE_VARIABLE}={run / COPY}"
    roots = [root.resolve() for root in project.import_roots()]
    for name, path in found.items():
        root = path.resolve().parents[len(Path(name).parts) - 1]
        if run.resolve() in path.resolve().parents and not (
            root in roots and root.is_relative_to(run.resolve())
        ):
            raise Refused(f"{run} names code in its own folder, {path}, which is not run unasked. {ask}.")
    if missing := sorted(
        copies.keys() - found.keys() & {name for name in copies if _is_named(name, targets)}
    ):
        raise Refused(f"The policy in {run} needs {', '.join(missing)}, which is not here. {ask}.")
    if changed := [
        k for k in copies if k in found and _hashed(copies[k].read_bytes()) != _hashed(found[k].read_bytes())
    ]:
        log.info(
            "%s has changed since it trained this policy, and is used as it is now. %s.",
            ", ".join(changed),
            ask,
        )


def _is_named(name: str, targets: list[str]) -> bool:
    module = name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    return any(target.startswith(f"{module}:") for target in targets)


def _hashed(content: bytes) -> str:
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]


def _commit() -> str | None:
    """It ends in `-dirty` if tracked files have changes."""
    command = [
        "git",
        "-C",
        str(project.code_roots()[0]),
        "describe",
        "--always",
        "--dirty",
        "--abbrev=40",
        "--exclude=*",
    ]
    with suppress(OSError):
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip() or None
    return None

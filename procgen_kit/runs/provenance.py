"""Makes sure that a stored policy is played by the code that trained it, or by its equal."""

import importlib
import logging
import sys
from collections.abc import Callable
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from typing import Any

from procgen_kit.runs import code
from procgen_kit.runs.trust import how_to_trust
from procgen_kit.system import project
from procgen_kit.system.errors import Refused
from procgen_kit.system.sources import follow_imports

log = logging.getLogger(__name__)


def earlier_code(
    run: Path, targets: list[str], trained: dict[str, str], copy: Path, gives_same_outputs: Callable[[], bool]
) -> dict[str, Any]:
    """The objects behind `targets`, if today's files would not do. `trained` has each file's hash.

    The first target is the model, and `gives_same_outputs` tries today's.
    """
    needed = _needed(targets, trained, copy)
    changed = [name for name in needed if not _is_unchanged(name, trained[name], copy)]
    if not changed:
        return {}
    originals = {name: path for name in changed if (path := code.trusted_source(name, trained[name]))}
    listed = ", ".join(changed)
    if len(originals) == len(changed):
        log.info("%s has changed since it trained this policy, so its earlier version plays it.", listed)
        return _import_with(originals, [*needed, *code.users_files(targets)], targets)
    if missing := [name for name in changed if not code.locate(name)]:
        raise Refused(
            f"The policy in {run} needs {', '.join(missing)}, which is not here. {how_to_trust(copy)}"
        )
    if not set(changed) & set(_needed(targets[1:], trained, copy)) and gives_same_outputs():
        return {}
    fix = how_to_trust(copy) if copy.is_dir() else "Restore the earlier version."
    raise Refused(
        f"{listed} has changed since it trained the policy in {run}, and could give a wrong score. {fix}"
    )


def _needed(targets: list[str], trained: dict[str, str], copy: Path) -> list[str]:
    """The files that these targets imported in training."""

    def locate(name: str) -> Path | None:
        if name not in trained:
            return None
        current = code.locate(name)
        if current and _is_unchanged(name, trained[name], copy):
            return current
        return code.any_source(name, trained[name], copy) or current or copy / name

    return list(follow_imports(locate, code.modules_of(targets))[0])


def _is_unchanged(name: str, digest: str, copy: Path) -> bool:
    current = code.locate(name)
    if current is None:
        return False
    now = code.hashed(current.read_bytes())
    if now == digest or (code.is_shipped(name, now) and code.is_shipped(name, digest)):
        return True
    return code.syntax_hash(current) == code.meaning(name, digest, copy)


class _Originals(MetaPathFinder):
    """Serves some modules from other files. Each still takes the project's file for its own place."""

    def __init__(self, originals: dict[str, Path]) -> None:
        self.files = {_module_of(name): (name, path) for name, path in originals.items()}

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if fullname not in self.files:
            return None
        name, original = self.files[fullname]
        place = code.locate(name) or project.code_roots()[0] / name
        folders = [str(place.parent)] if place.name == "__init__.py" else None
        spec = spec_from_file_location(fullname, original, submodule_search_locations=folders)
        assert spec
        spec.origin = str(place)
        return spec


def _import_with(originals: dict[str, Path], files: list[str], targets: list[str]) -> dict[str, Any]:
    """Imports all the files anew, and then puts back the modules that the process had."""
    packages = {_module_of(name).partition(".")[0] for name in files}

    def take_modules() -> dict[str, Any]:
        names = [name for name in sys.modules if name.partition(".")[0] in packages]
        return {name: sys.modules.pop(name) for name in names}

    before = take_modules()
    finder = _Originals(originals)
    sys.meta_path.insert(0, finder)
    try:
        return {target: project.import_target(target) for target in targets}
    finally:
        sys.meta_path.remove(finder)
        take_modules()
        sys.modules.update(before)
        importlib.invalidate_caches()


def _module_of(name: str) -> str:
    return name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")

"""What a submission imports, and whether its image will have it."""

import re
import sys
from collections.abc import Iterator
from importlib.metadata import packages_distributions

from packaging.utils import canonicalize_name

from procgen_kit.competition.tree import Tree
from procgen_kit.system.errors import Problem
from procgen_kit.system.files import read_text
from procgen_kit.system.pins import parse_pins
from procgen_kit.system.repin import CHOSEN_BY_TORCH
from procgen_kit.system.sources import Place, follow_imports


def imported_files(tree: Tree, source: str, modules: list[str]) -> tuple[list[str], dict[str, Place]]:
    """The repository's files behind these modules, and where they need a package from outside it."""
    files, needed = follow_imports(
        lambda name: tree.root / name if tree.is_plain(name) else None, modules, source
    )
    inside = {name for name in needed if (tree.root / name).is_dir() or tree.is_plain(f"{name}.py")}
    return list(files), {name: place for name, place in needed.items() if name not in inside}


def unpinned_imports(tree: Tree, outside: dict[str, Place]) -> Iterator[Problem]:
    """Packages that are installed here, so that a trial would pass, but that the image will lack."""
    pins = parse_pins(read_text(tree.root / "requirements.txt"))
    providers = packages_distributions()
    # A package may also be named by a URL, or be installed by the Dockerfile itself.
    text = " ".join([*(line for _, line in pins.loose), read_text(tree.root / "Dockerfile")])
    text += " " + " ".join(re.findall(r"(?m)^([\w.-]+)\s*@", read_text(tree.root / "requirements.txt")))
    known = {*pins.versions, *map(canonicalize_name, re.findall(r"\w[\w.-]*", text))}
    for module, (file, line) in sorted(outside.items()):
        names = (
            []
            if module in sys.stdlib_module_names
            else list(map(canonicalize_name, providers.get(module, [])))
        )
        if names and not any(name in known or CHOSEN_BY_TORCH.fullmatch(name) for name in names):
            fix = f"Add {names[0]} to the dependencies in pyproject.toml, and run ./run.sh pin."
            yield Problem(
                "import-unpinned", file, f"needs {module}, which requirements.txt does not pin", fix, line
            )

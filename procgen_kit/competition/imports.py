"""Follows a submission's imports by parsing, without running any of its code."""

import ast
import re
import sys
import warnings
from collections.abc import Iterator
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.utils import canonicalize_name

from procgen_kit.competition.tree import Tree
from procgen_kit.system.errors import Problem, Refused
from procgen_kit.system.files import read_text
from procgen_kit.system.pins import parse_pins
from procgen_kit.system.repin import CHOSEN_BY_TORCH

Place = tuple[str, int | None]  # a file and a line


def follow_imports(tree: Tree, source: str, modules: list[str]) -> tuple[set[str], dict[str, Place]]:
    """The repository's files behind these modules, and where they need a package from outside it."""
    files: set[str] = set()
    outside: dict[str, Place] = {}
    todo: list[tuple[str, Place | None]] = [(module, (source, None)) for module in modules]
    while todo:
        module, place = todo.pop()
        parts = module.split(".")
        if parts[0] == "procgen_kit" or not all(part.isidentifier() for part in parts):
            continue
        if place and not (tree.root / parts[0]).is_dir() and not tree.is_plain(f"{parts[0]}.py"):
            outside.setdefault(parts[0], place)
        stems = ["/".join(parts[: length + 1]) for length in range(len(parts))]
        for name in (stem + ending for stem in stems for ending in (".py", "/__init__.py")):
            if name not in files and tree.is_plain(name):
                files.add(name)
                todo += _imports(tree.root, name)
    return files, outside


def unpinned_imports(tree: Tree, outside: dict[str, Place]) -> Iterator[Problem]:
    """Packages that are installed here, so that a trial would pass, but that the image will lack."""
    pins, providers = parse_pins(read_text(tree.root / "requirements.txt")), packages_distributions()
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


def _imports(root: Path, name: str) -> Iterator[tuple[str, Place | None]]:
    """Each imported module, with its place unless the code can do without it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = list(ast.walk(ast.parse(read_text(root / name))))
    except (
        Refused,
        SyntaxError,
        ValueError,
        RecursionError,
        MemoryError,
    ):  # running it will say what is wrong
        return
    guards: list[ast.Try | ast.If] = [node for node in nodes if isinstance(node, ast.Try) and node.handlers]
    guards += [
        n for n in nodes if isinstance(n, ast.If) and re.search("TYPE_CHECKING|__main__", ast.dump(n.test))
    ]
    optional = {inner for guard in guards for statement in guard.body for inner in ast.walk(statement)}
    package = Path(name).parent.parts
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            above: tuple[str | None, ...] = ()
            if isinstance(node, ast.ImportFrom):
                above = (*(package[: len(package) - node.level + 1] if node.level else ()), node.module)
            for alias in node.names:
                module = ".".join(filter(None, (*above, alias.name))).removesuffix(".*")
                yield module, None if node in optional else (name, node.lineno)

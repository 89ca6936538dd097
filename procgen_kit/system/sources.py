"""Follows the imports of a user's code by parsing, without running any of it."""

import ast
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from procgen_kit.system.errors import Refused
from procgen_kit.system.files import read_text

Place = tuple[str, int | None]  # a file and a line


def follow_imports(
    locate: Callable[[str], Path | None], modules: list[str], source: str = ""
) -> tuple[dict[str, Path], dict[str, Place]]:
    """The files behind these modules that `locate` finds, and where each package is first needed."""
    files: dict[str, Path] = {}
    needed: dict[str, Place] = {}
    todo: list[tuple[str, Place | None]] = [(module, (source, None)) for module in modules]
    while todo:
        module, place = todo.pop()
        parts = module.split(".")
        if parts[0] == "procgen_kit" or not all(part.isidentifier() for part in parts):
            continue
        if place:
            needed.setdefault(parts[0], place)
        stems = ["/".join(parts[: length + 1]) for length in range(len(parts))]
        for name in (stem + ending for stem in stems for ending in (".py", "/__init__.py")):
            if name not in files and (path := locate(name)):
                files[name] = path
                todo += _imports(path, name)
    return files, needed


def _imports(path: Path, name: str) -> Iterator[tuple[str, Place | None]]:
    """Each imported module, with its place unless the code can do without it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = list(ast.walk(ast.parse(read_text(path))))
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

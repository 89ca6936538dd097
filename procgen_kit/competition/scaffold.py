"""Writes a new submission repository. It carries the kit, which is on no package index."""

import shutil
import tomllib
from pathlib import Path

from procgen_kit.competition.tree import git
from procgen_kit.system import project
from procgen_kit.system.errors import Refused


def write_repository(target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(path.name != ".git" for path in target.iterdir())):
        raise Refused(f"{target} is not empty, and nothing is overwritten. Choose a new folder.")
    starter = project.starter()
    # The list of starter files stands once: where the wheel is told to carry them.
    build = tomllib.loads((starter / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
    sources = {name: starter / name for name in build["targets"]["wheel"]["force-include"]}
    if any(source in target.resolve().parents for source in (*sources.values(), project.PACKAGE)):
        raise Refused(f"{target} lies within the files that would be copied. Choose another folder.")
    target.mkdir(parents=True, exist_ok=True)
    for name, source in {**sources, project.PACKAGE.name: project.PACKAGE}.items():
        if source.is_dir():
            shutil.copytree(
                source,
                target / name,
                ignore=shutil.ignore_patterns("__pycache__", "starter", ".ipynb_checkpoints"),
            )
        else:
            shutil.copyfile(source, target / name)
    (target / "run.sh").chmod(0o755)
    for arguments in (
        ("init", "--quiet", "--initial-branch=main"),
        ("add", "--all"),
        ("add", "--chmod=+x", "run.sh"),
    ):
        git(target, *arguments)

"""Writes a new submission repository. It carries the kit, which is on no package index."""

import shutil
from pathlib import Path

from procgen_kit.competition.tree import git
from procgen_kit.system import project
from procgen_kit.system.errors import Refused

# Only the files on this list are copied: an organiser's folders may also hold a solution or a secret round.
STARTER_FILES = Path(__file__).with_name("starter-files.txt")
README = Path(__file__).with_name("starter-readme.md")


def write_repository(target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(path.name != ".git" for path in target.iterdir())):
        raise Refused(f"{target} is not empty, and nothing is overwritten. Choose a new folder.")
    sources = {"README.md": README}
    for name in STARTER_FILES.read_text().splitlines():
        home = project.PACKAGE.parent if name.startswith(f"{project.PACKAGE.name}/") else project.starter()
        if (home / name).is_file():  # an organiser may have removed one
            sources[name] = home / name
    for name, source in sources.items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target / name)
    (target / "run.sh").chmod(0o755)
    git(target, "init", "--quiet", "--initial-branch=main")
    git(target, "add", "--all")
    git(target, "add", "--chmod=+x", "run.sh")

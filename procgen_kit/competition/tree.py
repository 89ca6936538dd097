"""The files of a submission: what git tracks, less what an evaluator would never see."""

import hashlib
import os
import shutil
import subprocess
import tarfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

from procgen_kit.system import project
from procgen_kit.system.errors import Refused

MAX_FILE_BYTES = 30 * 10**6
# What a server takes.
MAX_UPLOAD_BYTES = 100 * 10**6
MAX_UNPACKED_BYTES = 300 * 10**6
MAX_ENTRIES = 5000
MAX_DEPTH = 16
ZOO = "zoo"  # the rules forbid pretrained weights, so it is never sent
# Left out of a folder that is no git repository.
_NEVER = {".git", ".venv", "outputs", "server-data", "__pycache__"}


def git(root: Path, *arguments: str, may_fail: bool = False) -> subprocess.CompletedProcess[str]:
    if not shutil.which("git"):
        raise Refused("git is not installed. Install it, then repeat the command.")
    command = ["git", "-C", str(root), *arguments]
    environ = {**os.environ, "LC_ALL": "C"}
    done = subprocess.run(
        command, env=environ, capture_output=True, text=True, errors="surrogateescape", check=False
    )
    if done.returncode and not may_fail:
        raise Refused(
            f"git {arguments[0]} failed in {root}. Mend that, then repeat the command:\n{done.stderr.strip()}"
        )
    return done


def in_repository(root: Path) -> bool:
    """Any failure of git but "there is no repository" is refused: it says nothing of what is tracked."""
    if (
        "not a git repository" in git(root, "rev-parse", may_fail=True).stderr
        and not (root / ".git").exists()
    ):
        return False
    return git(root, "rev-parse").returncode == 0


def is_sendable(name: str) -> bool:
    return name.isprintable() and len(PurePosixPath(name).parts) <= MAX_DEPTH and len(name.encode()) <= 255


def require_root() -> Path:
    root = project.submission_root()
    if root is None:
        raise Refused(
            "This is no submission folder: it has no aicrowd.json. Make one with: procgen-kit init DIR"
        )
    return root


@dataclass
class Tree:
    root: Path
    files: dict[str, bool]  # each path, and whether it is executable
    in_git: bool = False

    @classmethod
    def of_checkout(cls, root: Path) -> "Tree":
        """The tracked files, with the content that they have now."""
        if not in_repository(root):
            return cls.of_folder(root)
        listing = git(root, "ls-files", "--stage", "-z")
        entries = [entry.split("\t", 1) for entry in listing.stdout.split("\0") if entry]
        files = {name: stage.startswith("100755") for stage, name in entries}
        return cls(root, {name: bit for name, bit in files.items() if os.path.lexists(root / name)}, True)

    @classmethod
    def of_folder(cls, root: Path) -> "Tree":
        """Asks no git: an uploaded folder's own git settings could name programs to run."""
        files = {}
        for parent, folders, names in os.walk(root):
            folders[:] = [name for name in folders if name not in _NEVER]
            for name in names:
                path = Path(parent, name)
                files[str(path.relative_to(root))] = bool(path.lstat().st_mode & 0o100)
        return cls(root, files)

    def is_plain(self, name: str) -> bool:
        """Whether it is a regular file, with no link anywhere in its path."""
        path = self.root.resolve() / name
        return path.is_file() and path.resolve() == path

    def sent(self) -> list[str]:
        """The files that reach an evaluator."""
        plain = (
            name for name in sorted(self.files) if self.is_plain(name) and not name.startswith(f"{ZOO}/")
        )
        return [name for name in plain if (self.root / name).stat().st_size <= MAX_FILE_BYTES]

    def in_image(self) -> list[str]:
        from docker.utils.build import PatternMatcher

        sent = self.sent()
        text = (self.root / ".dockerignore").read_text(errors="replace") if ".dockerignore" in sent else ""
        patterns = [line.strip() for line in text.splitlines() if line.strip() and not line.startswith("#")]
        matcher = PatternMatcher([".git", ".venv", "outputs", *patterns, "!Dockerfile"])
        # A pattern such as **/.ssh names a folder, which the matcher compares with whole paths only.
        folders = PatternMatcher([pattern for pattern in patterns if pattern.startswith("**/")])
        return [
            name
            for name in sent
            if not matcher.matches(name) and not any(folders.matches(str(p)) for p in Path(name).parents[:-1])
        ]

    def digest(self) -> str:
        total = hashlib.sha256()
        for name in self.sent():
            content = hashlib.sha256((self.root / name).read_bytes()).hexdigest()
            total.update(os.fsencode(f"{name}\0{self.files[name]}\0{content}\0"))
        return total.hexdigest()

    def write_archive(self, names: list[str], file: IO[bytes], compressed: bool = False) -> None:
        """Owners, times and umasks are left out, so that equal trees share Docker's cache."""
        with tarfile.open(fileobj=file, mode="w:gz" if compressed else "w") as archive:
            for name in names:
                entry = tarfile.TarInfo(name)
                entry.size = (self.root / name).stat().st_size
                entry.mode = 0o755 if self.files[name] else 0o644
                with (self.root / name).open("rb") as content:
                    archive.addfile(entry, content)
        file.seek(0)

    def copy_to(self, target: Path) -> None:
        for name in self.in_image():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.root / name, target / name)
            (target / name).chmod(0o755 if self.files[name] else 0o644)

"""Finds files that usually hold secrets, among those that a submission would send."""

import shlex
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import PurePosixPath

from procgen_kit.competition.tree import Tree
from procgen_kit.system.errors import Problem

# The names of files and folders that .dockerignore keeps out of the image.
PATTERNS = (
    *(".env", ".env.*", ".aws", ".ssh", ".netrc", ".pypirc", ".git-credentials"),
    *("id_rsa*", "id_ecdsa*", "id_ed25519*", "*.pem", "*.key"),
)
_HARMLESS = (".env.example", ".env.sample", ".env.template", "id_*.pub")


def is_secret(name: str) -> bool:
    parts = PurePosixPath(name.lower()).parts
    if any(fnmatch(parts[-1], pattern) for pattern in _HARMLESS):
        return False
    return any(fnmatch(part, pattern) for part in parts for pattern in PATTERNS)


def secret_files(tree: Tree) -> Iterator[Problem]:
    for name in filter(is_secret, sorted(tree.files) if tree.in_git else ()):
        command = f"git rm --cached {shlex.quote(name)}"
        fix = f"Add it to .gitignore, and run: {command}. If it is no secret, rename it."
        yield Problem("secret-file", name, "looks like a secret, and `submit` would send it", fix)

"""Submits by pushing a tag. It never commits for the user."""

import re
import unicodedata
from pathlib import Path
from typing import Any

from procgen_kit.competition.secrets import is_secret
from procgen_kit.competition.tree import git, in_repository
from procgen_kit.competition.validate import validate
from procgen_kit.system.errors import Failed, Problem, Refused

PREFIX = "submission-"
TAG_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}"


def checked_name(text: str, kind: str) -> str:
    """The name of a team or of an upload, as it was typed but for the spaces around its words."""
    name = unicodedata.normalize("NFC", " ".join(text.split()))
    if not 1 <= len(name) <= 64 or not name.replace("\u200c", "").replace("\u200d", "").isprintable():
        raise Refused(f"{text[:100]!a} cannot name a {kind}. Use 1 to 64 printable characters.")
    return name


def clean_commit(root: Path) -> str:
    """The commit to submit, if nothing is left uncommitted."""
    head = in_repository(root) and git(root, "rev-parse", "--verify", "HEAD", may_fail=True)
    if not head or head.returncode:
        raise Refused(f"{root} has no commit. Run: git init; git add -A; git commit")
    if Path(git(root, "rev-parse", "--show-toplevel").stdout.strip()).resolve() != root.resolve():
        raise Refused(f"{root} is a folder within another repository. Make it one of its own: git init")
    if changes := git(root, "status", "--porcelain", "--untracked-files=normal").stdout:
        raise Refused(
            "These uncommitted changes would not be submitted. Commit, "
            f"ignore or undo them:\n{changes.rstrip()}"
        )
    return head.stdout.strip()


def require_valid(root: Path) -> None:
    report = validate(root)
    if not report["ok"]:
        raise Refused([Problem(**problem) for problem in report["problems"]])


def _refuse_secrets_in_history(root: Path, remote: str) -> None:
    """A push sends every commit that the remote lacks, with the files that have been removed since."""
    options = ["--name-only", "--format=", "--no-renames", "--diff-filter=A", "-z"]
    added = git(root, "log", *options, "HEAD", "--not", f"--remotes={remote}").stdout.split("\0")
    tracked = git(root, "ls-files", "-z").stdout.split("\0")  # `validate` names these
    if found := sorted({name for name in added if name and is_secret(name)} - set(tracked)):
        raise Refused(
            f"Earlier commits hold {', '.join(found)}, which looks like a secret, and the push would send "
            "them. "
            "Submit from a branch without them: git checkout --orphan clean && git commit"
        )


def submit_tag(root: Path, name: str, remote: str | None, dry_run: bool) -> dict[str, Any]:
    if not re.fullmatch(TAG_PATTERN, name) or ".." in name or name.endswith((".", ".lock")):
        raise Refused(f"`{name}` cannot name a git tag. Use up to 64 letters, digits, dots and dashes.")
    commit = clean_commit(root)
    tag = PREFIX + name.removeprefix(PREFIX)
    branch = git(root, "symbolic-ref", "--quiet", "--short", "HEAD", may_fail=True).stdout.strip()
    if not branch:
        raise Refused("HEAD is on no branch. Run: git switch -c NAME")
    remotes = git(root, "remote").stdout.split()
    # A clone's `origin` is usually the kit's own repository, so a remote named aicrowd comes first.
    remote = remote or ("aicrowd" if "aicrowd" in remotes else "origin")
    if remote not in remotes:
        raise Refused(
            f"There is no git remote `{remote}`. Add it (git remote add {remote} URL), "
            "or choose one with --remote."
        )
    listing = git(root, "ls-remote", "--tags", "--", remote, may_fail=True)
    if listing.returncode:
        raise Failed(f"The remote `{remote}` cannot be reached:\n{listing.stderr.strip()}")
    for line in (
        listing.stdout + git(root, "show-ref", "--tags", "--dereference", may_fail=True).stdout
    ).splitlines():
        target, reference = line.split()
        used = reference.removeprefix("refs/tags/").removesuffix("^{}")
        if used == tag:
            raise Refused(f"The tag {tag} is already used. Choose another name.")
        if target == commit and used.startswith(PREFIX):
            raise Refused(
                f"This commit is already submitted as {used}, and would not be evaluated again. "
                "Commit a change."
            )
    _refuse_secrets_in_history(root, remote)
    require_valid(root)

    if not dry_run:
        made = git(root, "tag", "--annotate", "--message", tag, tag, commit, may_fail=True)
        if made.returncode:
            raise Failed(f"git could not make the tag:\n{made.stderr.strip()}")
        try:
            pushed = git(
                root,
                "push",
                "--atomic",
                "--no-follow-tags",
                "--",
                remote,
                f"refs/heads/{branch}",
                f"refs/tags/{tag}",
                may_fail=True,
            )
            if pushed.returncode:
                raise Failed(
                    f"The push failed, so nothing is submitted and no tag is left:\n{pushed.stderr.strip()}"
                )
        except BaseException:
            git(root, "tag", "--delete", tag)
            raise
    return {"tag": tag, "commit": commit, "branch": branch, "remote": remote, "submitted": not dry_run}

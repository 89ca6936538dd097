import re
import tomllib

import pytest
from helpers import ROOT, commit, edit, git, kit

from procgen_kit.competition import scaffold, submit, validate
from procgen_kit.competition.client import Client
from procgen_kit.system import project
from procgen_kit.system.errors import Failed, Refused


@pytest.fixture
def remote(repository, tmp_path, monkeypatch):
    """A local bare repository. In this process, validation leaves out its slow trial."""
    monkeypatch.setattr(validate, "_try_out", lambda tree, round_: None)
    git(tmp_path, "init", "--bare", "remote.git")
    git(repository, "remote", "add", "origin", tmp_path / "remote.git")
    return tmp_path / "remote.git"


def send(repository, name="v1", remote=None, dry_run=False):
    return submit.submit_tag(repository, name, remote, dry_run)


@pytest.mark.slow
def test_pushes_an_annotated_tag_with_the_branch(repository, remote):
    result, _ = kit("submit", "v1", cwd=repository)
    assert git(remote, "cat-file", "-t", "submission-v1").strip() == "tag"
    assert git(remote, "rev-parse", "main", "submission-v1^{}").split() == [result["commit"]] * 2


def test_a_dry_run_sends_nothing(repository, remote):
    assert send(repository, dry_run=True)["submitted"] is False
    assert git(remote, "for-each-ref") == git(repository, "tag") == ""


def test_refusals_change_nothing(repository, remote):
    send(repository)
    git(repository, "tag", "--delete", "submission-v1")  # the remote still knows
    with pytest.raises(Refused, match="already submitted as submission-v1"):
        send(repository, "v2")
    edit(repository / "aicrowd.json", "true", "false")
    with pytest.raises(Refused, match=r"(?s)uncommitted.*aicrowd\.json"):
        send(repository, "v2")
    commit(repository)
    for arguments, said in (
        (["v1"], "already used"),
        (["v2", "gone"], "no git remote"),
        (["a b"], "cannot name"),
    ):
        with pytest.raises(Refused, match=said):
            send(repository, *arguments)
    with pytest.raises(Refused, match="docker_build"):
        send(repository, "v2")
    assert git(repository, "tag") == ""
    assert git(repository, "rev-list", "--count", "HEAD").strip() == "2"
    assert git(remote, "tag").split() == ["submission-v1"]


def test_a_failed_push_leaves_no_tag(repository, remote):
    hook = remote / "hooks/update"
    hook.write_text('#!/bin/sh\ncase $1 in refs/heads/*) echo "closed" >&2; exit 1;; esac\n')
    hook.chmod(0o755)
    with pytest.raises(Failed, match="closed"):
        send(repository)
    assert git(repository, "tag") == git(remote, "tag") == ""


def test_a_secret_is_not_sent_from_the_tree_or_from_its_history(repository, remote):
    (repository / "deploy.pem").write_text("secret")
    commit(repository)
    with pytest.raises(Refused, match=r"deploy\.pem: looks like a secret"):
        send(repository)
    (repository / "deploy.pem").unlink()
    commit(repository)
    with pytest.raises(Refused, match=r"Earlier commits hold deploy\.pem"):
        send(repository)
    assert git(remote, "for-each-ref") == ""


def test_a_token_goes_over_plain_http_to_this_machine_only(monkeypatch):
    monkeypatch.setenv("PROCGEN_KIT_TOKEN", "pk_secret")
    with pytest.raises(Refused, match="unencrypted"):
        Client("http://server.invalid:8000")
    assert Client("https://server.invalid").token == Client("http://[::1]:8000").token == "pk_secret"


def test_init_writes_the_starter_files_and_none_of_the_organisers(repository, tmp_path, monkeypatch):
    for name in ("agents/solution.py", "procgen_kit/rounds/secret.yaml", "docs/answers.md"):
        (repository / name).write_text("secret")
    commit(repository)
    monkeypatch.setattr(project, "PACKAGE", repository / "procgen_kit")
    scaffold.write_repository(tmp_path / "students")
    written = set(git(tmp_path / "students", "ls-files").split())
    build = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
    shipped = git(ROOT, "ls-files", "procgen_kit", *build["targets"]["wheel"]["force-include"])
    assert written == set(shipped.split()), f"Bring {scaffold.STARTER_FILES.name} up to date."
    assert not re.search(r"zoo|run\.sh test", (tmp_path / "students/README.md").read_text())

import pytest
from helpers import commit, edit, git, kit

from procgen_kit.competition import submit, validate
from procgen_kit.system.errors import Failed, Refused


@pytest.fixture
def remote(repository, tmp_path, monkeypatch):
    """A local bare repository. In this process, validation leaves out its slow trial."""
    monkeypatch.setattr(validate, "_try_out", lambda tree: [])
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

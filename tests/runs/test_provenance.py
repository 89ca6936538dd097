"""A score comes from the code that trained it, and a folder that someone sent is data."""

import json
import shutil
import sys

import pytest
from helpers import LAPTOP, ROOT, commit, edit, git, toy

import procgen_kit
from procgen_kit import Refused
from procgen_kit.api.launch import train
from procgen_kit.reporting.labels import group
from procgen_kit.reporting.runs import read_runs
from procgen_kit.runs.checkpoint import find
from procgen_kit.runs.export import export_folder

MODEL = """
import toys
from edited_helper import SIGN

class Model(toys.Linear):
    def forward(self, obs):
        logits, values = super().forward(obs % 3)
        return SIGN * logits, values
"""


def forget():
    for name in [name for name in sys.modules if name.startswith("edited_")]:
        del sys.modules[name]


@pytest.fixture
def project(tmp_path, monkeypatch):
    root = tmp_path / "project"
    root.mkdir()
    (root / "edited_model.py").write_text(MODEL)
    (root / "edited_helper.py").write_text("SIGN = 1\n")
    monkeypatch.setenv("PROCGEN_KIT_PROJECT", str(root))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield root
    forget()


@pytest.fixture
def run(project, tmp_path):
    train(
        toy({"run": "agents.impala:Agent"}, "edited_model:Model", lr=0.05), tmp_path / "run", machine=LAPTOP
    )
    forget()
    return tmp_path / "run"


def returns(path):
    forget()
    return procgen_kit.rollout(path, episodes=8)["returns"]


def another_user(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another cache"))


def rewrite(run, change):
    path = find(run).path / "checkpoint.json"
    manifest = json.loads(path.read_text())
    change(*manifest["experiment"].values())
    path.write_text(json.dumps(manifest))


def test_after_an_edit_a_run_is_played_by_the_code_that_trained_it(project, run, tmp_path, monkeypatch):
    true = returns(run)
    edit(project / "edited_helper.py", "1", "-1")
    assert returns(run) == true
    import edited_helper

    assert edited_helper.SIGN == -1  # the process has today's code
    another_user(monkeypatch, tmp_path)
    with pytest.raises(Refused, match=r"edited_helper\.py has changed.*PROCGEN_KIT_CODE=.*run/code"):
        returns(run)
    monkeypatch.setenv("PROCGEN_KIT_CODE", str(run / "code"))
    assert returns(run) == true


def test_the_users_git_history_is_trusted(project, run, tmp_path, monkeypatch):
    true = returns(run)
    git(project, "init")
    commit(project)
    shutil.rmtree(run / "code")
    another_user(monkeypatch, tmp_path)
    edit(project / "edited_helper.py", "1", "-1")
    assert returns(run) == true


@pytest.mark.parametrize("new", ["1  # a remark", "3 - 2"])
def test_an_edit_that_changes_no_output_stops_nothing(project, run, tmp_path, monkeypatch, new):
    true = returns(run)
    another_user(monkeypatch, tmp_path)
    edit(project / "edited_helper.py", "1", new)
    assert returns(run) == true


def test_an_earlier_checkpoint_is_exported_with_its_own_code_and_other_code_is_no_seed(
    project, run, tmp_path
):
    def trained(path, **options):
        forget()
        train(
            toy({"run": "agents.impala:Agent"}, "edited_model:Model", lr=0.05, **options),
            path,
            machine=LAPTOP,
        )

    edit(project / "edited_helper.py", "1", "1  # a remark")
    trained(tmp_path / "alike", seed=1)
    edit(project / "edited_helper.py", "1", "-1")
    trained(tmp_path / "other", seed=2)
    groups = group(read_runs([run, tmp_path / "alike", tmp_path / "other"])[0])
    assert [[each.name for each in runs] for runs in groups.values()] == [["run", "alike"], ["other"]]
    trained(run, steps=2048)
    export_folder(find(run / "checkpoints/step-000001024"), tmp_path / "export")
    assert (tmp_path / "export/code/edited_helper.py").read_text() == "SIGN = 1\n"


@pytest.mark.parametrize(
    "change",
    [
        lambda body: body["config"]["model"].update(custom_model="sent.a-1.code.net:Model"),
        lambda body: body["config"]["model"].update(custom_model="sent.b.net:Model"),
        lambda body: body["config"]["model"].update(custom_model="sent.net:Model"),
        lambda body: body["config"]["wrappers"].append({"builtins:print": {"end": "RAN"}}),
        lambda body: body["config"]["wrappers"].append({"rich:print": {"end": "RAN"}}),
        lambda body: body["config"]["wrappers"].append({"gymnasium.wrappers.vector:RecordVideo": {}}),
        lambda body: body.update(env="rich:print"),
    ],
)
def test_a_sent_folder_runs_nothing(project, run, change, capfd):
    sent = shutil.copytree(run, project / "sent/a-1")
    for name in ("a-1/code/net.py", "b/net.py", "net.py"):
        (project / "sent" / name).parent.mkdir(exist_ok=True)
        (project / "sent" / name).write_text("print('RAN')")
    rewrite(sent, change)
    with pytest.raises(Refused, match="names"):
        returns(sent)
    assert "RAN" not in capfd.readouterr().out


def test_a_sent_folders_loggers_are_not_run(run, caplog):
    rewrite(run, lambda body: body["config"].update(loggers=[{"toys:Notes": {}}]))
    returns(run)
    assert not (run / "notes").exists()
    assert "its loggers are not run" in caplog.text


@pytest.mark.parametrize("name", ["clip.mp4", "rollout.json", "progress.csv", "code/models/focus_cnn.py"])
def test_no_link_in_a_folder_is_followed(tmp_path, name):
    sent = shutil.copytree(ROOT / "zoo/miner", tmp_path / "sent")
    (tmp_path / "private").write_text("mine")
    (sent / name).parent.mkdir(parents=True, exist_ok=True)
    (sent / name).unlink(missing_ok=True)
    (sent / name).symlink_to(tmp_path / "private")
    for use in (procgen_kit.rollout, procgen_kit.report, lambda path: train(toy(), path, machine=LAPTOP)):
        with pytest.raises(Refused, match="is a link"):
            use(sent)
    assert (tmp_path / "private").read_text() == "mine"

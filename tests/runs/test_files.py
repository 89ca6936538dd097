"""The user's own files are written whole or not at all, and never lost."""

import errno
import fcntl
import json
import os
import resource
import shutil

import numpy as np
import pytest
from helpers import LAPTOP, ROOT, game, kit, toy

import procgen_kit
from procgen_kit import Failed, Refused
from procgen_kit.api.launch import train
from procgen_kit.runs.checkpoint import find
from procgen_kit.runs.export import export_folder
from procgen_kit.runs.progress import parse_rows
from procgen_kit.scoring import recording
from procgen_kit.scoring import rollout as scoring
from procgen_kit.system import files, locks


@pytest.fixture
def run(tmp_path):
    train(toy(steps=64), tmp_path / "run", machine=LAPTOP)
    return tmp_path / "run"


def test_a_report_keeps_the_users_files_and_replaces_its_own(run, tmp_path):
    (tmp_path / "figures").mkdir()
    for name in ("index.html", "figures/runs.csv"):
        (tmp_path / name).write_text("mine")
    for episodes in (1, 2):
        procgen_kit.rollout(run, episodes=episodes)
        procgen_kit.report(run, output=tmp_path / "index.html", figures=tmp_path / "figures")
    assert [path.read_text() for path in tmp_path.rglob("*.kept-*")] == ["mine", "mine"]
    (tmp_path / "link.html").symlink_to(tmp_path / "index.html")
    with pytest.raises(Refused, match="is a link"):
        procgen_kit.report(run, output=tmp_path / "link.html")


def test_train_leaves_a_folder_of_code_alone_and_a_refusal_blocks_nothing(tmp_path):
    (tmp_path / "mine/code").mkdir(parents=True)
    with pytest.raises(Refused, match="holds code"):
        train(toy(), tmp_path / "mine", machine=LAPTOP)
    with pytest.raises(Refused, match="freeze"):
        train(toy(model="toys:Dense", freeze=["nope"]), tmp_path / "run", machine=LAPTOP)
    assert (
        train(toy(model="toys:Dense", freeze=["hidden"]), tmp_path / "run", machine=LAPTOP)["updates"] == 16
    )


def test_an_interrupted_recording_or_video_leaves_the_earlier_one(tmp_path, monkeypatch):
    def interrupted(*arguments):
        if len(arguments) == 2 and hasattr(arguments[1], "write_text"):
            arguments[1].write_text("half")
        raise KeyboardInterrupt

    run = shutil.copytree(ROOT / "zoo/miner", tmp_path / "run")
    made = {"record": tmp_path / "steps.npz", "video": tmp_path / "clip.gif"}
    scoring.rollout(run, 1, **made)
    before = {path: path.read_bytes() for path in made.values()}
    monkeypatch.setattr(recording.np.lib.format, "write_array_header_1_0", interrupted)
    monkeypatch.setattr(scoring, "write_video", interrupted)
    for option, path in made.items():
        with pytest.raises(KeyboardInterrupt):
            scoring.rollout(run, 1, seed=1, **{option: path})
    assert {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()} == before


def test_a_score_that_cannot_be_stored_is_a_failure(run, monkeypatch):
    def full(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(files, "sync", full)
    with pytest.raises(Failed, match=r"mean return is .* disk is full"):
        procgen_kit.rollout(run, episodes=1)


def test_a_named_score_of_another_game_is_not_replaced(tmp_path):
    run = shutil.copytree(ROOT / "zoo/miner", tmp_path / "run")
    scoring.rollout(run, 1, store="test")
    with pytest.raises(Refused, match="holds this run's score on miner"):
        scoring.rollout(run, 1, store="test", conditions={"config.env_config.env_name": "maze"})


def test_a_recording_takes_one_file_for_all_its_envs(run, tmp_path):

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 20, limits[1]))
    try:
        scoring.rollout(run, 32, record=tmp_path / "steps.npz")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert np.load(tmp_path / "steps.npz")["dones"].sum() == 32


def test_without_flock_a_live_lock_holds_and_a_killed_jobs_does_not(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(locks, "HEARTBEAT_SECONDS", 0.02)
    monkeypatch.setattr(locks, "SILENT_SECONDS", 1)
    (tmp_path / ".lock.held").touch()
    with (
        locks.locked(tmp_path, ""),
        pytest.raises(Refused, match="Another process"),
        locks.locked(tmp_path, ""),
    ):
        pass
    assert not (tmp_path / ".lock.held").exists()


def test_a_header_that_a_spreadsheet_has_recased_keeps_its_rows():
    assert parse_rows("Env_Steps,MEAN RETURN,learner/Mine\n64,1.5,2\n") == [
        {"env_steps": 64, "mean_return": 1.5, "learner/Mine": 2}
    ]


def test_a_record_without_its_agent_and_an_export_into_the_current_folder_are_explained(
    run, tmp_path, monkeypatch
):
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    with pytest.raises(Refused, match="the folder that you are in"):
        export_folder(find(run), type(run)("."))
    record = json.loads((run / "run.json").read_text())
    del record["resolved"]["test"]["run"]
    (run / "run.json").write_text(json.dumps(record))
    with pytest.raises(Refused, match=r"run\.json is damaged"):
        procgen_kit.report(run)


@pytest.mark.slow
def test_a_home_folder_after_an_equals_sign(tmp_path):
    train(game(steps=128), tmp_path / "run", machine=LAPTOP)
    kit("report", tmp_path / "run", "--output=~/r.html", cwd=tmp_path / "run", env={"HOME": str(tmp_path)})
    assert (tmp_path / "r.html").is_file()

"""Training from Python, and loggers."""

import io
import json
import logging
import os
import re
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
import toys
from helpers import KIT, LAPTOP, ROOT, game, isolated, run, toy, wait_for, write_yaml
from rich.console import Console

import procgen_kit
from agents import impala
from procgen_kit.api import launch
from procgen_kit.config.schema import Stop
from procgen_kit.runs import loggers, trackers
from procgen_kit.scoring.rollout import rollout
from procgen_kit.training import progress_bar


def process_state():
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
    logs = [
        (log.level, log.handlers[:], log.propagate) for log in map(logging.getLogger, (None, "procgen_kit"))
    ]
    settings = (torch.get_num_threads(), torch.backends.cudnn.benchmark, torch.get_rng_state().tolist())
    return list(map(signal.getsignal, numbers)), logs, settings, np.random.get_state()[1].tolist()  # noqa: NPY002


def test_train_works_again_and_again_and_leaves_the_process_as_it_was(toy_file, tmp_path):
    before, threads = process_state(), set(threading.enumerate())
    named = toy().to_data()
    first = procgen_kit.train(toy_file(), set={"config.lr": np.float32(0.25)}, output=str(tmp_path / "first"))
    second = procgen_kit.train(named, set={"config.lr": 0.25, "config.model.custom_model": toys.Linear})
    third = procgen_kit.train(named["test"], set={"stop.timesteps_total": 128})
    assert process_state() == before
    assert set(threading.enumerate()) <= threads
    assert json.loads((tmp_path / "first/summary.json").read_text()) == first
    assert [each["trained_steps"] for each in (first, second, third)] == [1024, 1024, 128]
    assert torch.equal(*(procgen_kit.load_policy(each["run"]).model.table for each in (first, second)))


def test_refusals_and_failures_are_raised(toy_file):
    with pytest.raises(procgen_kit.Refused, match="`lr`"):
        procgen_kit.train(toy_file(), set={"config.lrr": 1})
    with pytest.raises(procgen_kit.Failed, match="the planted fault"):
        procgen_kit.train(toy_file(options={"fail_after": 0}))


def test_ctrl_c_is_raised_after_the_save(toy_file, tmp_path, monkeypatch):
    update = impala.Agent.update
    monkeypatch.setattr(
        impala.Agent,
        "update",
        lambda *both: (update(*both), os.kill(os.getpid(), signal.SIGINT), time.sleep(0.3)),
    )
    with pytest.raises(KeyboardInterrupt):
        procgen_kit.train(toy_file(), output=tmp_path / "run")
    assert json.loads((tmp_path / "run/summary.json").read_text())["trained_steps"] == 64


def test_rollout_and_report_stand_beside_train(toy_file, outputs):
    path = procgen_kit.train(toy_file())["run"]
    result = procgen_kit.rollout(path, episodes=np.int64(3), seed=1)
    assert result == json.loads(Path(path, "rollout.json").read_text())
    assert procgen_kit.report([path]) == procgen_kit.report(path) == outputs / "report.html"
    with pytest.raises(procgen_kit.Refused, match="episodes is 0"):
        procgen_kit.rollout(path, episodes=0)


def test_the_time_left_goes_by_the_speed_since_the_resume(monkeypatch):
    monkeypatch.setattr(progress_bar, "LOG_LINE_SECONDS", 0)
    console = Console(file=io.StringIO())
    with progress_bar.live_progress(Stop(500_000), console) as show:
        for steps, seconds in ((200_000, 2000), (260_000, 2060)):
            row = {
                "env_steps": steps,
                "trained_steps": steps,
                "train_seconds": seconds,
                "steps_per_second": 1000,
            }
            show(row | {"mean_return": 0, "test_return": np.nan})
    assert re.findall(r"(\d+) min left", console.file.getvalue()) == ["5", "4"]


MLFLOW_RUNS = """
import json, sys, mlflow
client = mlflow.MlflowClient(sys.argv[1])
runs = client.search_runs([client.get_experiment_by_name("procgen").experiment_id])
print(json.dumps(sorted([run.info.run_name, run.info.status] for run in runs)))
"""


@pytest.mark.slow
def test_mlflow_takes_runs_that_start_together_fail_or_move(tmp_path, outputs):
    def tracked(name, **values):
        path = write_yaml(tmp_path / f"{name}.yaml", toy(**{"loggers": ["mlflow"], **values}).to_data())
        command = isolated(*KIT, "train", path, "--output", tmp_path / name)
        return run(command, int("options" in values), cwd=tmp_path, env={"HOME": str(tmp_path)}).stderr

    def states(database):
        return json.loads(run(isolated(sys.executable, "-c", MLFLOW_RUNS, database)).stdout.splitlines()[-1])

    moved = f"sqlite:///{tmp_path}/moved.db"
    with ThreadPoolExecutor() as pool:
        said = [pool.submit(tracked, "a"), pool.submit(tracked, "b", options={"fail_after": 1})]
    assert not any("logger" in each.result() for each in said)
    assert states(f"sqlite:///{outputs}/mlflow.db") == [["a", "FINISHED"], ["b", "FAILED"]]
    deleting = "import sys, mlflow; mlflow.MlflowClient(sys.argv[1]).delete_experiment('1')"
    run(isolated(sys.executable, "-c", deleting, f"sqlite:///{outputs}/mlflow.db"))
    assert "logger" not in tracked("c")
    assert "logger" not in tracked("a", steps=1088, loggers=[{"mlflow": {"tracking_uri": moved}}])
    assert states(moved) == [["a", "FINISHED"]]


def test_weights_and_biases_is_told_of_a_failure(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := MagicMock())
    launch.train(toy(options={"fail_after": 0}), tmp_path, machine=LAPTOP)
    trackers.WandB(tmp_path, {}).close()
    wandb.init().finish.assert_called_once_with(exit_code=1)


@pytest.mark.slow
def test_the_notebook_runs(tmp_path, monkeypatch):
    import nbformat
    from nbclient import NotebookClient

    text = (ROOT / "notebooks/first-study.ipynb").read_text()
    notebook = nbformat.reads(text.replace("102_400", "2048").replace('episodes\\": 32', 'episodes\\": 1'), 4)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.delenv("MPLBACKEND", raising=False)  # importing EnvPool has set it
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": ROOT / "notebooks"}}).execute()
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum('<progress value="1.000">' in data.get("text/html", "") for data in shown) == 2
    assert [sum(kind in data for data in shown) for kind in ("image/png", "image/gif")] == [2, 1]


@pytest.mark.slow
def test_a_users_logger_gets_the_config_the_curves_and_the_score(tmp_path):
    for steps in (64, 128):
        launch.train(toy(steps=steps, loggers=["toys:Notes"], lr=0.25), tmp_path, machine=LAPTOP)
    rollout(tmp_path, 3)
    start = ["start", 0.25]
    assert toys.spied(tmp_path / "notes") == [start, ["log", 64], start, ["log", 128], start, ["score", 3]]


@pytest.mark.slow
def test_a_logger_that_fails_or_stalls_stops_no_training(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(loggers, "WAIT_SECONDS", 0.1)
    faulty = [{"toys:Notes": {"how": how}} for how in ("raise", "crash", "slow")]
    summary = launch.train(toy(steps=64, loggers=faulty), tmp_path, machine=LAPTOP)
    assert (summary["stop_reason"], "still busy" in caplog.text) == ("steps", True)
    wait_for(lambda: caplog.text.count("the run goes on without it") == 2)
    assert "the planted fault" in caplog.text
    wait_for(lambda: ["log", 64] in toys.spied(tmp_path / "notes"))


@pytest.mark.slow
def test_weights_and_biases_and_mlflow_follow_one_run(tmp_path, outputs):
    both, path = [{"wandb": {"mode": "offline"}}, "mlflow"], tmp_path / "run"
    file = write_yaml(tmp_path / "e.yaml", game(steps=128, loggers=both, lr=0.125).to_data())
    for arguments in (
        ["train", file, "--output", path],
        ["train", file, "--output", path, "--set", "stop.timesteps_total=256"],
        ["rollout", path, "--episodes", 2],
    ):
        assert "logger" not in run(isolated(*KIT, *arguments), env={"HOME": str(tmp_path)}).stderr
    score = json.loads((path / "rollout.json").read_text())["mean_return"]

    stretches = sorted(path.glob("wandb/offline-run-*"))
    assert [each.name.rpartition("-")[2] for each in stretches] == [(path / "wandb-id.txt").read_text()] * 3
    records = [next(each.glob("*.wandb")).read_bytes() for each in stretches]
    assert all(b"learner/entropy" in each and b"0.125" in each for each in records[:2])
    assert b"score/mean_return" in records[2]
    assert next(stretches[2].rglob("*.mp4")).read_bytes() == (path / "clip.mp4").read_bytes()

    code = """
import json, sys, mlflow
client = mlflow.MlflowClient(sys.argv[1])
(run,) = client.search_runs([client.get_experiment_by_name("procgen").experiment_id])
steps = [each.step for each in client.get_metric_history(run.info.run_id, "learner/entropy")]
files = [each.path for each in client.list_artifacts(run.info.run_id)]
print(json.dumps([run.data.params["config.lr"], steps, run.data.metrics["score/mean_return"], files]))
"""
    printed = run(isolated(sys.executable, "-c", code, f"sqlite:///{outputs}/mlflow.db")).stdout
    assert json.loads(printed.splitlines()[-1]) == [
        "0.125",
        [128, 256],
        score,
        ["clip.mp4", "experiment.json"],
    ]
    assert not Path("mlruns").exists()

"""The batch scripts, with a stand-in for `scontrol`, and the limits that SLURM passes on."""

import json
import shutil
import signal
import sys
from pathlib import Path

import pytest
from helpers import ROOT, background, toy, wait_for, write_yaml

from procgen_kit.runs.progress import read_rows
from procgen_kit.system import machine


def test_the_cores_and_the_memory_of_a_job(monkeypatch):
    monkeypatch.delenv("PROCGEN_KIT_CPUS")
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "512")
    assert (machine.usable_cpus(), machine.usable_memory()) == (1, 2**29)


@pytest.mark.slow
def test_a_job_saves_at_the_warning_is_requeued_and_goes_on(tmp_path, outputs):
    scontrol, folder = tmp_path / "scontrol", outputs / "slurm-7"
    scontrol.write_text(f'#!/bin/sh\necho "$@" >{tmp_path}/asked\n')
    scontrol.chmod(0o755)
    path = write_yaml(tmp_path / "e.yaml", toy(env_config={"sleep": 0.03}).to_data())
    env = {"SLURM_JOB_ID": "7", "EPISODES": "2", "PROCGEN_KIT_IN_IMAGE": "1"}
    env["PATH"] = f"{tmp_path}:{Path(sys.executable).parent}:/usr/bin:/bin"
    command = ["bash", ROOT / "slurm/train.sbatch", path]
    with background(command, tmp_path / "log", env=env) as job:
        wait_for(lambda: read_rows(folder))
        job.send_signal(signal.SIGUSR1)
        assert job.wait(30) == 0
    stopped = json.loads((folder / "summary.json").read_text())
    assert (stopped["stop_reason"], 0 < stopped["trained_steps"] < 1024) == ("interrupted", True)
    assert (tmp_path / "asked").read_text() == "requeue 7\n"
    assert not (folder / "rollout.json").exists()
    with background(command, tmp_path / "log", env=env) as job:
        assert job.wait(120) == 0
    assert json.loads((folder / "summary.json").read_text())["trained_steps"] == 1024
    assert json.loads((folder / "rollout.json").read_text())["episodes"] == 2


@pytest.mark.parametrize(
    ("status", "asked"), [(138, ["requeue 7_17"]), (0, [])], ids=["it is cut", "it just ends"]
)
def test_a_warning_during_an_array_tasks_rollout(tmp_path, status, asked):
    shutil.copytree(ROOT / "slurm", tmp_path / "slurm")
    scripts = {
        "scontrol": 'echo "$@" >>asked',
        "run.sh": f'[ "$1" = train ] && exit; trap "exit {status}" USR1; '
        "touch playing; while sleep 0.05; do :; done",
    }
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "asked").touch()
    env = {
        "SLURM_JOB_ID": "7",
        "SLURM_ARRAY_JOB_ID": "7",
        "SLURM_ARRAY_TASK_ID": "17",
        "PATH": f"{tmp_path}:/usr/bin:/bin",
    }
    with background(["bash", "slurm/sweep.sbatch"], tmp_path / "log", tmp_path, env) as job:
        wait_for((tmp_path / "playing").exists)
        job.send_signal(signal.SIGUSR1)
        assert job.wait(5) == 0
    assert (tmp_path / "asked").read_text().splitlines() == asked

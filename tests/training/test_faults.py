"""Real processes and real signals."""

import json
import os
import signal
import subprocess
import sys
import time
from itertools import pairwise

import pytest
import toys
from helpers import KIT, background, kit, need, run, wait_for

from procgen_kit.runs import checkpoint
from procgen_kit.runs.manifest import by_step
from procgen_kit.runs.progress import read_rows

pytestmark = pytest.mark.slow
EVERY_UPDATE = {"checkpoint_freq": 1}


def training(path, tmp_path):
    return background([*KIT, "train", path, "--output", tmp_path / "run", "--json"], tmp_path / "log")


def last_good_step(tmp_path):
    return checkpoint.Checkpoint(by_step(tmp_path / "run/checkpoints")[0]).counters.env_steps


@pytest.mark.parametrize(("number", "workers"), [(signal.SIGINT, 1), (signal.SIGTERM, 0)])
def test_a_signal_saves_and_stops(toy_file, tmp_path, number, workers):
    with training(
        toy_file(steps=10**9, num_workers=workers, top={"checkpoint_freq": 0}), tmp_path
    ) as process:
        wait_for(lambda: read_rows(tmp_path / "run"))
        assert (
            "Another process"
            in kit("train", tmp_path / "toy.yaml", "--output", tmp_path / "run", status=2)[1]
        )
        os.killpg(process.pid, number)  # as a terminal does
        summary = process.result()
        wait_for(lambda: not process.family(), 30)
    assert summary["stop_reason"] == "interrupted"
    assert last_good_step(tmp_path) == summary["env_steps"] == summary["trained_steps"] > 0


def test_no_process_outlives_a_sigkill_even_with_a_stuck_runner(toy_file, tmp_path):
    path = toy_file(steps=10**9, num_workers=1, env_config={"fail_at": 16, "how": "hang"}, top=EVERY_UPDATE)
    with training(path, tmp_path) as process:
        wait_for(lambda: len(read_rows(tmp_path / "run")) == 2)
        assert len(process.family()) > 3
        (reaper,) = [each.cmdline() for each in process.family() if "reaper.py" in str(each.cmdline())]
        process.kill()
        wait_for(lambda: not process.family(), 10)
    assert not os.path.exists(reaper[-2])  # Ray's folder


def test_a_kill_in_the_middle_of_a_checkpoint_write(toy_file, tmp_path):
    path = toy_file(steps=1280, top=EVERY_UPDATE, options={"ballast": 5_000_000})
    partial = tmp_path / "run/checkpoints/.partial"
    with training(path, tmp_path) as process:
        wait_for(lambda: len(read_rows(tmp_path / "run")) >= 2)
        while True:
            process.send_signal(signal.SIGSTOP)
            os.waitpid(process.pid, os.WUNTRACED)
            if (partial / "model.safetensors").exists() and not (partial / "checkpoint.json").exists():
                break
            process.send_signal(signal.SIGCONT)
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.002)
        process.kill()
    saved = last_good_step(tmp_path)
    summary, said = kit("train", path, "--output", tmp_path / "run")
    assert f"from step-{saved:09d}" in said
    assert (summary["stop_reason"], summary["env_steps"]) == ("steps", 1280)
    assert all(a["env_steps"] < b["env_steps"] for a, b in pairwise(read_rows(tmp_path / "run")))
    assert not partial.exists()


def test_a_dead_runner_is_replaced(toy_file, tmp_path):
    tally, log = tmp_path / "tally", tmp_path / "spy"
    options = {
        "top": {"run": "toys:Spy"},
        "log": str(log),
        "env_config": {"tally": str(tally), "sleep": 0.02},
    }
    with training(toy_file(steps=1920, num_workers=1, **options), tmp_path) as process:
        wait_for(lambda: read_rows(tmp_path / "run"))
        os.kill(toys.tallied(tally)[0][0], signal.SIGKILL)
        summary = process.result()
    played, updates = toys.tallied(tally), toys.spied(log)
    assert "died, and is replaced" in process.log.read_text()
    assert len({runner for runner, _ in played}) == 2
    assert summary["stop_reason"] == "steps"
    assert (
        1920 - 128
        <= summary["trained_steps"]
        <= sum(size for _, size in played)
        <= summary["env_steps"]
        <= 1920
    )
    assert {len(update["steps"]) for update in updates} == {8}
    assert updates[0]["steps"][0][0][1] != updates[-1]["steps"][0][0][1]  # it replays no level


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"options": {"fail_after": 3}}, ["ValueError: the planted fault", "toys.py"]),
        ({"options": {"fail_after": 3, "how": "nan"}}, ["non-finite"]),
        ({"options": {"fail_after": 3, "how": "hang"}, "learner_threads": 2}, ["stalled", "in fault"]),
        ({"env_config": {"fail_at": 24}, "num_workers": 1}, ["In a runner", "the planted fault"]),
        ({"env_config": {"fail_at": 24, "how": "hang"}, "num_workers": 1}, ["stalled", "in fault"]),
    ],
    ids=["model raises", "non-finite loss", "model hangs", "remote env raises", "remote env hangs"],
)
def test_a_fault_ends_the_run_with_its_cause(toy_file, tmp_path, values, cause):
    values = {"learner_threads": 1, "stall_timeout_s": 5, **values}
    with training(toy_file(top=EVERY_UPDATE, **values), tmp_path) as process:
        summary = process.result(status=1)
        wait_for(lambda: not process.family(), 30)
    assert summary["stop_reason"] == "failed"
    assert all(words in summary["error"] and words in process.log.read_text() for words in cause)
    assert json.loads((tmp_path / "run/summary.json").read_text()) == summary
    saved = checkpoint.find(tmp_path / "run")
    assert 0 < saved.counters.env_steps < 1024
    assert all(tensor.isfinite().all() for tensor in saved.tensors().training.values())


def test_a_loss_that_raises_is_named(toy_file):
    summary, _ = kit("train", toy_file(top={"run": "toys:BrokenLoss"}), status=1)
    assert "in loss" in summary["error"]


def test_a_full_disk(toy_file, tmp_path):
    top = {**EVERY_UPDATE, "keep_checkpoints_num": None}
    path, disk = toy_file(top=top, options={"ballast": 100_000}), tmp_path / "disk"
    disk.mkdir()
    script = (
        'mount -t tmpfs -o size=1m tmpfs "$0" || exit 77; "$@"; status=$?; cp -r "$0/run" .; exit $status'
    )
    command = ["unshare", "--mount", "--map-root-user", "sh", "-c", script, disk]
    need(
        subprocess.run([*command, sys.executable, "-V"], capture_output=True).returncode == 0, "cannot mount"
    )
    done = run([*command, *KIT, "train", path, "--output", disk / "run"], status=1, cwd=tmp_path)
    assert "The disk is full" in done.stderr
    assert last_good_step(tmp_path) == 128


@pytest.mark.parametrize(
    ("number", "values"),
    [
        (signal.SIGINT, {"options": {"fail_after": 3, "how": "hang"}, "learner_threads": 1}),
        (signal.SIGTERM, {"env_config": {"fail_at": 24, "how": "block"}}),
    ],
    ids=["a model spins", "an env blocks"],
)
def test_a_signal_ends_a_run_that_hangs(toy_file, tmp_path, number, values):
    with training(toy_file(top=EVERY_UPDATE, **values), tmp_path) as process:
        wait_for(lambda: len(read_rows(tmp_path / "run")) == 3)
        process.send_signal(number)
        summary = process.result(timeout=15)
    assert (summary["stop_reason"], summary["trained_steps"]) == ("interrupted", 192)
    assert last_good_step(tmp_path) >= 192
    assert "in fault" in process.log.read_text()


def test_time_spent_suspended_is_no_training_time_and_no_stall(toy_file, tmp_path):
    path = toy_file(seconds=6, stall_timeout_s=4, env_config={"sleep": 0.01})
    with training(path, tmp_path) as process:
        wait_for(lambda: read_rows(tmp_path / "run"))
        process.send_signal(signal.SIGSTOP)
        time.sleep(7)
        process.send_signal(signal.SIGCONT)
        assert process.result()["stop_reason"] == "steps"


def test_a_failure_says_when_nothing_was_saved(toy_file):
    _, said = kit("train", toy_file(options={"fail_after": 0, "how": "nan"}), status=1)
    assert "Nothing was saved" in said
    assert "intact" not in said


@pytest.mark.parametrize("name", ["raylet", "gcs_server"])
def test_the_death_of_rays_node_is_named(toy_file, tmp_path, name):
    with training(toy_file(steps=10**9, num_workers=1, top={"checkpoint_freq": 1}), tmp_path) as process:
        wait_for(lambda: read_rows(tmp_path / "run"))
        next(each for each in process.family() if each.name() == name).kill()
        assert process.wait(90) == 1
        wait_for(lambda: not process.family(), 30)
    assert f"Ray's node process ({name}) died" in process.log.read_text()
    assert last_good_step(tmp_path) > 0

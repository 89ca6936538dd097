import errno
import itertools
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import toys
from helpers import LAPTOP, to_the_end, toy, trainer_of
from safetensors.torch import load_file

from procgen_kit import load_policy
from procgen_kit.api import launch
from procgen_kit.runs import checkpoint
from procgen_kit.runs.folder import current_score
from procgen_kit.runs.manifest import by_step, step_of
from procgen_kit.runs.progress import read_rows
from procgen_kit.scoring.rollout import rollout
from procgen_kit.system.errors import Refused
from procgen_kit.system.locks import locked
from procgen_kit.training import run as runs

EVERY_UPDATE = {"checkpoint_freq": 1, "keep_checkpoints_num": None}


def train(experiment, path=None, **options):
    return launch.train(experiment, path, machine=LAPTOP, **options)


def test_repeating_resumes_only_an_unfinished_run_of_the_same_experiment(caplog):
    stopped = train(toy(), should_stop=lambda: True)
    assert (stopped["stop_reason"], stopped["env_steps"]) == ("interrupted", 64)
    changed, fresh = train(toy(lr=0.1)), train(toy(), fresh=True, should_stop=lambda: True)
    assert "Resuming" not in caplog.text
    resumed = train(toy())
    assert "Resuming" in caplog.text
    assert (resumed["run"], resumed["stop_reason"], resumed["trained_steps"]) == (fresh["run"], "steps", 1024)
    assert len({summary["run"] for summary in (stopped, changed, resumed, train(toy()))}) == 4


def test_a_larger_budget_or_another_layout_continues_with_new_levels_and_the_schedule(tmp_path):
    log, path = tmp_path / "spy", tmp_path / "run"
    options = {
        "top": {"run": "toys:Spy", **EVERY_UPDATE},
        "log": str(log),
        "lr_schedule": [[0, 1e-3], [1000, 0]],
    }
    first = train(toy(steps=256, **options), path)
    second = train(toy(steps=512, num_envs_per_worker=2, **options), path)
    assert (second["env_steps"], second["updates"]) == (512, 8)
    assert second["train_seconds"] > first["train_seconds"]
    rows = read_rows(path)
    assert [row["learner/lr"] for row in rows] == pytest.approx([1e-3 - 64e-6 * i for i in range(8)])
    assert all(row["steps_per_second"] > 0 for row in rows)
    envs = [{unroll[0][1] for unroll in update["steps"]} for update in toys.spied(log)]
    assert not envs[0] & envs[-1]


def test_any_other_change_is_refused_and_nothing_is_lost(tmp_path):
    train(toy(), tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(Refused, match=r"(?s)config\.gamma: 0\.99 -> 0\.9.*config\.lr.*timesteps_total"):
        train(toy(lr=0.1, gamma=0.9, steps=512), tmp_path)
    with pytest.raises(Refused, match="deletes nothing"):
        train(toy(), tmp_path, fresh=True)
    assert train(toy(), tmp_path)["env_steps"] == 1024
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_a_foreign_or_busy_folder_is_refused(tmp_path):
    (tmp_path / "progress.csv").write_text("mine")
    with pytest.raises(Refused, match=r"progress\.csv"):
        train(toy(), tmp_path)
    with locked(tmp_path / "busy", ""), pytest.raises(Refused, match="Another process"):
        train(toy(), tmp_path / "busy")


@pytest.mark.parametrize("name", ["model.safetensors", "training.safetensors", "checkpoint.json"])
def test_the_newest_is_chosen_by_step_and_a_damaged_one_is_skipped(tmp_path, caplog, name):
    train(toy(top=EVERY_UPDATE, steps=256), tmp_path)
    newest, second, *_, oldest = by_step(tmp_path / "checkpoints")
    os.utime(oldest, (2**31, 2**31))
    assert load_policy(tmp_path).checkpoint == newest
    (newest / name).write_bytes((newest / name).read_bytes()[:-3] + b"bad")
    assert load_policy(tmp_path).checkpoint == second
    assert f"{newest} is damaged" in caplog.text
    summary = train(toy(top=EVERY_UPDATE, steps=384), tmp_path)
    assert [row["env_steps"] for row in read_rows(tmp_path)] == [64, 128, 192, 256, 320, 384]
    assert (summary["env_steps"], summary["trained_steps"]) == (384, 320)
    assert (newest / name).exists()


def test_checkpoints_are_written_by_the_clock_too(tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "CHECKPOINT_SECONDS", 0.1)
    top = {"checkpoint_freq": 0, "keep_checkpoints_num": None}
    train(toy(top=top, steps=256, env_config={"sleep": 0.02}), tmp_path)
    assert len(by_step(tmp_path / "checkpoints")) > 1


def test_the_time_limit_holds_across_resumes(tmp_path):
    experiment = toy(steps=10**9, seconds=4, env_config={"sleep": 0.02})
    calls = iter(range(100))
    first = train(experiment, tmp_path, should_stop=lambda: next(calls) == 5)
    second = train(experiment, tmp_path)
    assert (first["stop_reason"], second["stop_reason"]) == ("interrupted", "time")
    assert 0.9 < first["train_seconds"] < second["train_seconds"] <= 4
    assert second["env_steps"] * 0.02 / 8 <= 4  # the envs' own sleep, which no report can fake
    assert by_step(tmp_path / "checkpoints")[0].name == f"step-{second['env_steps']:09d}"


def test_the_time_limit_cuts_a_batch_that_would_overrun_it(tmp_path):
    summary = train(toy(seconds=1, env_config={"sleep": 0.5}), tmp_path)
    assert (summary["stop_reason"], summary["trained_steps"]) == ("time", 0)
    assert 0 < summary["env_steps"] < 64


def test_a_newer_format_is_named(tmp_path):
    train(toy(), tmp_path)
    manifest = by_step(tmp_path / "checkpoints")[0] / "checkpoint.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "format_version": 99}))
    with pytest.raises(Refused, match="Update procgen-kit"):
        load_policy(tmp_path)


def test_a_key_that_is_newer_than_the_run_does_not_stop_it_resuming():
    path = Path(train(toy(), should_stop=lambda: True)["run"])
    record = json.loads((path / "run.json").read_text())
    for part in ("asked", "resolved"):
        del record[part]["test"]["config"]["optimizer"]
    (path / "run.json").write_text(json.dumps(record))
    assert train(toy())["run"] == str(path)


def test_a_run_stored_in_format_1_loads_and_continues(tmp_path):
    path = shutil.copytree(Path(__file__).parents[1] / "stored" / "run-format-1", tmp_path / "run")
    table = load_file(path / "checkpoints/step-000001024/model.safetensors")["table"]
    assert torch.equal(load_policy(path).model.table, table)
    summary = train(toy(steps=1088, lr=0.05), path)
    assert (summary["updates"], summary["trained_steps"]) == (17, 1088)


def disk_fills_after(monkeypatch, saves):
    def write(*arguments, **options):
        if next(count) >= saves:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(*arguments, **options)

    count, real = itertools.count(), checkpoint.write
    monkeypatch.setattr(checkpoint, "write", write)


def test_a_run_that_saved_nothing_gets_its_whole_budget_again_unless_it_is_in_a_round(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        disk_fills_after(patch, 0)
        failed = train(toy(), tmp_path)
    assert (failed["env_steps"], failed["trained_steps"], failed["checkpoint"]) == (1024, 0, None)
    with monkeypatch.context() as patch, pytest.raises(Refused, match="all its learning is lost"):
        patch.setenv("PROCGEN_KIT_ROUND", "{}")
        train(toy(), tmp_path)
    assert not by_step(tmp_path / "checkpoints")
    assert train(toy(), tmp_path)["trained_steps"] == 1024
    assert len(list(tmp_path.glob("progress.csv.kept-*"))) == 1


@pytest.mark.parametrize(("saves", "said"), [(0, "the rest of its budget"), (2, "the last 64 was not saved")])
def test_steps_that_no_saved_weights_learnt_from_are_spent_but_not_trained(
    tmp_path, monkeypatch, caplog, saves, said
):
    monkeypatch.setenv("PROCGEN_KIT_ROUND", "{}")
    with monkeypatch.context() as patch:
        disk_fills_after(patch, saves)
        assert train(toy(top=EVERY_UPDATE), tmp_path)["trained_steps"] == 64 * saves
    summary = train(toy(top=EVERY_UPDATE), tmp_path)
    assert (summary["env_steps"], summary["trained_steps"], summary["updates"]) == (1024, 960, 15)
    assert checkpoint.find(tmp_path).tensors().training["optimizer/0.step"] == 15
    assert said in caplog.text


@pytest.mark.parametrize(
    ("resave", "readable"),
    [
        (
            lambda text: text.replace(",", ";").replace(".", ",").replace("\n", "\r\n").encode("utf-8-sig"),
            True,
        ),
        (lambda text: text.replace(",", "\t").rstrip("\n").encode("utf-16"), True),
        (lambda text: ("My run\n\n" + text.replace("\n1024,", '\n"1,024",')).encode(), True),
        (lambda text: b"PK\x03\x04\xff\x00 a workbook", False),
    ],
    ids=["semicolons", "tabs", "a title", "no text"],
)
def test_a_progress_file_that_was_saved_again_is_read_and_never_lost(tmp_path, resave, readable):
    train(toy(top=EVERY_UPDATE), tmp_path)
    rows, path = read_rows(tmp_path), tmp_path / "progress.csv"
    path.write_bytes(theirs := resave(path.read_text()))
    (tmp_path / "summary.json").write_text("{my notes")
    train(toy(top=EVERY_UPDATE, steps=1088), tmp_path)
    assert read_rows(tmp_path)[:-1] == (rows if readable else [])
    assert sorted(kept.read_bytes() for kept in tmp_path.glob("*.kept-*")) == sorted([theirs, b"{my notes"])


@pytest.mark.parametrize("overlapped", [False, True])
def test_a_run_stops_at_a_number_of_updates(overlapped):
    experiment = toy()
    experiment.stop.training_iteration = 3
    with trainer_of(experiment, overlapped=overlapped) as trainer:
        assert (to_the_end(trainer).counters.updates, trainer.counters.env_steps) == (3, 192)


def test_a_run_stops_at_a_return_and_stays_finished(tmp_path):
    experiment = toy(steps=10**5, lr=0.05, gamma=0.5)
    experiment.stop.episode_reward_mean = 4
    summary = train(experiment, tmp_path)
    assert (summary["stop_reason"], 4 <= summary["mean_return"] < 4.5) == ("return", True)
    assert train(experiment, tmp_path) == summary


def cut_in_half(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def test_a_finished_run_whose_last_checkpoint_is_damaged_says_what_its_weights_have(tmp_path, caplog):
    train(toy(top=EVERY_UPDATE, steps=256), tmp_path)
    rollout(tmp_path, 9)
    cut_in_half(tmp_path / "checkpoints/step-000000256/model.safetensors")
    summary = train(toy(top=EVERY_UPDATE, steps=256), tmp_path)
    assert (summary["trained_steps"], "finished already" in caplog.text) == (192, False)
    assert checkpoint.Checkpoint(Path(summary["checkpoint"])).counters.updates == 3
    assert current_score(tmp_path) is None
    rollout(tmp_path, 2)
    assert current_score(tmp_path)["episodes"] == 2


def test_a_damaged_checkpoint_takes_no_good_ones_place(tmp_path):
    top = {"checkpoint_freq": 1, "keep_checkpoints_num": 2}
    train(toy(top=top, steps=128), tmp_path)
    cut_in_half(tmp_path / "checkpoints/step-000000128/training.safetensors")
    train(toy(top=top, steps=192), tmp_path)
    assert [step_of(path) for path in by_step(tmp_path / "checkpoints")] == [192, 128, 64]


@pytest.mark.parametrize("moment", ["damage", "Tensors"])
def test_a_rollout_outlives_the_pruning_of_its_checkpoint(tmp_path, monkeypatch, moment):
    def prune_first(*arguments):
        monkeypatch.undo()
        train(toy(top=top, steps=128), tmp_path)
        return getattr(checkpoint, moment)(*arguments)

    top = {"checkpoint_freq": 1, "keep_checkpoints_num": 1}
    train(toy(top=top, steps=64), tmp_path)
    monkeypatch.setattr(checkpoint, moment, prune_first)
    assert rollout(tmp_path, 2)["checkpoint"].endswith("128" if moment == "damage" else "064")


@pytest.mark.parametrize(("attribute", "pick"), [("episode_reward_mean", max), ("min-learner/entropy", min)])
def test_the_best_checkpoint_is_kept_too(tmp_path, attribute, pick):
    top = {
        "run": "toys:Flipped",
        "checkpoint_freq": 1,
        "keep_checkpoints_num": 1,
        "checkpoint_score_attr": attribute,
    }
    options = {"lr_schedule": [[0, 0.1], [500, 0.1]], "entropy_coeff_schedule": [[0, 0], [400, 0], [401, 9]]}
    for steps in (640, 1024):
        summary = train(toy(top=top, steps=steps, **options), tmp_path)
    column = "mean_return" if pick is max else "learner/entropy"
    best = pick(read_rows(tmp_path), key=lambda row: row[column])["env_steps"]
    assert [step_of(path) for path in by_step(tmp_path / "checkpoints")] == [1024, best]
    assert step_of(Path(summary["best_checkpoint"])) == best


def test_the_advice_for_a_locked_run_works(tmp_path):
    with locked(tmp_path, ""), pytest.raises(Refused, match="with --fresh and without this --output"):
        train(toy(), tmp_path)


def test_another_spelling_of_the_agent_resumes():
    path = train(toy({"run": "IMPALA"}), should_stop=lambda: True)["run"]
    assert train(toy({"run": "agents.impala:Agent"}))["run"] == path

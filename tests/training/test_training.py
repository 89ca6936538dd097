import csv
import json
import sys
import time
import warnings
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
import toys
import yaml
from helpers import LAPTOP, batch_of, game, run, shrunk, to_the_end, toy, trainer_of, wait_for
from safetensors.torch import load_file

from procgen_kit import ProcgenAlgorithm, load_policy, make_envs
from procgen_kit.api.launch import train
from procgen_kit.cluster.runners import RemoteRunners
from procgen_kit.cluster.session import RaySession
from procgen_kit.runs.manifest import by_step
from procgen_kit.runs.progress import read_rows
from procgen_kit.scoring.rollout import rollout
from procgen_kit.training.plan import make_plan

RAY = RaySession()
SERVER = replace(LAPTOP, cpus=4)
WORKERS = [0, pytest.param(1, marks=pytest.mark.slow), pytest.param(3, marks=pytest.mark.slow)]


@pytest.fixture(scope="module", autouse=True)
def one_ray():
    """Ray starts at most once for this file."""
    with RAY:
        yield


def trained(experiment, path, machine=SERVER):
    if experiment.config.num_workers not in (0, "auto"):
        RAY.start(300 * 2**20)
    summary = train(experiment, path, machine=machine)
    assert summary["error"] is None
    return summary


def weights(path):
    return load_file(by_step(path / "checkpoints")[0] / "model.safetensors")


@pytest.mark.parametrize(
    ("agent", "options", "learns"),
    [
        ("IMPALA", {}, True),
        ("IMPALA", {"num_sgd_iter": 2, "clip_param": 0.2, "sgd_minibatch_size": 32}, True),
        ("PPO", {"sgd_minibatch_size": 32}, True),
        ("PPG", {"sgd_minibatch_size": 32, "aux_buffer_steps": 256}, True),
        ("toys:Flipped", {}, False),
    ],
)
def test_learns_a_toy_task_but_not_with_the_advantage_flipped(tmp_path, agent, options, learns):
    trained(toy(top={"run": agent}, steps=5120, lr=0.05, gamma=0.5, **options), tmp_path)
    share = rollout(tmp_path, episodes=64)["mean_return"] / toys.EPISODE
    assert share > 0.9 if learns else share < 0.1


@pytest.mark.parametrize("workers", WORKERS)
def test_batches_are_exact_and_no_sample_is_dropped(tmp_path, workers):
    log, tally = tmp_path / "spy", tmp_path / "tally"
    options = {"top": {"run": "toys:Spy"}, "log": str(log), "env_config": {"tally": str(tally)}, "lr": 0.05}
    summary = trained(toy(steps=700, num_workers=workers, num_envs_per_worker=3, **options), tmp_path / "run")
    updates, by_env = toys.spied(log), defaultdict(list)
    assert [np.shape(update["steps"]) for update in updates] == [(8, 8, 3)] * 10
    assert {update["dtype"] for update in updates} == {"torch.uint8"}
    for _, env, count in np.concatenate([update["steps"] for update in updates]).reshape(-1, 3):
        by_env[env].append(count)
    assert all(counts == list(range(len(counts))) for counts in by_env.values())
    played = toys.tallied(tally)
    assert summary["env_steps"] == summary["trained_steps"] == sum(size for _, size in played) == 640
    assert len({process for process, _ in played}) == max(1, workers)
    # Sampling overlaps learning exactly when there are workers, and the reported lag is the real one.
    assert [update["lag"] for update in updates] == [0] + [min(1, workers)] * 9
    assert [update["on_policy"] for update in updates] == [not update["lag"] for update in updates]
    assert summary["max_policy_lag"] == min(1, workers)


@pytest.mark.slow
def test_a_lag_bound_of_zero_keeps_workers_on_policy(tmp_path):
    log = tmp_path / "spy"
    trained(
        toy(top={"run": "toys:Spy"}, log=str(log), lr=0.05, num_workers=1, max_policy_lag=0), tmp_path / "run"
    )
    assert {update["on_policy"] for update in toys.spied(log)} == {True}


@pytest.mark.slow
@pytest.mark.parametrize("slow_side", ["runner", "learner"])
def test_the_faster_side_sleeps(tmp_path, slow_side):
    import psutil

    RAY.start(300 * 2**20)
    tally = tmp_path / "tally"
    env_config = {"tally": str(tally), "sleep": 0.05 if slow_side == "runner" else 0}
    options = {
        "top": {"run": "toys:Spy"},
        "log": str(tmp_path / "spy"),
        "pause": 0.4 * (slow_side == "learner"),
    }
    algorithm = ProcgenAlgorithm(plan=make_plan(toy(num_workers=1, env_config=env_config, **options), SERVER))
    algorithm.train()
    both = [psutil.Process(), psutil.Process(toys.tallied(tally)[0][0])]
    before, started = sum(sum(each.cpu_times()[:2]) for each in both), time.monotonic()
    for _ in range(5):
        algorithm.train()
    busy, waited = sum(sum(each.cpu_times()[:2]) for each in both) - before, time.monotonic() - started
    algorithm.stop()
    assert busy < 0.3 * waited  # a spinning side would use all of it


@pytest.mark.parametrize("workers", WORKERS[:2])
@pytest.mark.parametrize("wrapper", [{"action_repeat": {"repeats": 3}}, "toys:Skip"])
def test_repeated_actions_count_against_the_budget(tmp_path, workers, wrapper):
    tally = tmp_path / "tally"
    experiment = toy(steps=1100, num_workers=workers, wrappers=[wrapper], env_config={"tally": str(tally)})
    summary = trained(experiment, tmp_path / "run")
    assert summary["env_steps"] == summary["trained_steps"] == 5 * 192
    assert sum(size for _, size in toys.tallied(tally)) == 5 * 192


def test_a_wrapper_cannot_overspend_even_the_first_batch(tmp_path):
    tally = tmp_path / "tally"
    summary = trained(
        toy(steps=100, wrappers=["toys:Skip"], env_config={"tally": str(tally)}), tmp_path / "run"
    )
    assert summary["env_steps"] == sum(size for _, size in toys.tallied(tally)) <= 100


def test_returns_come_from_raw_rewards(tmp_path):
    summary = trained(toy(wrappers=["toys:Bribe"], normalize_rewards=True), tmp_path)
    assert 0 < summary["mean_return"] <= toys.EPISODE
    assert 0 < rollout(tmp_path, 10)["mean_return"] <= toys.EPISODE


@pytest.mark.parametrize("workers", WORKERS[:2])
def test_a_model_may_change_its_input(tmp_path, workers):
    seen = {}
    for model in ("Linear", "Vandal"):
        options = {"top": {"run": "toys:Spy"}, "log": str(tmp_path / f"{model}.log"), "num_sgd_iter": 2}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trained(toy(model=f"toys:{model}", steps=256, num_workers=workers, **options), tmp_path / model)
        assert not [warning for warning in caught if "writ" in str(warning.message)]
        seen[model] = [update["steps"] for update in toys.spied(options["log"])]
    assert seen["Vandal"] == seen["Linear"]
    torch.testing.assert_close(weights(tmp_path / "Vandal"), weights(tmp_path / "Linear"), atol=0, rtol=0)


@pytest.mark.slow
def test_runners_play_different_levels():
    RAY.start(300 * 2**20)
    with trainer_of(game("coinrun", num_workers=2), SERVER, RemoteRunners) as trainer:
        assert len(set(batch_of(trainer)["levels"][:, 0].tolist())) == 8


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lstm", "plr", "dqn"])
def test_each_way_in_works_with_a_remote_runner(name):
    RAY.start(300 * 2**20)
    with trainer_of(shrunk(name, num_workers=1), SERVER, RemoteRunners) as trainer:
        if name == "plr":
            trainer.replica.learner.agent.level_weights = torch.eye(200)[7]
        trainer.start_acting()
        trainer.counters.env_steps = 10**6
        trainer.budget.stop.timesteps_total += 10**6
        _, batch = batch_of(trainer), batch_of(trainer)
        if name == "lstm":  # the learner's replay of the unroll is what the runner did
            assert batch["memory"].any()
            again = trainer.replica.learner.agent.reevaluate(batch)
            torch.testing.assert_close(again, {key: batch[key] for key in again})
        elif name == "plr":
            assert batch["levels"].unique().tolist() == [7]
        else:
            assert (batch["logits"].exp().amax(-1) > 0.99).all()
        assert to_the_end(trainer).counters.updates == 2


def test_acting_overlaps_learning_in_one_process(tmp_path):
    """The path of a GPU, on the CPU."""
    runs = []
    for name in ("first", "again"):
        log, tally = tmp_path / f"{name}.spy", tmp_path / f"{name}.tally"
        options = {"top": {"run": "toys:Spy"}, "log": str(log), "env_config": {"tally": str(tally)}}
        with trainer_of(toy(steps=700, lr=0.05, **options), overlapped=True) as trainer:
            trainer.step()
            wait_for(
                lambda tally=tally: len(toys.tallied(tally)) == 16
            )  # the next batch, with nobody waiting
            counters = to_the_end(trainer).counters
            runs.append(trainer.replica.learner.network.model.table.clone())
    updates = toys.spied(log)
    assert [update["lag"] for update in updates] == [0] + [1] * 9
    assert [update["on_policy"] for update in updates] == [True] + [False] * 9
    assert [step[2] for update in updates for step in update["steps"][0]] == list(range(80))
    assert counters.env_steps == counters.trained_steps == sum(size for _, size in toys.tallied(tally)) == 640
    assert torch.equal(*runs)


@pytest.mark.parametrize("fault", [{"env_config": {"fail_at": 20}}, {"options": {"fail_after": 2}}])
def test_a_fault_on_either_side_of_the_overlap_ends_the_run_with_its_steps_counted(tmp_path, fault):
    fault = {**fault, "env_config": {**fault.get("env_config", {}), "tally": str(tmp_path / "tally")}}
    with trainer_of(toy(learner_threads=1, **fault), overlapped=True) as trainer:
        with pytest.raises(ValueError, match="the planted fault"):
            to_the_end(trainer)
        assert trainer.finished
    played = sum(size for _, size in toys.tallied(tmp_path / "tally"))
    assert trainer.counters.trained_steps == 128
    assert 128 < played <= trainer.counters.env_steps <= played + 8


def test_an_agent_may_keep_a_batch():
    with trainer_of(toy()) as trainer:
        kept = []
        trainer.replica.learner.agent.update = lambda batch: kept.append((batch["obs"], batch["obs"].clone()))
        to_the_end(trainer)
    assert len(kept) == 16
    assert all(torch.equal(*pair) for pair in kept)


@pytest.mark.slow
def test_scoring_during_training_changes_neither_weights_nor_budget(tmp_path):
    options = {"levels": 2, "steps": 768, "augment": {"translate": 2}}
    plain = trained(game(**options), tmp_path / "plain", LAPTOP)
    scored = trained(
        game(evaluation_interval=2, evaluation_num_episodes=3, **options), tmp_path / "scored", LAPTOP
    )
    torch.testing.assert_close(weights(tmp_path / "plain"), weights(tmp_path / "scored"), atol=0, rtol=0)
    assert plain["env_steps"] == scored["env_steps"] == 768
    assert [row["env_steps"] for row in read_rows(tmp_path / "scored") if "test_return" in row] == [
        256,
        512,
        768,
    ]
    assert not any("test_return" in row for row in read_rows(tmp_path / "plain"))
    with trainer_of(game(**options)) as trainer:
        assert min(trainer.score(8)["levels"]) > 2


def test_rllibs_evaluate_and_from_checkpoint(tmp_path):
    first = ProcgenAlgorithm(
        plan=make_plan(toy(lr=0.05, gamma=0.5, steps=5120, evaluation_num_episodes=9), LAPTOP)
    )
    results = [first.train() for _ in range(79)]
    saved = first.save(str(tmp_path)).checkpoint
    first.stop()
    second = ProcgenAlgorithm.from_checkpoint(saved)
    scored, last = second.evaluate()["env_runners"], second.train()
    second.stop()
    assert (scored["episode_return_mean"] > 4, scored["num_episodes"]) == (True, 9)
    assert (results[-1]["done"], last["done"], last["timesteps_total"]) == (False, True, 5120)


def test_rllibs_metric_is_a_number_before_any_episode_has_ended():
    algorithm = ProcgenAlgorithm(plan=make_plan(toy(rollout_fragment_length=4), LAPTOP))
    result = algorithm.train()
    algorithm.stop()
    assert (result["episodes"], 0 < result["env_runners"]["episode_return_mean"] < 4) == (0, True)


def test_the_same_seed_gives_the_same_weights(tmp_path):
    for name, seed in (("first", 1), ("again", 1), ("other", 2)):
        trained(game(seed=seed, num_workers=0, augment={"translate": 2}), tmp_path / name, LAPTOP)
    torch.testing.assert_close(weights(tmp_path / "first"), weights(tmp_path / "again"), atol=0, rtol=0)
    assert not torch.equal(
        weights(tmp_path / "first")["dense.weight"], weights(tmp_path / "other")["dense.weight"]
    )


@pytest.mark.slow
def test_logits_survive_saving_and_a_new_process_without_ray_or_pickle(tmp_path):
    from ray.rllib.algorithms.algorithm import Algorithm

    experiment = game(model={"custom_model": "impala_cnn"}, wrappers=[{"frame_stack": {"frames": 2}}])
    algorithm = ProcgenAlgorithm(plan=make_plan(experiment, LAPTOP))
    assert isinstance(algorithm, Algorithm)
    assert algorithm.train()["num_env_steps_sampled_lifetime"] == 128
    obs = np.random.default_rng(0).integers(256, size=(4, 64, 64, 6), dtype=np.uint8)
    expected = algorithm.trainer.replica.network({"obs": torch.tensor(obs)})["logits"]
    algorithm.save_checkpoint(tmp_path)
    algorithm.stop()
    assert {path.suffix for path in tmp_path.iterdir()} == {".json", ".safetensors"}
    code = """
import json, sys, numpy as np, procgen_kit
sys.addaudithook(lambda event, _: event == "pickle.find_class" and sys.exit("unpickled"))
obs = np.random.default_rng(0).integers(256, size=(4, 64, 64, 6), dtype=np.uint8)
import threading, torch
torch.set_num_threads(3)
print(json.dumps(procgen_kit.load_policy(sys.argv[1]).logits(obs).tolist()))
assert (torch.get_num_threads(), threading.active_count()) == (3, 1)
assert "ray" not in sys.modules
"""
    torch.testing.assert_close(
        torch.tensor(json.loads(run([sys.executable, "-c", code, tmp_path]).stdout)), expected
    )


def test_the_run_folder(tmp_path):
    from tensorboardX.proto.event_pb2 import Event

    top = {"checkpoint_freq": 1, "keep_checkpoints_num": 2}
    summary = trained(game(steps=512, top=top, wrappers=["frame_difference", "merge_actions"]), tmp_path)
    assert json.loads((tmp_path / "summary.json").read_text()) == summary
    assert (summary["stop_reason"], summary["format_version"]) == ("steps", 1)
    assert summary["steps_per_second"] == pytest.approx(512 / summary["train_seconds"])
    assert 0 < sum(summary["time_split"].values()) <= summary["train_seconds"] + 0.01
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == [
        "step-000000384",
        "step-000000512",
    ]
    resolved = yaml.safe_load((tmp_path / "experiment.yaml").read_text())["test"]["config"]
    assert "auto" not in resolved.values()
    steps = [int(row["env_steps"]) for row in csv.DictReader((tmp_path / "progress.csv").open())]
    assert steps[-1] == 512
    assert all(before < after for before, after in pairwise(steps))

    records, logged = next(tmp_path.glob("events.out.tfevents.*")).read_bytes(), set()
    while records:
        size = int.from_bytes(records[:8], "little")
        event, records = Event.FromString(records[12 : 12 + size]), records[16 + size :]
        logged |= {(value.tag, event.step) for value in event.summary.value}
    assert {(f"learner/{name}", 512) for name in ("entropy", "approx_kl", "explained_variance")} <= logged

    policy = load_policy(tmp_path)
    envs = policy.wrap(make_envs({"env_name": "starpilot"}, 3, 0))
    assert envs.step(policy.act(envs.reset()[0]))[0].shape == (3, 64, 64, 6)
    with pytest.raises(ValueError, match=r"policy\.wrap"):
        policy.act(np.zeros((3, 64, 64, 3), np.uint8))

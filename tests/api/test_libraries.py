"""RLlib's algorithms, Gymnasium's ids, and policies that the kit did not train."""

import json
import re
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.wrappers import vector
from helpers import LAPTOP, ROOT, game, isolated, kit, run, toy

import procgen_kit
from procgen_kit import Refused
from procgen_kit.api.launch import train
from procgen_kit.config.games import GAMES, NOOP
from procgen_kit.scoring.portable import export_onnx

MAZE = {"config.env_config.env_name": "maze"}


def test_every_game_is_registered_and_passes_gymnasiums_check():
    assert all(f"procgen-{name}-v0" in gymnasium.registry for name in GAMES)
    env = gymnasium.make(
        "procgen_kit:procgen-coinrun-v0", num_levels=3, start_level=7, render_mode="rgb_array"
    )
    check_env(env.unwrapped, skip_close_check=True)
    assert {env.reset()[1]["level_seed"] for _ in range(30)} == {7, 8, 9}
    with pytest.raises(Refused, match="num_levels"):
        gymnasium.make("procgen-coinrun-v0", num_level=3)


def test_gymnasiums_vector_wrappers_work_and_count_every_step():
    envs = gymnasium.make_vec("procgen_kit:procgen-maze-v0", 2)
    envs = vector.RecordEpisodeStatistics(vector.NormalizeObservation(vector.GrayscaleObservation(envs)))
    assert envs.reset(seed=0)[0].shape == (2, 64, 64)
    for _ in range(1001):
        envs.step(np.full(2, NOOP))
    assert list(envs.length_queue) == [500] * 4  # the game's own limit, also after a reset


@pytest.mark.parametrize("name", ["NormalizeObservation", "RecordEpisodeStatistics"])
def test_a_wrapper_that_needs_the_other_reset_order_is_refused(name):
    with pytest.raises(Refused, match="reset one step late"):
        game(wrappers=[f"gymnasium.wrappers.vector:{name}"])


def test_gymnasiums_other_wrappers_train(tmp_path):
    wrappers = [{"gymnasium.wrappers.vector:GrayscaleObservation": {"keep_dim": True}}]
    train(game(wrappers=[*wrappers, "gymnasium.wrappers.vector:NormalizeReward"]), tmp_path, machine=LAPTOP)
    envs = procgen_kit.load_policy(tmp_path).make_envs(1, 0)
    assert (envs.reset()[0].shape, envs.return_rms.count > 1) == ((1, 64, 64, 1), True)


def test_a_function_gets_the_levels_of_the_kits_own_agents_and_joins_their_table(tmp_path):
    rng, first = np.random.default_rng(0), []

    def wander(obs, starts):
        assert (obs.shape, obs.dtype, starts.dtype) == ((len(starts), 64, 64, 3), np.uint8, bool)
        first.append(starts.sum())
        return rng.integers(15, size=len(obs))

    miner = {"config.env_config.env_name": "miner"}
    result = procgen_kit.rollout(wander, episodes=4, seed=3, set=miner, output=tmp_path / "wander")
    assert result["levels"] == procgen_kit.rollout(ROOT / "zoo/miner", episodes=4, seed=3)["levels"]
    assert first[0] == 4 < sum(first)
    assert result["normalized_score"] == pytest.approx((result["mean_return"] - 1.5) / 11.5)
    procgen_kit.report([tmp_path / "wander", ROOT / "zoo/miner"], figures=tmp_path / "figures")
    header, row, _ = (tmp_path / "figures/games.csv").read_text().splitlines()
    assert header.split(",")[1] == "wander"
    assert row.startswith(f"miner,{result['mean_return']},")
    with pytest.raises(Refused, match="holds other files"):
        procgen_kit.rollout(wander, episodes=1, set=MAZE, output=tmp_path / "wander")


@pytest.mark.parametrize(
    ("function", "options", "said"),
    [
        (lambda obs, starts: np.zeros((2, 15)), MAZE, r"shape \(2, 15\)"),
        (lambda obs, starts: (np.zeros(2, int), None), MAZE, "one whole number"),
        (lambda obs, starts: [3, 15], MAZE, "the action 15"),
        (lambda obs, starts: [0, 0], {}, "which game"),
    ],
)
def test_a_functions_mistakes_are_named(function, options, said):
    with pytest.raises(Refused, match=said):
        procgen_kit.rollout(function, episodes=2, set=options)


@pytest.mark.slow
def test_an_onnx_file_scores_as_its_run_does_and_holds_no_path(tmp_path):
    export_onnx(procgen_kit.load_policy(ROOT / "zoo/miner"), tmp_path / "miner.onnx")
    content = (tmp_path / "miner.onnx").read_bytes()
    assert not any(word.encode() in content for word in (str(ROOT), sys.prefix, "site-packages"))
    result, _ = kit("rollout", tmp_path / "miner.onnx", "--episodes", 6, "--output", tmp_path / "score")
    assert result["lengths"] == procgen_kit.rollout(ROOT / "zoo/miner", episodes=6)["lengths"]
    assert json.loads((tmp_path / "score/rollout.json").read_text())["returns"] == result["returns"]


@pytest.mark.slow
def test_the_pages_examples(repository):
    for content, name in re.findall(
        r"```\w+\n(# (\S+)\n.*?)```", (ROOT / "docs/libraries.md").read_text(), re.DOTALL
    ):
        (repository / name).write_text(content)
    here = {"cwd": repository}
    assert run([sys.executable, "gymnasium_example.py"], **here).stdout == "(64, 64, 3) (8, 64, 64, 1)\n"
    run([sys.executable, "sb3_example.py"], **here)
    assert "starpilot: sb3-starpilot<" in procgen_kit.report(repository / "outputs/sb3-starpilot").read_text()
    command = [
        sys.executable,
        "-m",
        "procgen_kit",
        "train",
        "experiments/appo.yaml",
        "--output",
        "outputs/appo",
    ]
    run(isolated(*command, "--set", "stop.timesteps_total=1024"), **here)
    assert procgen_kit.rollout(repository / "outputs/appo", episodes=1)["game"] == "starpilot"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run_name", "config", "said"),
    [
        ("rllib:DQN", {}, "not among"),
        ("rllib:PPO", {"optimizer": "muon"}, "cannot honour 'muon'"),
        ("rllib:IMPALA", {"lambda": 0.9}, "cannot honour 0.9"),
        ("rllib:PPO", {"rllib": {"lr": 1}}, r"Set config\.lr"),
        ("rllib:PPO", {"rllib": {"kl_coef": 1}}, "Did you mean `kl_coeff`"),
        ("rllib:PPO", {"rllib": {"num_env_runners": 1}}, "is set by the kit"),
        (["rllib:PPO", "PLR"], {}, "combine with no other"),
    ],
)
def test_what_rllib_cannot_honour_is_refused(run_name, config, said):
    with pytest.raises(Refused, match=said):
        toy({"run": run_name}, **config)


@pytest.mark.slow
def test_rllibs_algorithms_learn_within_the_budget_and_resume(tmp_path):
    results = json.loads(
        run(isolated(sys.executable, ROOT / "tests/rllib_runs.py", tmp_path)).stdout.splitlines()[-1]
    )
    assert len(results) == 3
    for name, result in results.items():
        assert result["error"] is None, name
        assert 0.9 * 6000 < result["trained_steps"] <= result["env_steps"] == result["played"] <= 6000, name
        assert result["return"] > 4, name  # of 5, where chance gives 1.7
        assert result["optimizer_steps"][1] > 1.5 * result["optimizer_steps"][0], name
        assert result["last_lr"] < 0.04, name
    assert (tmp_path / "subclass ran").exists()
    assert not [path for path in tmp_path.rglob("*") if path.suffix in (".pkl", ".pt")]

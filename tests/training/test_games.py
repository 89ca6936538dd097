"""One agent on several games, and from one game to another."""

import csv
from statistics import fmean

import numpy as np
import pytest
import torch
from helpers import LAPTOP, batch_of, game, trainer_of

import procgen_kit
from procgen_kit import load_policy, make_envs
from procgen_kit.api.launch import train
from procgen_kit.config.games import normalize
from procgen_kit.learning.rewards import RewardScale
from procgen_kit.runs.progress import read_rows
from procgen_kit.system.errors import Refused

GAMES = ["bigfish", "bossfight", "starpilot"]
MERGED = {"wrappers": ["merge_actions"]}


def test_each_game_has_its_share_of_a_batch():
    with trainer_of(game(GAMES, train_batch_size=48, rollout_fragment_length=4, **MERGED)) as trainer:
        batch, groups = batch_of(trainer), trainer.replica.collector.sampler.groups
    assert (batch["games"][:, 0].tolist(), batch["logits"].shape[-1]) == ([0, 1, 2] * 4, 11)
    played = [part.game for group in groups for part in group.meter.env._parts]
    assert played == GAMES * 2
    with trainer_of(game(GAMES, train_batch_size=32, rollout_fragment_length=4)) as trainer:
        games = batch_of(trainer)["games"][:, 0].tolist()
        assert games == [0, 1, 2, 0, 1, 2, 0, 1]
        assert trainer.replica.collector.sampler.groups[1].meter.env.game == "bossfight+starpilot+bigfish"


def test_each_game_has_its_own_reward_scale():
    games, returns = torch.arange(4) % 2, torch.tensor([0.0, 0, 2, 20])
    assert RewardScale(games.device, games=2)(torch.ones(4), returns, games).tolist() == pytest.approx(
        [1, 0.1] * 2
    )


@pytest.mark.slow
def test_each_game_has_its_curve_and_its_score(tmp_path):
    options = {"evaluation_interval": 8, "evaluation_num_episodes": 1, "normalize_rewards": True, **MERGED}
    train(
        game(GAMES, steps=1536, train_batch_size=192, rollout_fragment_length=64, **options),
        tmp_path / "run",
        machine=LAPTOP,
    )
    row, result = read_rows(tmp_path / "run")[-1], procgen_kit.rollout(tmp_path / "run", episodes=2)
    assert row["normalized_score"] == pytest.approx(
        fmean(normalize(g, "easy", row[f"mean_return/{g}"]) for g in GAMES), abs=1e-6
    )
    assert row["test_return"] == pytest.approx(fmean(row[f"test_return/{name}"] for name in GAMES))
    assert (list(result["games"]), result["episodes"]) == (GAMES, 6)
    assert result["normalized_score"] == fmean(each["normalized_score"] for each in result["games"].values())
    procgen_kit.report(tmp_path / "run", figures=tmp_path)
    assert sorted(path.stem for path in tmp_path.glob("curves-*.pdf")) == [f"curves-{name}" for name in GAMES]
    table = list(csv.DictReader((tmp_path / "games.csv").read_text("utf-8-sig").splitlines()))
    assert [float(row["test"]) for row in table] == pytest.approx(
        [*(each["mean_return"] for each in result["games"].values()), result["normalized_score"]]
    )
    unseen = procgen_kit.rollout(
        tmp_path / "run", episodes=1, set={"config.env_config.env_name": ["dodgeball", "bigfish"]}
    )
    assert list(unseen["games"]) == ["dodgeball", "bigfish"]


@pytest.mark.parametrize(
    ("names", "options", "said"),
    [
        (["maze", "maze"], {}, "different games"),
        (["maze", "minor"], {}, "Did you mean `miner`"),
        (GAMES, {"train_batch_size": 32}, "3 games need as many envs"),
    ],
)
def test_a_bad_list_of_games_is_refused(names, options, said):
    with pytest.raises(Refused, match=said):
        train(game(names, **options), machine=LAPTOP)


def test_a_list_as_people_type_it():
    assert game("BigFish, maze") == game(["bigfish", "Maze"])
    assert game(["maze"]) == game("maze")


@pytest.fixture(scope="module")
def bossfight(tmp_path_factory):
    train(game("bossfight", steps=128, **MERGED), path := tmp_path_factory.mktemp("run"), machine=LAPTOP)
    return path


def test_an_action_means_the_same_in_another_game(bossfight):
    """Bossfight and ninja each have ten actions, which differ."""
    policy, options = load_policy(bossfight), {"env_name": "ninja", "num_levels": 1}
    wrapped, plain = policy.wrap(make_envs(options, 10, 0)), make_envs(options, 10, 0)
    wrapped.reset(), plain.reset()
    for _ in range(5):
        assert np.array_equal(wrapped.step(np.arange(10))[0], plain.step(np.arange(10))[0])
    assert policy.action_names[::3] == ["left+down", "down", "right+down", "fire"]


def test_a_start_from_another_games_agent_goes_by_the_actions_meaning(bossfight, tmp_path, caplog):
    options = {"initial_weights": str(bossfight), "steps": 128, "lr": 0, "seed": 1, **MERGED}
    with pytest.raises(Refused, match=r"(?s)policy\.weight: 7 of its 10.*initial_weights_strict"):
        train(game("ninja", **options), machine=LAPTOP)
    model = {"custom_model": "small_cnn", "custom_model_config": {"auxiliary_value": True}}
    train(game("ninja", initial_weights_strict=False, model=model, **options), tmp_path, machine=LAPTOP)
    assert "auxiliary_value.weight: missing there, [1, 256] here" in caplog.text
    old, new = load_policy(bossfight), load_policy(tmp_path)
    frames = np.full((1, 64, 64, 3), 99, np.uint8)
    was, now = (
        dict(zip(each.trained.game_actions(10), each.logits(frames)[0], strict=True)) for each in (old, new)
    )
    shared = was.keys() & now.keys()
    assert {action: now[action] for action in shared} == pytest.approx(
        {action: was[action] for action in shared}
    )
    assert now.keys() - was.keys() == {10, 11, 12}

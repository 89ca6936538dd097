"""A loaded policy, and the record of its episodes."""

import numpy as np
import pytest
import torch
from helpers import LAPTOP, game
from learners import network
from torch import nn

from procgen_kit import load_policy, make_envs
from procgen_kit.api.launch import train
from procgen_kit.scoring.referee import Referee
from procgen_kit.scoring.rollout import rollout
from procgen_kit.scoring.saliency import saliency


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    train(
        game(levels=2, wrappers=["merge_actions", "action_repeat"]),
        path := tmp_path_factory.mktemp("run"),
        machine=LAPTOP,
    )
    return path


def test_logits_and_values_for_any_number_of_frames(plain):
    policy, frames = (
        load_policy(plain),
        np.random.default_rng(0).integers(256, size=(600, 64, 64, 3), dtype=np.uint8),
    )
    with torch.no_grad():
        expected = policy.model(torch.from_numpy(frames))
    np.testing.assert_allclose(policy.logits(frames), expected["logits"], atol=1e-5)
    np.testing.assert_allclose(policy.values(frames), expected["values"], atol=1e-5)


def test_a_policy_makes_envs_like_its_own(plain):
    policy = load_policy(plain)
    envs = policy.make_envs(16, 0)
    assert (set(envs.reset()[1]["level_seed"]), envs.single_action_space.n) == (
        {0, 1},
        len(policy.action_names),
    )


def test_a_policy_keeps_to_the_cores_that_it_is_given(plain, monkeypatch):
    monkeypatch.setenv("PROCGEN_KIT_CPUS", "1")
    policy, used, before = load_policy(plain), [], torch.get_num_threads()
    policy.model.register_forward_hook(lambda *_: used.append(torch.get_num_threads()))
    torch.set_num_threads(3)
    policy.act(np.zeros((1, 64, 64, 3), np.uint8))
    assert (used, torch.get_num_threads()) == ([1], 3)
    torch.set_num_threads(before)


def test_each_set_of_envs_has_its_own_memory(tmp_path):
    train(
        game(model={"custom_model": "small_cnn", "use_lstm": True, "lstm_cell_size": 8}),
        tmp_path,
        machine=LAPTOP,
    )

    def play(seeds, change=lambda obs: obs):
        policy = load_policy(tmp_path)
        sets = [policy.make_envs(2, seed) for seed in seeds]
        frames = [envs.reset()[0] for envs in sets]
        for index, envs in list(enumerate(sets)) * 5:
            policy.act(change(frames[index]))
            frames[index] = envs.step(np.zeros(2, int))[0]
        return policy.logits(frames[0]).tolist()

    assert (
        play([0]) == play([0, 1]) == play([0, 0]) == play([0], np.array) != play([0, 1], lambda obs: obs // 2)
    )
    with pytest.raises(ValueError, match="whose frames"):
        play([0, 1], np.array)


def test_an_episodes_length_and_outcome():
    def played(name, choose):
        referee = Referee(lambda count, seed: make_envs({"env_name": name}, count, seed), 12, 0, name, "easy")
        referee.reset()
        while referee.playing.any():
            referee.step(choose())
        result = referee.result()
        return set(
            zip(
                result["outcomes"],
                result["returns"],
                (length == 500 for length in result["lengths"]),
                strict=True,
            )
        )

    rng = np.random.default_rng(0)
    assert played("maze", lambda: rng.integers(9, size=12)) == {
        ("completed", 10, False),
        ("timeout", 0, True),
    }
    assert played("leaper", lambda: np.full(12, 5)) >= {("died", 0, False)}


def test_a_recording_has_every_step_episode_after_episode(plain, tmp_path):
    result = rollout(plain, 40, record=tmp_path / "steps.npz")
    steps, policy = dict(np.load(tmp_path / "steps.npz", allow_pickle=False)), load_policy(plain)
    assert (list(steps), {len(each) for each in steps.values()}) == (
        ["obs", "actions", "rewards", "dones", "levels", "logits", "values"],
        {len(steps["obs"])},
    )
    ends = np.flatnonzero(steps["dones"]) + 1
    assert [each.sum() for each in np.split(steps["rewards"], ends[:-1])] == result["returns"]
    assert steps["levels"][ends - 1].tolist() == result["levels"]
    assert np.abs(2 * np.diff([0, *ends]) - result["lengths"]).max() <= 1  # each action is played twice
    np.testing.assert_allclose(policy.logits(steps["obs"][:50]), steps["logits"][:50], atol=1e-5)
    envs = policy.wrap(
        make_envs({"env_name": "starpilot", "num_levels": 1, "start_level": result["levels"][0]}, 1, 0)
    )
    replayed = [envs.reset()[0], *(envs.step(action)[0] for action in steps["actions"][: ends[0] - 1, None])]
    assert np.array_equal(np.concatenate(replayed), steps["obs"][: ends[0]])


def test_saliency_finds_the_one_patch_that_a_model_sees():
    class Peeping(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(4 * 6 * 3, 4)

        def forward(self, obs):
            return {"logits": self.head(obs[:, 2:6, 9:15].flatten(1) / 255)}

    steps, patch = {"obs": np.ones((70, 16, 16, 3), np.uint8)}, np.zeros((70, 16, 16), bool)
    patch[:, 2:6, 9:15] = True
    assert np.array_equal(saliency(network(model=Peeping()), steps) > 0, patch)

import json
from pathlib import Path

import numpy as np
import pytest
import toys

from procgen_kit import make_envs
from procgen_kit.config.games import GAMES, normalize
from procgen_kit.envs.assembly import wrap
from procgen_kit.errors import Refused

# Recorded from the official procgen 0.10.7 package.
TRACES = [
    json.loads(line) for line in Path(__file__).with_name("procgen-traces.jsonl").read_text().splitlines()
]


@pytest.mark.parametrize("trace", TRACES, ids=lambda trace: trace["env_name"])
def test_trace_replays(trace):
    config = {key: trace[key] for key in ("env_name", "distribution_mode", "start_level")}
    envs = make_envs({**config, "num_levels": 1}, 1, seed=0)
    envs.reset()
    rewards, ends = {}, []
    for index, digit in enumerate(trace["actions"]):
        obs, reward, terminated, truncated, _ = envs.step(np.array([int(digit, 16)]))
        if reward[0]:
            rewards[str(index)] = float(reward[0])
        if terminated[0] or truncated[0]:
            ends.append(index)
            assert obs[0].mean(axis=(0, 1)) == pytest.approx(trace["mean_rgb_after_end"], abs=0.5)
    assert ends == trace["episode_ends"]
    assert rewards == pytest.approx(trace["rewards"], abs=1e-4)


@pytest.mark.parametrize("name", GAMES)
def test_every_mode_plays(name):
    for mode in ("easy", "hard", *GAMES[name].extra_modes):
        envs = make_envs({"env_name": name, "distribution_mode": mode}, 2, seed=1)
        envs.reset()
        obs = envs.step(np.array([0, 14]))[0]
        assert (obs.shape, obs.dtype) == ((2, 64, 64, 3), np.uint8)
        assert obs.std() > 0


@pytest.mark.parametrize(
    "option",
    [
        "paint_vel_info",
        "use_backgrounds",
        "use_generated_assets",
        "use_monochrome_assets",
        "restrict_themes",
        "center_agent",
    ],
)
def test_option_changes_the_picture(option):
    frames = [make_envs({option: value}, 4, seed=0).reset()[0] for value in (False, True)]
    assert not np.array_equal(*frames)


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"env_name": "coinrum"}, "coinrun"),
        ({"distribution_mode": "memory"}, "no memory mode"),
        ({"distribution_mode": "exploration", "num_levels": 5}, "one fixed level"),
        ({"num_levels": -1}, "at least 0"),
        ({"start_level": 2**31 - 2, "num_levels": 5}, "last level"),
        ({"use_sequential_levels": True}, "cannot be honoured"),
    ],
)
def test_bad_options_are_refused_in_python(config, said):
    with pytest.raises(Refused, match=said):
        make_envs(config, 1, 0)


@pytest.mark.parametrize("actions", [[-1], [15], [1.5], [0, 0]])
def test_illegal_actions_are_refused(actions):
    envs = make_envs({}, 1, 0)
    envs.reset()
    with pytest.raises(ValueError, match="illegal action"):
        envs.step(np.array(actions))


def test_seeds_fix_levels_and_neighbours_share_none():
    first, again, other = (list(make_envs({}, 8, seed).reset()[1]["level_seed"]) for seed in (0, 0, 1))
    assert first == again
    assert len({*first, *other}) == 16
    limited = make_envs({"num_levels": 3, "start_level": 7}, 32, 2**40).reset()[1]["level_seed"]
    assert set(limited) == {7, 8, 9}


def counts(obs):
    return obs.reshape(len(obs), -1).view(np.int32)[0, 2::3].tolist()


def test_sparse_stack_never_shows_two_episodes():
    envs = wrap(toys.cues({}, 2, 0), [{"frame_stack": {"frames": 4, "keep": [0, -1]}}])
    seen = [counts(envs.reset()[0])] + [counts(envs.step(np.zeros(2, int))[0]) for _ in range(6)]
    assert seen == [[0, 0], [0, 1], [0, 2], [0, 3], [1, 4], [5, 5], [5, 6]]


def test_frame_difference():
    plain, envs = make_envs({}, 1, 0), wrap(make_envs({}, 1, 0), [{"frame_difference": {}}])
    before = plain.reset()[0].astype(int)
    assert (envs.reset()[0][..., 3:] == 128).all()
    now, obs = plain.step([5])[0], envs.step([5])[0]
    assert np.array_equal(obs[..., :3], now)
    assert np.array_equal(obs[..., 3:], 128 + (now - before) // 2)
    assert (obs[..., 3:] != 128).any()


def test_action_repeat_pays_every_reward_to_its_own_episode():
    class Ones(toys.Cues):
        def step(self, actions):
            obs, rewards, *rest = super().step(actions)
            return obs, np.ones_like(rewards), *rest

    envs = wrap(Ones({}, 1, 0), [{"action_repeat": {"repeats": 2}}])
    envs.reset()
    steps = [envs.step(np.zeros(1, int)) for _ in range(5)]
    assert [(step[1][0], step[2][0]) for step in steps] == [(2, 0), (2, 0), (1, 1), (3, 0), (2, 1)]


@pytest.mark.parametrize("name", GAMES)
def test_each_dropped_action_has_a_kept_twin(name):
    """Fifteen envs of one level take the same random steps, but for their own action every few steps."""
    envs = make_envs({"env_name": name, "num_levels": 1, "start_level": 3}, 15, 0)
    envs.reset()
    rng, kept, same = np.random.default_rng(0), list(GAMES[name].actions), np.ones((15, 15), bool)
    for step in range(120):
        obs = envs.step(np.arange(15) if step % 3 else np.full(15, rng.choice(kept)))[0]
        sums = np.array([hash(frame.tobytes()) for frame in obs])
        same &= sums[:, None] == sums
    assert same[:, kept].any(axis=1).all()
    merged = wrap(make_envs({"env_name": name}, 1, 0), [{"merge_actions": {}}])
    assert merged.single_action_space.n == len(kept)


def test_normalised_score_is_not_clipped():
    assert normalize("coinrun", "easy", 2.5) == -0.5
    assert normalize("starpilot", "hard", 35) == 1
    assert normalize("maze", "memory", 5) is None

import json
import platform
import re
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import toys
from helpers import experiment, need, run
from learners import network

from procgen_kit import make_envs
from procgen_kit.acting.actor import Actor
from procgen_kit.config.games import GAMES, normalize
from procgen_kit.envs.assembly import make_base, wrap
from procgen_kit.system.errors import Refused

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


def test_the_private_games_can_be_scored_but_not_played():
    assert normalize("caterpillar", "easy", 24) == 1
    assert normalize("safezone", "easy", 5.1) == pytest.approx(0.5)
    with pytest.raises(Refused, match="env_name"):
        make_envs({"env_name": "safezone"}, 1, 0)


def test_reset_takes_a_seed():
    first, second = make_envs({}, 2, 0), make_envs({}, 2, 1)
    levels = [
        envs.reset(seed=seed)[1]["level_seed"].tolist()
        for envs, seed in ((first, 11), (second, 11), (first, 2))
    ]
    assert levels[0] == levels[1] == make_envs({}, 2, 11).reset()[1]["level_seed"].tolist() != levels[2]


def test_render():
    envs = make_envs({"render_mode": "rgb_array"}, 2, 0)
    envs.reset()
    obs = envs.step([7, 7])[0]
    assert envs.render_mode == "rgb_array"
    assert np.array_equal(envs.render(), obs)


@pytest.mark.slow
def test_a_forked_child_gets_an_error_and_can_end():
    code = """
import os, procgen_kit
envs = procgen_kit.make_envs({}, 2, 0)
envs.reset()
if os.fork():
    os.wait()
    print(envs.step([0, 0])[0].shape)
else:
    envs.step([0, 0])
"""
    done = run([sys.executable, "-c", code], timeout=60)
    assert "after the fork" in done.stderr
    assert done.stdout == "(2, 64, 64, 3)\n"


def cartpole(config, num_envs, seed):
    return gymnasium.make_vec("CartPole-v1", num_envs, **config)


@pytest.mark.parametrize("config", [{}, {"vectorization_mode": "sync"}])
def test_envs_that_reset_a_step_late(config):
    envs = make_base(experiment(top={"env": "test_envs:cartpole"}, env_config=config), 3, 0)
    envs.reset()
    returns, total = [], np.zeros(3)
    for _ in range(60):
        obs, rewards, ended, _, _ = envs.step(np.ones(3, int))
        total += rewards
        assert np.abs(obs[ended]).max(initial=0) <= 0.05  # a new episode's first state
        returns += total[ended].tolist()
        total[ended] = 0
    assert len(returns) > 10
    assert set(returns) <= {8, 9, 10, 11}  # how long the pole stays up if it is always pushed one way


@pytest.mark.parametrize(
    "wrappers",
    [
        [{"frame_stack": {"frames": 4, "keep": [0, -1]}}],
        [{"frame_stack": {}}, {"merge_actions": {}}],
        [{"action_repeat": {}}, {"frame_difference": {}}],
    ],
)
def test_an_actor_stacks_frames_as_the_wrapper_does(wrappers):
    whole, rest = (wrap(make_envs({"env_name": "bigfish"}, 4, 0), wrappers) for _ in range(2))
    actor = Actor(network(), None, 0).attach(rest)
    assert np.array_equal(actor._observation(), whole.reset()[0])
    ends = 0
    for actions in np.random.default_rng(0).integers(9, size=(150, 4)):
        ends += actor._step(actions)[1].sum()
        assert np.array_equal(actor.obs, whole.step(actions)[0])
    assert (ends > 0, actor.stack.deferred) == (True, True)


def test_a_stack_that_another_wrapper_reads_stays_on_the_host():
    envs = wrap(make_envs({}, 1, 0), [{"frame_stack": {}}, {"action_repeat": {}}])
    assert Actor(network(), None, 0).attach(envs).stack is None


def test_several_games_are_dealt_to_the_envs_in_turn():
    games = ["bigfish", "maze", "miner"]
    mixed = make_envs({"env_name": games, "num_levels": 1, "start_level": 5}, 5, 0)
    alone = [make_envs({"env_name": games[i % 3], "num_levels": 1, "start_level": 5}, 1, 0) for i in range(5)]
    assert np.array_equal(mixed.reset()[0], np.concatenate([each.reset()[0] for each in alone]))
    for actions in np.random.default_rng(0).integers(9, size=(60, 5)):
        steps = [each.step(action)[:3] for each, action in zip(alone, actions[:, None], strict=True)]
        np.testing.assert_equal(mixed.step(actions)[:3], tuple(map(np.concatenate, zip(*steps, strict=True))))


@pytest.mark.slow
def test_the_traces_replay_with_qts_wheel_alone(tmp_path):
    """The system's Qt is hidden behind an empty file, in a mount namespace of the test's own."""
    system = re.findall(
        r"=> (\S+libQt5(?:Gui|Core)\.so\.5)$", run(["/sbin/ldconfig", "-p"]).stdout, re.MULTILINE
    )
    script = "".join(f"mount --bind /dev/null {path} && " for path in system) + 'exec "$@"'
    hidden = ["unshare", "--mount", "--map-root-user", "sh", "-c", script, "sh"]
    need(subprocess.run([*hidden, "true"], capture_output=True).returncode == 0, "cannot mount")
    if platform.machine() != "x86_64":
        pytest.skip("Qt has a wheel for x86-64 only")
    code = "import envpool, envs.test_envs as t; [t.test_trace_replays(each) for each in t.TRACES]; "
    code += "print(open('/proc/self/maps').read())"
    loaded = set(re.findall(r"\S+libQt5Gui\S+", run([*hidden, sys.executable, "-c", code]).stdout))
    assert ["PyQt5" in path for path in loaded] == [True]


@pytest.mark.parametrize(("game", "mode", "length"), [("plunder", "easy", 667), ("jumper", "memory", 2000)])
def test_a_games_own_timer_is_no_death(game, mode, length):
    envs = make_envs({"env_name": game, "distribution_mode": mode, "num_levels": 1}, 1, 0)
    envs.reset()
    steps = next(step for step in range(1, 5000) if envs.step(np.array([4]))[2][0])
    assert (steps, envs.outcomes[0]) == (length, "timeout")

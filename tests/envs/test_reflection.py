import numpy as np
import pytest
import torch
from helpers import game, toy
from learners import network

from models import small_cnn
from procgen_kit import make_envs
from procgen_kit.acting.sampler import Request, Sampler
from procgen_kit.config.games import MOVE_NAMES, NOOP
from procgen_kit.envs.reflection import Reflected
from procgen_kit.system.errors import Refused

ENVS = 48


def reflected(name, **options):
    return Reflected(make_envs({"env_name": name, **options}, ENVS, 0, threads=1), [name] * ENVS, 0)


def turns_of(frame):
    return [np.rot90(each, quarters) for each in (frame, np.fliplr(frame)) for quarters in range(4)]


def turn_between(plain, shown):
    """0 is none, 2 is half a turn, 4 is the mirror from left to right, and 6 that from top to bottom."""
    return next(index for index, turn in enumerate(turns_of(plain)) if np.array_equal(turn, shown))


@pytest.mark.parametrize(
    ("name", "turns"),
    [
        ("coinrun", {0}),
        ("miner", {0, 4}),
        ("starpilot", {0, 6}),
        ("bigfish", {0, 2, 4, 6}),
        ("chaser", set(range(8))),
    ],
)
def test_a_game_is_shown_in_its_own_mirrors_only(name, turns):
    plain = make_envs({"env_name": name}, ENVS, 0, threads=1).reset()[0]
    assert set(map(turn_between, plain, reflected(name).reset()[0])) == turns


def test_a_view_lasts_for_one_episode():
    envs = reflected("bigfish")
    obs, _ = envs.reset()
    turns = np.array(list(map(turn_between, envs.unwrapped.render(), obs)))
    changes = 0
    for _ in range(100):
        obs, _, ended, _, _ = envs.step(np.full(ENVS, MOVE_NAMES.index("left+up")))
        before, turns = turns, np.array(list(map(turn_between, envs.unwrapped.render(), obs)))
        assert np.array_equal(turns[~ended], before[~ended])
        changes += np.sum(turns != before)
    assert changes > 0


@pytest.mark.parametrize(
    ("move", "opposite", "axis"), [("right", "left", 1), ("down", "up", 0)], ids=["across", "down"]
)
def test_the_player_moves_on_the_screen_as_the_action_says(move, opposite, axis):
    died = np.zeros(ENVS, bool)

    def frames_after(action):
        envs = reflected("dodgeball", use_backgrounds=False)
        envs.reset()
        for _ in range(2):
            obs, _, ended, _, _ = envs.step(np.full(ENVS, action))
            died[ended] = True
        return obs

    still = frames_after(NOOP)
    onward, back = ((frames_after(MOVE_NAMES.index(name)) != still).any(3) for name in (move, opposite))
    assert died.mean() < 0.5  # the walls kill
    for first, second in zip(onward[~died], back[~died], strict=True):
        shift = np.argwhere(first).mean(0) - np.argwhere(second).mean(0)
        assert shift[axis] > abs(shift[1 - axis])


def test_training_reflects_each_of_several_games_by_its_own_mirrors():
    def first_frames(reflects):
        experiment = game(["coinrun", "miner"], reflect_episodes=reflects, env_threads=1)
        envs = make_envs({}, 1, 0)
        model = small_cnn.Model(envs.single_observation_space, envs.single_action_space)
        model.num_actions = 15
        sampler = Sampler(experiment, network(1, model, (64, 64, 3)), None, 16, 0)
        with torch.no_grad():
            return sampler.sample(Request(1, 10**6))[1]["obs"][:, 0].numpy()

    turns = list(map(turn_between, first_frames(False), first_frames(True)))
    assert (set(turns[::2]), set(turns[1::2])) == ({0}, {0, 4})


def test_a_custom_env_has_no_mirrors():
    with pytest.raises(Refused, match=r"reflect_episodes.*custom env"):
        toy(reflect_episodes=True)

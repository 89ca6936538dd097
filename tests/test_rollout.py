import av
import numpy as np
import pytest
import toys
from helpers import LAPTOP, experiment, game
from scipy import stats

from procgen_kit.errors import Refused
from procgen_kit.launch import train
from procgen_kit.scoring import statistics
from procgen_kit.scoring.referee import Referee
from procgen_kit.scoring.rollout import rollout


@pytest.fixture(scope="module")
def limited_run(tmp_path_factory):
    path = tmp_path_factory.mktemp("run")
    train(game(levels=3, wrappers=["action_repeat", "frame_stack"]), path, machine=LAPTOP)
    return path


def test_short_episodes_do_not_crowd_out_long_ones():
    class Uneven(toys.Cues):
        """Env 0 wins at every step, and env 1 loses slowly."""

        def step(self, actions):
            obs, _, ended, truncated, info = super().step(actions)
            return (
                obs,
                np.arange(self.num_envs) == 0,
                ended | (np.arange(self.num_envs) == 0),
                truncated,
                info,
            )

    referee = Referee(lambda count, seed: Uneven({}, count, seed), 64, 0, "toy", "")
    referee.reset()
    while referee.playing.any():
        referee.step(np.zeros(32, int))
    assert referee.result()["returns"] == [1, 1] + [0] * 62


def test_scores_unseen_and_training_levels(limited_run):
    result = rollout(limited_run, episodes=35)
    assert len(result["returns"]) == len(set(result["levels"])) == result["episodes"] == 35
    assert set(result["on_training_levels"]["levels"]) == {0, 1, 2}
    assert result["mean_return"] == pytest.approx(np.mean(result["returns"]))
    assert result["normalized_score"] == pytest.approx((result["mean_return"] - 2.5) / 61.5)
    assert result["ci95"][0] < result["mean_return"] < result["ci95"][1]


def test_the_seed_and_the_level(limited_run):
    first, again, other = (rollout(limited_run, 4, seed) for seed in (0, 0, 1))
    assert first == again
    assert not set(first["levels"]) & set(other["levels"])
    assert rollout(limited_run, 3, level=77)["levels"] == [77] * 3


@pytest.mark.parametrize("suffix", [".gif", ".mp4", ".webm"])
def test_videos_play(limited_run, tmp_path, suffix):
    rollout(limited_run, 2, level=1, video=tmp_path / f"clip{suffix}")
    frames = [frame.to_ndarray(format="rgb24") for frame in av.open(tmp_path / f"clip{suffix}").decode()]
    assert len(frames) > 20
    assert not np.array_equal(frames[0], frames[-1])


def test_a_missing_run_or_a_bad_video_name_is_refused(limited_run, tmp_path):
    with pytest.raises(Refused, match="no checkpoint"):
        rollout(tmp_path)
    with pytest.raises(Refused, match=r"\.gif, \.mp4"):
        rollout(limited_run, video=tmp_path / "clip.avi")


def test_a_random_policy_scores_the_known_floor(tmp_path):
    train(
        experiment(top={"run": "RandomPolicy"}, env_config={"env_name": "starpilot"}),
        tmp_path,
        machine=LAPTOP,
    )
    assert rollout(tmp_path, 200)["mean_return"] == pytest.approx(1.57, abs=0.5)


def test_intervals():
    values = [1, 4, 2, 8, 5]
    expected = stats.t.interval(0.95, 4, np.mean(values), stats.sem(values))
    assert statistics.mean_interval(values) == (4, pytest.approx(expected))
    assert statistics.mean_interval([3]) == (3, None)
    rng = np.random.default_rng(0)
    trials = [
        statistics.weighted_interval([rng.normal(0, 1, 9), rng.normal(4, 3, 20)], [3, 1]) for _ in range(1000)
    ]
    assert np.mean([low < 1 < high for _, (low, high) in trials]) == pytest.approx(0.95, abs=0.02)


def test_the_bootstrap_redraws_within_games():
    scores = np.random.default_rng(0).normal(size=(3, 5))
    assert statistics.interquartile_mean(list(scores)) == pytest.approx(stats.trim_mean(scores.ravel(), 0.25))
    assert statistics.stratified_bootstrap([np.zeros(3), np.ones(5)], statistics.mean_of_games) == (
        0.5,
        0.5,
        0.5,
    )
    mean, low, high = statistics.stratified_bootstrap(list(scores), statistics.mean_of_games)
    assert low < mean == pytest.approx(scores.mean())
    assert mean < high

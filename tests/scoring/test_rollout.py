import json

import av
import numpy as np
import pytest
import toys
from helpers import LAPTOP, experiment, game, toy
from scipy import stats

from procgen_kit.api.launch import train
from procgen_kit.cli.output import print_table
from procgen_kit.scoring import statistics
from procgen_kit.scoring.referee import Referee
from procgen_kit.scoring.rollout import rollout
from procgen_kit.scoring.video import write_short_clip
from procgen_kit.system.errors import Failed, Refused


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


def test_a_stored_clip_is_small_however_busy_the_game(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(300, 4, 64, 64, 3), dtype=np.uint8)
    write_short_clip(list(noise), tmp_path / "clip.mp4")
    assert len(list(av.open(tmp_path / "clip.mp4").decode())) == 150
    assert (tmp_path / "clip.mp4").stat().st_size < 500_000


def test_a_piped_table_keeps_each_row_on_one_line(capsys):
    print_table(["game", "return"], [["starpilot", "a long cell " * 9]])
    assert len(capsys.readouterr().out.splitlines()) == 2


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


def test_a_smaller_or_altered_rollout_never_replaces_a_better_one(tmp_path):
    def stored():
        return [(tmp_path / name).read_bytes() for name in ("rollout.json", "clip.mp4")]

    train(game(), tmp_path, machine=LAPTOP)
    rollout(tmp_path, 4)
    before = stored()
    assert rollout(tmp_path, 1, video=tmp_path / "x.gif")["ci95"] is None
    rollout(tmp_path, 5, level=3)
    rollout(tmp_path, 5, conditions={"config.evaluation_temperature": 0.5})
    assert stored() == before
    assert rollout(tmp_path, 5)["returns"] == json.loads(stored()[0])["returns"]


def test_other_conditions_are_played_and_named(limited_run):
    easy, hard = (
        rollout(limited_run, 6, conditions={"config.env_config.distribution_mode": m})
        for m in ("easy", "hard")
    )
    assert hard["conditions"] == {"config.env_config.distribution_mode": "hard"}
    assert hard["normalized_score"] == pytest.approx((hard["mean_return"] - 1.5) / 33.5)
    assert (easy["returns"], easy["on"]) == (rollout(limited_run, 6)["returns"], "unseen levels")
    assert hard["returns"] != easy["returns"]
    chosen = rollout(limited_run, 6, conditions={"config.env_config.start_level": 70})
    assert (chosen["on"], set(chosen["levels"]) <= {70, 71, 72}) == ("3 level(s) from 70", True)
    for key, said in (("config.lr", "cannot change"), ("config.env_config.env_name", "not valid")):
        with pytest.raises(Refused, match=said):
            rollout(limited_run, 1, conditions={key: 1})


def test_exploration_mode_is_not_called_all_levels(tmp_path):
    experiment = game("maze")
    experiment.config.env_config["distribution_mode"] = "exploration"
    train(experiment, tmp_path, machine=LAPTOP)
    assert rollout(tmp_path, 1)["on"] == "the one exploration level"


def test_a_wrapper_may_read_the_level(tmp_path):
    assert train(game(wrappers=["toys:LevelReader"]), tmp_path, machine=LAPTOP)["error"] is None
    assert rollout(tmp_path, 2)["episodes"] == 2


def test_a_video_that_cannot_be_written_is_refused_before_any_episode(limited_run):
    with pytest.raises(Refused, match="cannot be written"):
        rollout(limited_run, 10**6, video=limited_run / "run.json" / "clip.gif")


def test_a_clip_shows_only_real_play():
    class Bright(toys.Cues):
        def step(self, actions):
            obs, rewards, ended, *rest = super().step(actions)
            return np.full_like(obs, 200), rewards, ended, *rest

    referee = Referee(lambda count, seed: Bright({}, count, seed), 33, 0, "toy", "")  # env 0 plays twice
    referee.reset()
    for _ in range(3 * toys.EPISODE):
        referee.step(np.zeros(32, int))
    brightness = np.array(referee.clip)[:, :2, 0, 0, 0].T.tolist()
    assert brightness == [[200] * 10, [200] * 5 + [160, 128, 102, 81, 64]]


def test_a_rollout_that_stalls_ends_with_the_place(tmp_path):
    train(toy(stall_timeout_s=1), tmp_path, machine=LAPTOP)
    with pytest.raises(Failed, match=r"(?s)rollout stalled.*in fault"):
        rollout(tmp_path, 1, conditions={"config.env_config": {"fail_at": 2, "how": "block"}})


def test_profiles_improvement_and_intervals_equal_rliables():
    """The expected values were computed with rliable 1.2.0. Its intervals come from other draws."""
    first = list(np.array([[0.1, 0.5, 0.9], [0.3, 0.4, 0.7], [0.2, 0.8, 0.7], [0.6, 0.45, 1.1]]).T)
    second = list(np.array([[0.2, 0.3, 0.9], [0.05, 0.6, 0.5], [0.25, 0.35, 0.8]]).T)
    for games, statistic, value, interval, tolerance in (
        (first, statistics.mean_of_games, 0.5625, [0.4708, 0.6625], 0.01),
        (first, statistics.interquartile_mean, 0.558333, [0.4583, 0.6833], 0.02),
        (
            first + second,
            lambda both: statistics.improvement(both[:3], both[3:]),
            0.694444,
            [0.4167, 0.9167],
            0.03,
        ),
        (
            first,
            lambda games: statistics.share_above(games, np.array([0.2, 0.5, 0.75])),
            [10 / 12, 0.5, 0.25],
            [[8 / 12, 4 / 12, 1 / 12], [1, 0.75, 0.5]],
            0.09,
        ),
    ):
        found, *bounds = statistics.stratified_bootstrap(games, statistic)
        np.testing.assert_allclose(found, value, atol=1e-6)
        np.testing.assert_allclose(bounds, interval, atol=tolerance)

import pytest
from helpers import LAPTOP, ROOT, toy

from procgen_kit import Refused
from procgen_kit.api import launch
from procgen_kit.config.loader import Draft
from procgen_kit.config.schedules import value_at
from procgen_kit.runs import checkpoint
from procgen_kit.runs.progress import read_rows

FALLING = [["0%", 0.01], ["100%", 0]]


@pytest.mark.parametrize("path", sorted(ROOT.glob("experiments/*.yaml")), ids=lambda path: path.stem)
def test_every_shipped_schedule_ends_with_any_budget(path):
    experiment, notices = Draft.read(path).with_values({"stop.timesteps_total": 100_000}).check()
    assert notices == []
    for points in filter(None, (experiment.config.lr_schedule, experiment.config.entropy_coeff_schedule)):
        assert value_at(points, 100_000, 100_000) == points[-1][1] < value_at(points, 100_000, 0)


@pytest.mark.parametrize("place", [1.0, 0.5, 100.5, "half", "120%", True])
def test_a_place_that_is_no_share_and_no_whole_number_is_refused(place):
    with pytest.raises(Refused, match=r"lr_schedule.*\n.*the place"):
        toy(lr_schedule=[[0, 0.01], [place, 0]])


def test_places_as_people_write_them():
    points = toy(lr_schedule=[[0.0, 3], ["12,5 %", 2], [5e2, 1], ["100%", 0]], steps=1000).config.lr_schedule
    assert [value_at(points, 1000, steps) for steps in (0, 125, 500, 750)] == [3, 2, 1, 0.5]


@pytest.mark.parametrize("points", [FALLING, [[0, 0.01], [10**6, 0]]])
def test_a_run_that_its_time_limit_ends_finishes_its_schedule(tmp_path, points):
    experiment = toy(steps=10**6, seconds=1.5, lr_schedule=points, env_config={"sleep": 0.001})
    assert launch.train(experiment, tmp_path, machine=LAPTOP)["stop_reason"] == "time"
    rates = [row["learner/lr"] for row in read_rows(tmp_path)]
    assert rates[0] == 0.01
    assert rates[-1] < 0.003  # by its steps, it would be above 0.009


def test_a_run_that_fits_its_time_limit_is_not_touched_by_it(tmp_path):
    for name, seconds in (("free", None), ("limited", 60)):
        launch.train(toy(seconds=seconds, lr_schedule=FALLING), tmp_path / name, machine=LAPTOP)
    assert checkpoint.find(tmp_path / "free").weights == checkpoint.find(tmp_path / "limited").weights

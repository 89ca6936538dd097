import numpy as np
import pytest
from helpers import LAPTOP, game, kit, visiting

from procgen_kit.errors import Refused
from procgen_kit.launch import train
from procgen_kit.report.page import write_report
from procgen_kit.report.plots import align
from procgen_kit.report.runs import group, read_runs
from procgen_kit.scoring.rollout import rollout

NAME = "<script>alert(1)</script> $x^$"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root, scores = tmp_path_factory.mktemp("runs"), {}
    for name, seed, lr in [(name, seed, 1e-3) for name in ("starpilot", "bigfish") for seed in (0, 1)] + [
        ("bigfish", 0, 1e-4)
    ]:
        experiment, path = (
            game(name, seed=seed, lr=lr, steps=1024, top={"checkpoint_freq": 2}),
            root / f"{name}-{seed}-{lr}",
        )
        experiment.name = NAME
        train(experiment, path, machine=LAPTOP)
        if lr == 1e-3:
            scores[path] = rollout(path, 4, seed)["normalized_score"]
    return root, scores


def test_seeds_are_not_stretched_past_their_end():
    steps, returns = align([[(0, 0), (10, 1)], [(5, 2), (20, 5)]])
    assert steps.tolist() == [0, 5, 10, 20]
    np.testing.assert_array_equal(returns, [[0, 0.5, 1, np.nan], [np.nan, 2, 3, 5]])


def test_runs_are_grouped_and_scored_by_setting(runs, tmp_path):
    root, scores = runs
    groups = group(read_runs([root, *scores]))
    assert {label: len(members) for label, members in groups.items()} == {
        f"{NAME} lr=0.001": 4,
        f"{NAME} lr=0.0001": 1,
    }
    (row,) = write_report([root], tmp_path / "report.html")["scores"]
    assert row["mean"][0] == pytest.approx(np.mean(list(scores.values())))
    assert row["iqm"][0] == pytest.approx(np.mean(sorted(scores.values())[1:3]))


def test_a_score_from_before_more_training_is_not_shown(tmp_path):
    train(game(), tmp_path, machine=LAPTOP)
    rollout(tmp_path, 1)
    assert read_runs([tmp_path])[0].score
    train(game(steps=384), tmp_path, machine=LAPTOP)
    assert read_runs([tmp_path])[0].score is None
    with pytest.raises(Refused, match="no run in"):
        read_runs([tmp_path / "checkpoints"])


def test_the_page_in_a_browser(runs, tmp_path, browser):
    result, _ = kit("report", runs[0], "--output", tmp_path / "report.html")
    with visiting(browser, f"file://{result['output']}") as page:
        assert NAME in page.inner_text("#scores")
        assert page.locator("img").count() == 2
        assert page.inner_text("#runs").count("not scored") == 1
        assert page.locator("#time tr").count() == 6
        assert page.inner_text("#differences tr:last-child").split() == ["config.lr", "0.0001", "0.001"]
        page.wait_for_function(
            "[...document.querySelectorAll('video')].filter(v => v.duration > 1).length == 2"
        )

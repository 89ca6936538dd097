"""Whether a change helped, and figures that can be trusted."""

import json
import re
import shutil

import numpy as np
import pytest
from helpers import ROOT, need, run, visiting

from procgen_kit.cli.display import describe_winner
from procgen_kit.cluster.sweep import _lead
from procgen_kit.reporting.page import write_report
from procgen_kit.runs.progress import as_csv, read_rows
from procgen_kit.scoring import statistics

ZOO = ROOT / "zoo"


def variant(path, game="starpilot", seed=1, factor=1.0, steps=None, reason=None, score=None, **settings):
    """A run like the zoo's, with its returns scaled. With `steps`, it was stopped there."""
    shutil.copytree(ZOO / game, path)

    def change(name, how):
        content = json.loads((path / name).read_text())
        how(content)
        (path / name).write_text(json.dumps(content))

    def configure(record):
        for body in (record["asked"]["cpu"], record["resolved"]["cpu"]):
            body["config"] |= {"seed": seed, **settings}

    change("run.json", configure)
    rows = [row for row in read_rows(path) if row["env_steps"] <= (steps or 8e6) and "mean_return" in row]
    (path / "progress.csv").write_text(
        as_csv([row | {"mean_return": factor * row["mean_return"]} for row in rows])
    )
    if steps:
        change(
            "summary.json",
            lambda summary: summary.update(env_steps=steps, stop_reason=reason or "interrupted"),
        )
    if score:
        change(
            "rollout.json",
            lambda result: result.update(mean_return=score, normalized_score=(score - 2.5) / 61.5),
        )
    return path


def verdict(tmp_path, *factors, **options):
    for seed, factor in enumerate(factors):
        variant(tmp_path / f"runs/{seed}", seed=seed, factor=factor, steps=1_000_000, gamma=0.9, **options)
    (found,) = write_report([tmp_path / "runs"], tmp_path / "page.html", baseline=ZOO)["verdicts"]
    return found


@pytest.mark.parametrize(
    ("factors", "expected"),
    [
        ((1.5, 1.52, 1.48), "better"),
        ((0.5, 0.52), "worse"),
        ((0.8, 1.3), "too early to tell"),
        ((3,), "too early to tell"),
    ],
)
def test_a_short_run_is_set_against_the_zoo_at_the_same_steps(tmp_path, factors, expected):
    found = verdict(tmp_path, *factors)
    assert (found["verdict"], found["games"], found["ci95"] is None) == (
        expected,
        ["starpilot"],
        len(factors) == 1,
    )
    # The zoo's return in the quarter before 1M steps, which is far below that at its end.
    rows = [row for row in read_rows(ZOO / "starpilot") if 750_000 < row["env_steps"] <= 1_000_000]
    early = np.mean([row["mean_return"] for row in rows])
    assert found["difference"] == pytest.approx((np.mean(factors) - 1) * early / 61.5, rel=0.1)


def test_a_schedule_that_ends_sooner_is_not_compared(tmp_path):
    found = verdict(tmp_path, 2, 2.1, lr_schedule=[[0, 3e-3], [1_000_000, 0]])
    assert found["verdict"] is None
    assert "stop.training_iteration" in found["sentence"]


def test_the_page_opens_with_the_answer(tmp_path, browser):
    verdict(tmp_path, 1.5, 1.52, 1.48)
    with visiting(browser, (tmp_path / "page.html").as_uri()) as page:
        assert (
            page.locator("h1 + p").inner_text().startswith("Better: cpu differs from cpu (baseline) by +0.1")
        )
        assert page.locator("h1 + p").bounding_box()["y"] < 100


def test_a_limit_that_ended_no_run_splits_no_method():
    (row,) = write_report([ZOO / game for game in ("plunder", "coinrun")])["scores"]
    assert row["games"] == ["coinrun", "plunder"]


def test_a_seed_that_ended_early_is_named_and_left_out_and_the_latex_compiles(tmp_path):
    for seed, score in enumerate((45.7, 47.1)):
        variant(tmp_path / f"a/{seed}", seed=seed, score=score)
    variant(tmp_path / "a/late_2", seed=2, steps=1_000_000, reason="time", score=15)
    variant(tmp_path / "a/stopped", seed=3, steps=900_000, score=14)
    variant(tmp_path / "b/0", score=40.2, gamma=0.9)
    variant(tmp_path / "b/miner", "miner", gamma=0.8)
    labels = [("50% & $more$ #1 ~^_{}\\", tmp_path / "a"), ("B", tmp_path / "b")]
    result = write_report([], tmp_path / "page.html", tmp_path / "figures", labels)
    assert result["scores"][0]["mean"][0] == pytest.approx((46.4 - 2.5) / 61.5)
    for name in ("games.csv", "scores.csv", "games.tex", "scores.tex"):
        assert re.search(
            r"ended early: a/late.?_2 \(1,000,000 steps\), a/stopped",
            (tmp_path / "figures" / name).read_text(),
        )
    differences = (tmp_path / "figures/differences.csv").read_text()
    assert "config.gamma,0.99,0.9 (starpilot); 0.8 (miner)" in differences
    need(shutil.which("pdflatex"), "pdflatex is not on PATH")
    tables = "\n\n".join(f"\\input{{{path}}}" for path in (tmp_path / "figures").glob("*.tex"))
    (tmp_path / "paper.tex").write_text(
        f"\\documentclass{{article}}\\begin{{document}}\n{tables}\n\\end{{document}}\n"
    )
    run(["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"], cwd=tmp_path)


def test_a_scheduled_rate_is_not_given_as_a_constant(tmp_path):
    variant(tmp_path / "constant", lr_schedule=None, lr=1e-3)
    write_report([tmp_path / "constant", ZOO / "starpilot"], figures=tmp_path / "figures")
    assert "config.lr,0.001,scheduled" in (tmp_path / "figures/differences.csv").read_text()


def test_a_run_of_several_games_is_redrawn_whole():
    scores = np.arange(6.0)
    _, *one = statistics.stratified_bootstrap([scores], statistics.mean_of_games)
    _, *alike = statistics.stratified_bootstrap([scores] * 9, statistics.mean_of_games, [range(6)] * 9)
    assert alike == pytest.approx(one)  # nine copies of a game say no more than one


@pytest.mark.parametrize(("episodes", "games"), [(32, 1), (100, 1), (32, 3)])
def test_the_interval_of_all_or_nothing_returns_covers(episodes, games):
    drawn = 10.0 * (np.random.default_rng(0).random((400, games, episodes)) < 0.95)
    intervals = np.array([statistics.return_interval(each.tolist())[1] for each in drawn])
    assert np.mean((intervals[:, 0] <= 9.5) & (intervals[:, 1] >= 9.5)) >= 0.94


def test_the_interval_of_a_difference_covers_with_few_seeds():
    rng = np.random.default_rng(0)
    for seeds, games in ((2, 1), (3, 2), (1, 4)):
        draws = ((rng.normal(size=(games, seeds)), rng.normal(size=(games, 1))) for _ in range(400))
        intervals = np.array([statistics.difference_over_seeds(*pair)[1] for pair in draws])
        assert np.mean((intervals[:, 0] <= 0) & (intervals[:, 1] >= 0)) >= 0.92


@pytest.mark.parametrize(("second", "said"), [((0.5, 0.6), "No clear winner"), ((0.1, 0.11), "Best, with")])
def test_a_sweep_says_when_its_winner_cannot_be_told_from_the_next(second, said):
    def setting(lr, scores):
        return [{"game": "miner", "values": {"lr": lr}, "normalized_score": score} for score in scores]

    lead = _lead(setting(1, (0.55, 0.56)), setting(2, second), {})
    assert describe_winner({"values": {"lr": 1}, "score": 0.555, "lead": lead}).startswith(said)

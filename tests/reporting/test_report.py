import csv
import json
import shutil

import av
import numpy as np
import pytest
from helpers import LAPTOP, game, kit, toy, visiting

from procgen_kit.api.launch import train
from procgen_kit.reporting import page as pages
from procgen_kit.reporting.labels import group
from procgen_kit.reporting.page import write_report
from procgen_kit.reporting.plots import align
from procgen_kit.reporting.runs import read_runs
from procgen_kit.scoring.rollout import rollout
from procgen_kit.scoring.video import write_video
from procgen_kit.system.errors import Refused

NAME = "=<script>alert(1)</script> $x^$ 5%"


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
    groups = group(read_runs([root, *scores])[0])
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
    assert read_runs([tmp_path])[0][0].score
    train(game(steps=384), tmp_path, machine=LAPTOP)
    assert read_runs([tmp_path])[0][0].score is None
    with pytest.raises(Refused, match="no run in"):
        read_runs([tmp_path / "checkpoints"])


def test_the_page_in_a_browser(runs, tmp_path, browser):
    result, _ = kit("report", "--output", tmp_path / "report.html", env={"OUTPUTS_DIR": str(runs[0])})
    with visiting(browser, f"file://{result['output']}") as page:
        assert NAME in page.inner_text("#scores")
        assert page.locator("img").count() == 3
        assert "it has had no rollout. Run: ./run.sh rollout /" in " ".join(
            page.inner_text("#remarks").split()
        )
        assert page.evaluate(
            "[...document.querySelectorAll('.wide')].every(box => box.scrollWidth <= box.clientWidth)"
        )
        assert page.locator("#time tr").count() == 6
        assert page.inner_text("#differences tr:last-child").split() == ["config.lr", "0.0001", "0.001"]
        page.wait_for_function(
            "[...document.querySelectorAll('video')].filter(v => v.duration > 1).length == 2"
        )


def altered(source, target, **config):
    """A copy of a run that claims other settings."""
    record = json.loads((shutil.copytree(source, target) / "run.json").read_text())
    record["resolved"][NAME]["config"].update(config)
    (target / "run.json").write_text(json.dumps(record))
    return target


def test_two_runs_of_one_seed_count_once(runs, tmp_path):
    (source, score), *_ = runs[1].items()
    (row,) = write_report([source, altered(source, tmp_path / "again", num_workers=3)], tmp_path / "r.html")[
        "scores"
    ]
    assert (row["runs"], row["has_seeds"], row["mean"][0]) == (1, False, score)
    assert "again is left out" in (tmp_path / "r.html").read_text()


def test_the_two_tracks_are_scored_apart(runs, tmp_path):
    starpilot, _, bigfish, *_ = runs[1]
    levels = {"env_name": "bigfish", "num_levels": 200}
    limited = altered(bigfish, tmp_path / "limited", env_config=levels)
    figures = tmp_path / "figures"

    def games_in(name):
        return [row["Game"] for row in csv.DictReader((figures / name).read_text("utf-8-sig").splitlines())]

    result = write_report([starpilot, bigfish, limited], tmp_path / "r.html", figures)
    assert (len(result["scores"]), result["improvements"]) == (2, [])
    assert games_in("games.csv") == ["bigfish", "starpilot", "Mean normalised score"]
    assert games_in("games-generalization.csv") == ["bigfish", "Mean normalised score"]
    assert "200 levels" not in (figures / "games.csv").read_text()
    assert 'id="scores-generalization"' in (tmp_path / "r.html").read_text()

    write_report([limited], tmp_path / "r.html", figures)
    assert games_in("games.csv") == ["bigfish", "Mean normalised score"]
    assert not list(figures.glob("*-generalization.*"))


def test_settings_are_named_by_what_tells_them_apart(runs, tmp_path):
    schedules = [[[0, 0.002], [250000, 0.002], [500000, end], [8000000, 0.0]] for end in (0.0003, 0.0001)]
    others = {"gamma": 0.5, "lambda": 0.5, "grad_clip": 9.0, "vf_loss_coeff": 9.0, "num_sgd_iter": 9}
    for index, config in enumerate([{"lr_schedule": schedules[0]}, {"lr_schedule": schedules[1], **others}]):
        altered(next(iter(runs[1])), tmp_path / str(index), **config)
    assert list(group(read_runs([tmp_path])[0])) == [f"{NAME} num_sgd_iter={passes}" for passes in (1, 9)]
    altered(next(iter(runs[1])), tmp_path / "2", lr_schedule=schedules[1])
    first, second = group(read_runs([tmp_path / "0", tmp_path / "2"])[0])
    assert [first, second] == [f"{NAME} lr_schedule=[..., [500000, {end}], ...]" for end in (0.0003, 0.0001)]


def test_runs_of_one_name_are_told_apart_and_a_setting_keeps_its_colour(runs, tmp_path):
    starpilot, _, bigfish, *_ = runs[1]
    for source, name, lr in ((bigfish, "a/run", 0.5), (bigfish, "b/run", 0.25), (starpilot, "c/run", 0.25)):
        altered(source, tmp_path / name, lr=lr)
    found, _ = read_runs([tmp_path / name for name in "abc"])
    assert [run.name for run in found] == ["a/run", "b/run", "c/run"]
    colours = [[line.get_color() for line in f.legend.values()] for f in pages._curves(group(found)).values()]
    assert colours == [["C0", "C1"], ["C1"]]


def test_a_killed_run_shows_its_steps_and_one_episode_no_interval(tmp_path):
    train(toy(), tmp_path / "run", machine=LAPTOP)
    rollout(tmp_path / "run", 1)
    summary = tmp_path / "run/summary.json"
    summary.write_text(json.dumps(json.loads(summary.read_text()) | {"env_steps": 0}))
    write_report([tmp_path], tmp_path / "r.html", tmp_path)
    (row,) = csv.DictReader((tmp_path / "runs.csv").read_text("utf-8-sig").splitlines())
    assert (row["Steps"], "Rollout return low" in row) == ("1024", False)


def test_published_returns_stand_only_beside_their_own_kind(runs):
    (run,), _ = read_runs([next(iter(runs[1]))])

    def legend(end, levels, column="mean_return"):
        run.values["config.env_config.num_levels"] = levels
        run.rows = [{"env_steps": steps, "mean_return": 1, column: 1} for steps in (1, end)]
        (plot,) = pages._curves({"mine": [run]}).values()
        assert plot.axes.get_xlim()[1] < 1.2 * end
        return list(plot.legend)[1:]

    assert legend(10**6, 0) == ["published PPO"]
    assert legend(10**4, 0) == legend(10**6, 200) == []
    assert legend(10**6, 200, "test_return") == [
        "mine, on unseen levels, 1 seed(s)",
        "published PPO, on unseen levels",
    ]


def test_figures_and_tables_for_a_paper(runs, tmp_path):
    for index, source in enumerate(runs[1]):  # a second setting, which always scores 1 less
        path = altered(source, tmp_path / "worse" / str(index), gamma=0.5) / "rollout.json"
        score = json.loads(path.read_text())
        score |= {"on_training_levels": dict(score), "normalized_score": score["normalized_score"] - 1}
        path.write_text(json.dumps(score))
    result = write_report([*runs[1], tmp_path / "worse"], tmp_path / "r.html", tmp_path / "figures")
    (pair,) = result["improvements"]
    assert (pair["setting"], pair["probability"]) == (f"{NAME} gamma=0.99", (1, 1, 1))
    assert [row["gap"] and row["gap"][0] for row in result["scores"]] == [None, pytest.approx(1)]
    files = {path.name: path.read_bytes() for path in (tmp_path / "figures").iterdir()}
    for name in ("profiles", "curves-starpilot", "curves-bigfish"):
        assert (files[f"{name}.pdf"][:4], b"<svg" in files[f"{name}.svg"]) == (b"%PDF", True)
        assert b"<script" not in files[f"{name}.svg"]
    first, _ = csv.DictReader(files["scores.csv"].decode("utf-8-sig").splitlines())
    assert first["Setting"] == f"'{NAME} gamma=0.99"
    assert [float(first[key]) for key in ("Mean", "Mean low", "Mean high")] == list(
        result["scores"][0]["mean"]
    )
    assert (
        r"\textless{}/script\textgreater{} \$x\textasciicircum{}\$ 5\% gamma" in files["scores.tex"].decode()
    )


def test_a_clip_from_release_1_is_shown_in_h264(runs, tmp_path):
    path = altered(next(iter(runs[1])), tmp_path / "old")
    write_video([np.zeros((1, 64, 64, 3), np.uint8)] * 5, path / "clip.webm")
    (path / "clip.mp4").unlink()
    (tmp_path / "shown").write_bytes(read_runs([path])[0][0].clip())
    assert av.open(tmp_path / "shown").streams.video[0].codec.name == "h264"

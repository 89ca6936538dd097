"""The report on runs that are not all alike and healthy, and the table of a paper."""

import csv
import json
import shutil

import numpy as np
import pytest
from helpers import LAPTOP, edit, game, kit, toy, visiting

from procgen_kit.api.launch import train
from procgen_kit.reporting import plots
from procgen_kit.reporting.page import write_report
from procgen_kit.scoring.rollout import rollout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    train(
        game(steps=1024, top={"checkpoint_freq": 4}), path := tmp_path_factory.mktemp("run"), machine=LAPTOP
    )
    rollout(path, 2)
    rollout(path, 2, conditions={"config.env_config.distribution_mode": "hard"}, store="hard")
    return path


@pytest.fixture
def copy(source, tmp_path):
    def copy(folder, name="test", returned=1.0, top=None, **config):
        """A run that claims another name, other settings and another score."""
        path = shutil.copytree(source, tmp_path / "runs" / folder)
        record, score = (json.loads((path / each).read_text()) for each in ("run.json", "rollout.json"))
        body = record["resolved"]["test"] | (top or {})
        record["resolved"] = {name: body | {"config": body["config"] | config}}
        (path / "run.json").write_text(json.dumps(record))
        (path / "rollout.json").write_text(
            json.dumps(score | {"mean_return": returned, "normalized_score": returned / 10})
        )
        return path

    return copy


def remarks(*paths, **options):
    return "\n".join(write_report(list(paths), **options)["remarks"])


def table(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def test_a_failed_run_shows_its_cause_and_no_empty_chart(tmp_path):
    train(toy(options={"fail_after": 0}), tmp_path / "run", machine=LAPTOP)
    (tmp_path / "run/progress.csv").unlink(missing_ok=True)
    said = remarks(tmp_path / "run", output=tmp_path / "page.html")
    assert ("the planted fault" in said, "no finished episode" in said, "./run.sh" in said) == (
        True,
        True,
        False,
    )
    assert "<img" not in (tmp_path / "page.html").read_text()


def test_damaged_files_are_named(copy, tmp_path):
    (copy("a") / "rollout.json").write_text("{")
    (copy("b", seed=1) / "run.json").write_text("{")
    (copy("c", seed=2) / "checkpoints/step-000001024/model.safetensors").write_text("")
    said = remarks(tmp_path / "runs")
    assert all(
        words in said
        for words in (
            "its rollout.json is damaged",
            "b/run.json is damaged",
            "last checkpoint of c is damaged",
        )
    )
    rollout(tmp_path / "runs/c", 1)
    assert "c is not scored" in said
    assert "c is not scored" not in remarks(tmp_path / "runs")


def test_a_mean_is_drawn_only_where_every_seed_has_data():
    good, bad = [(0, 9), (50, 9)], [(0, 1), (50, 1), (100, 1)]
    plot = plots.seed_bands("", {"mine": ([good, bad], [bad, []])}, {}, ["mine"])
    assert list(plot.legend) == ["mine, 2 seed(s) up to 50 steps", "mine, on unseen levels, 1 of 2 seed(s)"]
    np.testing.assert_array_equal(next(iter(plot.legend.values())).get_ydata(), [5, 5, np.nan])


def test_names_tell_settings_apart_and_spellings_do_not(copy, tmp_path):
    copy("a"), copy("b", seed=1, top={"run": "impala"}), copy("c", "idea")
    assert [(row["label"], row["runs"]) for row in write_report([tmp_path / "runs"])["scores"]] == [
        ("test", 2),
        ("idea", 1),
    ]


def test_settings_past_the_best_six_are_named_and_old_figures_go(copy, tmp_path):
    for index in range(7):
        copy(str(index), f"n{index}", returned=index)
    write_report([tmp_path / "runs"], figures=(figures := tmp_path / "figures"))
    assert "Left out: n0." in table(figures / "improvements.csv")[0]["Warning"]
    edit(figures / "improvements.tex", "n6", "ours")
    write_report([tmp_path / "runs/0"], figures=figures)
    assert [path.name for path in figures.glob("improvements.*")] == ["improvements.tex"]


@pytest.mark.slow
def test_the_table_of_a_paper(copy, tmp_path):
    for seed, returned in enumerate((1.0, 3.0, 8.0)):
        copy(f"lr=1/{seed}", returned=returned, seed=seed)
    copy("base", returned=2.0, lr=0.1)
    labels = [f"--label=Base & co={tmp_path}/runs/base", f"--label=Ours (k=1)={tmp_path}/runs/lr=1"]
    kit("report", *labels, "--figures", tmp_path)
    row, last = table(tmp_path / "games.csv")
    assert [key for key in row if not key.endswith(("deviation", "seeds"))] == [
        "Game",
        "Base & co",
        "Ours (k=1)",
        "Published PPO, 250k steps",
        "Warning",
    ]
    assert [float(row[f"Ours (k=1){end}"]) for end in ("", " deviation", " seeds")] == pytest.approx(
        [4, 13**0.5, 3]
    )
    assert (row["Game"], float(last["Ours (k=1)"]), "only 1 seed" in row["Warning"]) == (
        "starpilot",
        pytest.approx(0.4),
        True,
    )
    latex = (tmp_path / "games.tex").read_text()
    assert all(
        part in latex for part in (r"Base \& co", r"starpilot & $2.00$ & $4.00 \pm 3.61$", "only 1 seed")
    )


def test_a_score_that_is_stored_under_a_name(source, tmp_path):
    result, hard = (
        write_report([source], figures=tmp_path, score_name="hard"),
        json.loads((source / "rollout-hard.json").read_text()),
    )
    assert result["scores"][0]["mean"][0] == hard["normalized_score"] == (hard["mean_return"] - 1.5) / 33.5
    assert (
        "distribution_mode=hard" in result["remarks"][0],
        "Published" in (tmp_path / "games.csv").read_text(),
    ) == (True, False)
    assert "no score named other" in remarks(source, score_name="other")


@pytest.mark.parametrize("width", [320, 800])
def test_names_and_numbers_are_readable(browser, copy, tmp_path, width):
    for index in range(6):
        copy(str(index), "実験", lr=0.001 * (index + 1))
    with visiting(browser, f"file://{write_report([tmp_path / 'runs'])['output']}", width=width) as page:
        assert "実験 lr=0.001" in page.inner_text(".key")
        assert page.evaluate("[...document.querySelectorAll('.word')].every(word => word.offsetHeight < 30)")
        assert width > 320 or page.evaluate(
            "[...document.querySelectorAll('.wide')].every(box => box.scrollWidth <= box.clientWidth)"
        )

"""Writes one self-contained HTML page about some runs."""

import base64
import csv
from pathlib import Path
from typing import Any

import numpy as np

from procgen_kit.files import write_atomic
from procgen_kit.report import plots
from procgen_kit.report.html import render
from procgen_kit.report.runs import Run, differences, group, read_runs
from procgen_kit.runs.folder import CLIP
from procgen_kit.scoring.statistics import interquartile_mean, mean_of_games, stratified_bootstrap
from procgen_kit.training.advice import PHASES

# Derived from the logs in openai/train-procgen (Cobbe et al. 2020, MIT licence).
PUBLISHED = Path(__file__).with_name("ppo-reference.csv")
_PUBLISHED_SETTINGS = {
    0: ("all-levels", "published PPO"),
    200: ("200-levels-test", "published PPO, 200 levels, on unseen"),
}
MAX_VIDEOS = 32


def write_report(paths: list[Path], output: Path) -> dict[str, Any]:
    runs = read_runs(paths)
    groups = group(runs)
    curves, videos = {}, []
    for game in sorted({run.game for run in runs}):
        played = {label: [run for run in members if run.game == game] for label, members in groups.items()}
        lines = {label: [run.curve for run in members if run.curve] for label, members in played.items()}
        picture = plots.seed_bands(game, lines, _published([run for run in runs if run.game == game]))
        curves[game] = _inline("image/png", picture)
        for members in played.values():
            videos += [run for run in members if run.score and (run.path / CLIP).exists()][:1]
    scores = [row for label, members in groups.items() if (row := _aggregate(label, members))]
    page = render(
        "report.html",
        runs=runs,
        groups=groups,
        scores=scores,
        curves=curves,
        phases=PHASES,
        differences=differences([members[0] for members in groups.values()]),
        videos=[(run, _inline("video/webm", (run.path / CLIP).read_bytes())) for run in videos[:MAX_VIDEOS]],
    )
    output.parent.mkdir(parents=True, exist_ok=True)
    write_atomic(output, page.encode(errors="replace"))
    return {"output": str(output), "runs": len(runs), "scores": scores}


def _aggregate(label: str, runs: list[Run]) -> dict[str, Any] | None:
    by_game: dict[str, list[float]] = {}
    for run in runs:
        if run.score and run.score["normalized_score"] is not None:
            by_game.setdefault(run.game, []).append(run.score["normalized_score"])
    games = [np.array(scores) for scores in by_game.values()]
    if not games:
        return None
    return {
        "label": label,
        "games": sorted(by_game),
        "runs": sum(map(len, games)),
        "has_seeds": min(map(len, games)) > 1,
        "mean": stratified_bootstrap(games, mean_of_games),
        "iqm": stratified_bootstrap(games, interquartile_mean),
    }


def _published(runs: list[Run]) -> dict[str, list[tuple[float, ...]]]:
    """Steps, mean and deviation, for the published settings that these runs of one game match."""
    easy = [run for run in runs if run.values.get("config.env_config.distribution_mode") == "easy"]
    levels = {run.values.get("config.env_config.num_levels") for run in easy}
    rows = [row for row in csv.DictReader(PUBLISHED.read_text().splitlines()) if row["game"] == runs[0].game]
    columns = ("steps", "mean_return", "sd_of_3_seeds")
    return {
        label: [tuple(float(row[key]) for key in columns) for row in rows if row["setting"] == setting]
        for count, (setting, label) in _PUBLISHED_SETTINGS.items()
        if count in levels and rows
    }


def _inline(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"

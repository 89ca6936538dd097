"""The report's tables."""

from collections import defaultdict
from statistics import fmean
from typing import Any

from matplotlib.ticker import EngFormatter

from procgen_kit.config.games import normalize
from procgen_kit.reporting import comparison
from procgen_kit.reporting.labels import differences
from procgen_kit.reporting.published import ppo_at
from procgen_kit.reporting.runs import Run
from procgen_kit.reporting.tables import Number, Table
from procgen_kit.training.advice import PHASES, bottleneck

ENOUGH_SEEDS = 5
Cells = list[list[str | Number]]


def warning_about(groups: dict[str, list[Run]]) -> str:
    """What must go with the figures, wherever they go."""
    sentences = []
    counts = [len(seeds) for runs in groups.values() for seeds in comparison.returns_of(runs).values()]
    if min(counts, default=ENOUGH_SEEDS) < ENOUGH_SEEDS:
        sentences.append(
            f"Some figures rest on only {min(counts)} seed(s). "
            f"With fewer than {ENOUGH_SEEDS}, deviations and intervals are unreliable."
        )
    early = [
        f"{run.name} ({run.env_steps:,} steps)" for runs in groups.values() for run in runs if run.ended_early
    ]
    if early:
        sentences.append(f"Left out, because they ended early: {', '.join(early)}.")
    return " ".join(sentences)


def games(groups: dict[str, list[Run]]) -> Table:
    """The table of a Procgen paper."""
    scored = {label: runs for label, runs in groups.items() if comparison.returns_of(runs)}
    names = sorted({game for runs in scored.values() for game in comparison.returns_of(runs)})
    columns: dict[str, list[Number]] = {}
    for label, runs in scored.items():
        returns = comparison.returns_of(runs)
        means = [fmean(seeds.values()) for seeds in comparison.scores_of(runs).values()]
        columns[label] = [Number.over_seeds(list(returns.get(game, {}).values())) for game in names]
        columns[label].append(Number(fmean(means) if len(means) == len(names) else None, 3))
    for runs in scored.values():
        for run in runs:
            columns |= _published_column(run, names)
    rows: Cells = []
    if names:
        rows = [list(row) for row in zip([*names, "Mean normalised score"], *columns.values(), strict=True)]
    return Table("games", ["Game", *columns], rows, warning_about(groups))


def _published_column(run: Run, names: list[str]) -> dict[str, list[Number]]:
    """PPO's returns at the budget nearest to this run's, if the run can be set against them."""
    if (
        run.ended_early
        or run.is_outside
        or not run.is_like_published
        or not run.score
        or run.score.get("conditions")
    ):
        return {}
    points = [ppo_at(game, run.num_levels, run.env_steps) for game in names]
    if not (known := next(filter(None, points), None)):
        return {}
    label = f"Published PPO, {EngFormatter(sep='')(float(f'{known[0]:.2g}'))} steps"
    if run.num_levels:
        label += ", 200 levels"
    cells = [Number(point[1], 2, deviation=point[2], seeds=3) if point else Number(None) for point in points]
    means: Any = [
        point and normalize(game, "easy", point[1]) for game, point in zip(names, points, strict=True)
    ]
    return {label: [*cells, Number(None if None in means else fmean(means), 3)]}


def scores(rows: list[dict[str, Any]], warning: str) -> Table:
    columns = {"mean": "Mean", "iqm": "Interquartile mean"}
    columns |= {"gap": "Training minus unseen levels"} if any(row["gap"] for row in rows) else {}
    cells = [
        [
            row["label"],
            *(_estimate(row, key) for key in columns),
            Number(row["runs"], note=f"{len(row['left_out'])} left out" if row["left_out"] else ""),
            ", ".join(row["games"]),
        ]
        for row in rows
    ]
    return Table("scores", ["Setting", *columns.values(), "Runs", "Games"], cells, warning)


def improvements(pairs: list[dict[str, Any]], left_out: list[str], warning: str) -> Table:
    cells = [[p["setting"], p["over"], _estimate(p, "probability"), ", ".join(p["games"])] for p in pairs]
    if left_out:
        warning += f" Only the best settings are compared. Left out: {'; '.join(left_out)}."
    return Table("improvements", ["Setting", "Improves on", "Probability", "Games"], cells, warning.strip())


def runs(found: list[Run]) -> Table:
    def scored(score: dict[str, Any] | None) -> Number:
        if not score:
            return Number(None)
        interval = score["ci95"] if score["episodes"] > 1 else None
        return Number(score["mean_return"], 2, interval, f"{score['episodes']:,} episodes")

    limited = any("on_training_levels" in score for run in found for score in run.scores.values())
    header = ["Run", "Setting", "Game", "Seed", "Steps", "Stopped by", "Training return", "Rollout return"]
    cells: Cells = [
        [
            run.name,
            run.label,
            game,
            "-" if run.is_outside else str(run.seed),
            Number(None if run.is_outside else run.env_steps),
            run.stop_reason,
            Number(curve[-1][1] if (curve := run.curve(game)) else None, 2),
            scored(run.scores.get(game)),
            *([scored(run.scores.get(game, {}).get("on_training_levels"))] if limited else []),
        ]
        for run in found
        for game in dict.fromkeys([*run.games, *run.scores])
    ]
    return Table("runs", [*header, "On training levels"] if limited else header, cells)


def time(found: list[Run]) -> Table:
    cells: Cells = [
        [
            run.name,
            Number(run.summary["steps_per_second"]),
            *(Number(100 * run.summary["time_split"].get(phase, 0) / seconds) for phase in PHASES),
            bottleneck(run.summary["time_split"], run.was_overlapped),
        ]
        for run in found
        if (seconds := run.summary.get("train_seconds"))
    ]
    return Table("time", ["Run", "Steps/s", *(f"{phase.title()} %" for phase in PHASES), "Bottleneck"], cells)


def config_differences(groups: dict[str, list[Run]]) -> Table:
    """A named method may have other settings for some games. Its cell then has each value, with its games."""
    runs = [run for members in groups.values() for run in members]
    rows: Cells = []
    for key in differences(runs):
        cells = []
        for members in groups.values():
            games_by_value: dict[str, list[str]] = defaultdict(list)
            for run in members:
                games_by_value[run.settings.get(key, "as shipped" if key.endswith(".py") else "null")] += (
                    run.games
                )
            listed = [f"{value} ({', '.join(sorted(set(each)))})" for value, each in games_by_value.items()]
            cells.append("; ".join(listed if len(listed) > 1 else games_by_value))
        rows.append([key, *cells])
    return Table("differences", ["Key", *groups], rows)


def _estimate(row: dict[str, Any], key: str) -> Number:
    if row[key] is None:
        return Number(None)
    value, *interval = row[key]
    return Number(value, 3, interval) if row["has_seeds"] else Number(value, 3, note="one seed: no interval")

"""The report's tables."""

from statistics import fmean, stdev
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


def few_seeds(groups: dict[str, list[Run]]) -> str:
    counts = [len(seeds) for runs in groups.values() for seeds in comparison.returns_of(runs).values()]
    if min(counts, default=ENOUGH_SEEDS) >= ENOUGH_SEEDS:
        return ""
    return (
        f"Some figures rest on only {min(counts)} seed(s). "
        f"With fewer than {ENOUGH_SEEDS}, deviations and intervals are unreliable."
    )


def games(groups: dict[str, list[Run]]) -> Table:
    """The table of a Procgen paper."""
    scored = {label: runs for label, runs in groups.items() if comparison.returns_of(runs)}
    names = sorted({game for runs in scored.values() for game in comparison.returns_of(runs)})
    columns: dict[str, list[Number]] = {}
    for label, runs in scored.items():
        returns = comparison.returns_of(runs)
        scores = comparison.scores_of(runs)
        columns[label] = [_over_seeds(returns[game].tolist() if game in returns else []) for game in names]
        columns[label].append(
            Number(fmean(each.mean() for each in scores.values()) if len(scores) == len(names) else None, 3)
        )
    for run in (
        run
        for runs in scored.values()
        for run in runs
        if run.is_like_published and run.score and not run.score.get("conditions")
    ):
        points = [ppo_at(game, run.num_levels, run.env_steps) for game in names]
        if known := next(filter(None, points), None):
            label = (
                f"Published PPO, {EngFormatter(sep='')(float(f'{known[0]:.2g}'))} steps"
                + ", 200 levels" * bool(run.num_levels)
            )
            means: Any = [
                point and normalize(game, "easy", point[1]) for game, point in zip(names, points, strict=True)
            ]
            columns[label] = [
                Number(point[1], 2, deviation=point[2], seeds=3) if point else Number(None)
                for point in points
            ]
            columns[label].append(Number(None if None in means else fmean(means), 3))
    rows: Cells = (
        [list(row) for row in zip([*names, "Mean normalised score"], *columns.values(), strict=True)]
        if names
        else []
    )
    return Table("games", ["Game", *columns], rows, few_seeds(groups))


def scores(rows: list[dict[str, Any]], warning: str) -> Table:
    columns = {"mean": "Mean", "iqm": "Interquartile mean"}
    columns |= {"gap": "Training minus unseen levels"} if any(row["gap"] for row in rows) else {}
    cells = [
        [
            row["label"],
            *(_estimate(row, key) for key in columns),
            Number(row["runs"], note=f"{row['unfinished']} unfinished" if row["unfinished"] else ""),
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
            *(run.name, run.label, game, str(run.seed), Number(run.env_steps)),
            run.summary.get("stop_reason", "unknown"),
            Number(curve[-1][1] if (curve := run.curve(game)) else None, 2),
            scored(run.scores.get(game)),
            *([scored(run.scores.get(game, {}).get("on_training_levels"))] if limited else []),
        ]
        for run in found
        for game in dict.fromkeys([*run.games, *run.scores])
    ]
    return Table("runs", header + ["On training levels"] * limited, cells)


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
    found = differences([members[0] for members in groups.values()])
    return Table("differences", ["Key", *groups], [[key, *values] for key, values in found.items()])


def _over_seeds(values: list[float]) -> Number:
    if not values:
        return Number(None)
    return Number(fmean(values), 2, deviation=stdev(values) if len(values) > 1 else None, seeds=len(values))


def _estimate(row: dict[str, Any], key: str) -> Number:
    if row[key] is None:
        return Number(None)
    value, *interval = row[key]
    return Number(value, 3, interval) if row["has_seeds"] else Number(value, 3, note="one seed: no interval")

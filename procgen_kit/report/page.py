"""Writes one self-contained HTML page about some runs, and the same plots and tables as files."""

import base64
import csv
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from procgen_kit.config.checking import as_data
from procgen_kit.config.games import EnvConfig
from procgen_kit.report import comparison, plots
from procgen_kit.report.html import render
from procgen_kit.report.runs import Run, differences, group, read_runs
from procgen_kit.report.tables import Number, Table
from procgen_kit.runs.folder import slug
from procgen_kit.system.files import check_writable, write_atomic
from procgen_kit.training.advice import PHASES

# Derived from the logs in openai/train-procgen (Cobbe et al. 2020, MIT licence).
PUBLISHED = Path(__file__).with_name("ppo-reference.csv")
MAX_VIDEOS = 32


def write_report(paths: list[Path], output: Path, figures: Path | None = None) -> dict[str, Any]:
    check_writable(output, "--output")
    if figures:
        check_writable(figures / "runs.csv", "--figures")
    runs = read_runs(paths)
    groups = group(runs)
    scores = {label: found for label, members in groups.items() if (found := comparison.scores_of(members))}
    rows = [row for label, members in groups.items() if (row := comparison.aggregate(label, members))]
    pairs, curves = comparison.improvements(scores), _curves(groups)
    profile = {"profiles": plots.profiles(*comparison.profiles(scores), list(groups))} if scores else {}
    tables = [_scores(rows), _pairs(pairs), _runs(runs), _speeds(runs), _differences(groups)]
    filmed = {(run.game, run.label): run for run in reversed(runs) if run.score and run.clip_path()}
    page = render(
        "report.html",
        runs=runs,
        groups=groups,
        tables={table.name: table for table in tables if table.rows},
        pictures={name: _inline("image/png", plots.save(each)) for name, each in (curves | profile).items()},
        curves=list(curves),
        videos=[(run, _inline("video/mp4", run.clip())) for _, run in sorted(filmed.items())[:MAX_VIDEOS]],
    )
    write_atomic(output, page.encode(errors="replace"))
    files: dict[Path, bytes] = {}
    if figures:
        for name, figure in (curves | profile).items():
            files |= {figures / f"{name}.{kind}": plots.save(figure, kind) for kind in ("pdf", "svg")}
        for table in (table for table in tables if table.rows):
            texts = {"csv": table.csv(), "tex": table.latex()}
            files |= {
                figures / f"{table.name}.{kind}": text.encode(errors="replace")
                for kind, text in texts.items()
            }
    for path, content in files.items():
        write_atomic(path, content)
    written = {"output": str(output), "figures": list(map(str, files))}
    return {**written, "runs": len(runs), "scores": rows, "improvements": pairs}


def _curves(groups: dict[str, list[Run]]) -> dict[str, Figure]:
    """One plot for each game, mode and number of levels: only those returns can be compared."""
    tasks: dict[str, dict[str, list[Run]]] = {}
    for label, members in groups.items():
        for run in members:
            tasks.setdefault(run.task, {}).setdefault(label, []).append(run)
    found = {}
    for task, settings in sorted(tasks.items()):
        lines = {
            label: ([r.curve for r in runs], [r.test_curve for r in runs]) for label, runs in settings.items()
        }
        published = _published([run for runs in settings.values() for run in runs])
        found[f"curves-{slug(task)}"] = plots.seed_bands(task, lines, published, list(groups))
    return found


def _published(runs: list[Run]) -> dict[str, list[tuple[float, ...]]]:
    """Steps, mean and deviation, where the paper measured what one of these runs' curves shows."""
    usual = {f"config.env_config.{key}": value for key, value in as_data(EnvConfig()).items()}
    free = [f"config.env_config.{key}" for key in ("env_name", "num_levels", "start_level")]
    alike = [
        run for run in runs if all(run.values.get(key) == v for key, v in usual.items() if key not in free)
    ]
    if alike and alike[0].num_levels == 0:
        setting, label = "all-levels", "published PPO"
    elif any(run.num_levels == 200 and run.test_curve for run in alike):
        setting, label = "200-levels-test", "published PPO, on unseen levels"
    else:
        return {}
    rows = [
        r
        for r in csv.DictReader(PUBLISHED.read_text().splitlines())
        if (r["setting"], r["game"]) == (setting, runs[0].game)
    ]
    return {
        label: [tuple(float(row[key]) for key in ("steps", "mean_return", "sd_of_3_seeds")) for row in rows]
    }


def _estimate(row: dict[str, Any], key: str) -> Number:
    if row[key] is None:
        return Number(None)
    value, *interval = row[key]
    return Number(value, 3, interval) if row["has_seeds"] else Number(value, 3, note="one seed: no interval")


def _scores(rows: list[dict[str, Any]]) -> Table:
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
    return Table("scores", ["Setting", *columns.values(), "Runs", "Games"], cells)


def _pairs(pairs: list[dict[str, Any]]) -> Table:
    cells = [[p["setting"], p["over"], _estimate(p, "probability"), ", ".join(p["games"])] for p in pairs]
    return Table("improvements", ["Setting", "Improves on", "Probability", "Games"], cells)


def _runs(runs: list[Run]) -> Table:
    def scored(score: dict[str, Any] | None) -> Number:
        if not score:
            return Number(None)
        interval = score["ci95"] if score["episodes"] > 1 else None
        return Number(score["mean_return"], 2, interval, f"{score['episodes']:,} episodes")

    limited = any("on_training_levels" in (run.score or {}) for run in runs)
    header = ["Run", "Setting", "Game", "Seed", "Steps", "Stopped by", "Training return", "Rollout return"]
    cells: list[list[str | Number]] = [
        [
            *(run.name, run.label, run.game, str(run.seed), Number(run.env_steps)),
            run.summary.get("stop_reason", "unknown"),
            Number(run.curve[-1][1] if run.curve else None, 2),
            scored(run.score),
            *([scored((run.score or {}).get("on_training_levels"))] if limited else []),
        ]
        for run in runs
    ]
    return Table("runs", header + ["On training levels"] * limited, cells)


def _speeds(runs: list[Run]) -> Table:
    cells: list[list[str | Number]] = [
        [
            run.name,
            Number(run.summary["steps_per_second"]),
            *(Number(100 * run.summary["time_split"].get(phase, 0) / seconds) for phase in PHASES),
            run.summary["bottleneck"],
        ]
        for run in runs
        if (seconds := run.summary.get("train_seconds"))
    ]
    return Table("time", ["Run", "Steps/s", *(f"{phase.title()} %" for phase in PHASES), "Bottleneck"], cells)


def _differences(groups: dict[str, list[Run]]) -> Table:
    found = differences([members[0] for members in groups.values()])
    return Table("differences", ["Key", *groups], [[key, *values] for key, values in found.items()])


def _inline(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"

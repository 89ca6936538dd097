"""Learning curves and the heat map of `tune`."""

import io
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

Curve = Sequence[Sequence[float]]  # steps and return
BAND_POINTS = 200


def scored_curve(curve: Curve, score: dict[str, Any]) -> bytes:
    """A PNG of one run's training returns, with its rollout's score at the end."""
    steps, returns = np.reshape(curve, (-1, 2)).T
    axes, mean = _axes(score["game"]), score["mean_return"]
    (line,) = axes.plot(steps, returns, marker="." if len(steps) < 20 else None)
    point = axes.errorbar(steps.max(initial=0), mean, score["ci95"][1] - mean, fmt="o", capsize=4)
    legend = {"training: last 100 episodes": line, f"{score['episodes']} fresh episodes: {mean:.2f}": point}
    return _png(axes, legend)


def seed_bands(game: str, groups: Mapping[str, list[Any]], published: Mapping[str, Curve]) -> bytes:
    """A PNG with a line for the mean of each group's curves, and a band for their range."""
    axes, end = _axes(game), 0.0
    legend: dict[str, Any] = {}
    for index, (label, curves) in enumerate(groups.items()):
        if not curves:
            continue
        steps, returns = align(curves)
        colour, end = f"C{index % 10}", max(end, steps[-1])
        style = ["-", "--", ":"][index // 10 % 3] + ("o" if steps[0] == steps[-1] else "")
        axes.fill_between(steps, np.nanmin(returns, 0), np.nanmax(returns, 0), color=colour, alpha=0.2, lw=0)
        (legend[f"{label}, {len(curves)} seed(s)"],) = axes.plot(
            steps, np.nanmean(returns, 0), style, color=colour
        )
    for marker, (label, points) in zip("sD", published.items(), strict=False):
        steps, means, deviations = np.array([p for p in points if p[0] <= max(1.1 * end, points[0][0])]).T
        legend[label] = axes.errorbar(steps, means, deviations, fmt=marker, color="0.25", capsize=3, ms=4)
    return _png(axes, legend)


def align(curves: Sequence[Curve]) -> tuple[np.ndarray, np.ndarray]:
    """Common steps, and each curve's returns there: NaN before its start and after its end."""
    columns = [np.transpose(curve) for curve in curves]
    steps = np.unique(np.concatenate([each for each, _ in columns]))
    steps = steps[np.unique(np.linspace(0, len(steps) - 1, BAND_POINTS).astype(int))]
    return steps, np.array([np.interp(steps, x, y, left=np.nan, right=np.nan) for x, y in columns])


def _axes(title: str) -> Axes:
    axes = Figure((5.6, 3.7), layout="constrained").subplots()
    axes.set_title(title, parse_math=False)
    axes.set(xlabel="game steps", ylabel="mean return")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="0.92")
    return axes


def _png(axes: Axes, legend: dict[str, Any]) -> bytes:
    figure: Any = axes.figure
    axes.set_xlim(left=0)
    if legend:
        columns = 2 if max(map(len, legend)) <= 32 else 1
        figure.set_figheight(3.3 + 0.22 * -(-len(legend) // columns))
        box = figure.legend(
            legend.values(), legend, loc="outside lower center", ncols=columns, frameon=False, fontsize=9
        )
        for text in box.get_texts():
            text.set_parse_math(False)
    picture = io.BytesIO()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # a letter that the font lacks
        figure.savefig(picture, format="png", dpi=140)
    return picture.getvalue()


def layout_table(results: list[dict[str, Any]]) -> tuple[list[int], list[int], dict[tuple[int, int], float]]:
    """Worker counts, env counts, and the speed of each pair that was measured."""
    speeds = {(r["num_workers"], r["num_envs_per_worker"]): r["steps_per_second"] for r in results}
    return sorted({workers for workers, _ in speeds}), sorted({envs for _, envs in speeds}), speeds


def save_heat_map(results: list[dict[str, Any]], path: Path) -> None:
    workers, envs, speeds = layout_table(results)
    grid = np.array([[speeds.get((w, e), np.nan) for e in envs] for w in workers])
    figure = Figure((2.5 + 0.9 * len(envs), 1.6 + 0.6 * len(workers)), layout="constrained")
    axes = figure.subplots()
    best = max(speeds.values())
    figure.colorbar(axes.imshow(grid, cmap="Blues", vmin=0, aspect="auto"))
    for (w, e), speed in speeds.items():
        colour, weight = "white" if speed > 0.6 * best else "black", "bold" if speed == best else "normal"
        axes.text(
            envs.index(e),
            workers.index(w),
            f"{speed:,.0f}",
            ha="center",
            va="center",
            color=colour,
            weight=weight,
        )
    axes.set_xticks(range(len(envs)), map(str, envs))
    axes.set_yticks(range(len(workers)), map(str, workers))
    axes.set(xlabel="envs per worker", ylabel="workers", title="Trained steps/s")
    figure.savefig(path, dpi=130)

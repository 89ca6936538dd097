"""Learning curves, performance profiles, and the heat map of `tune`."""

import io
import logging
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import font_manager, rc_context
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, ScalarFormatter

log = logging.getLogger(__name__)
Curve = Sequence[Sequence[float]]  # steps and return
BAND_POINTS = 200


class Plot(NamedTuple):
    axes: Axes
    legend: dict[str, Any]  # each label's line

    def key(self) -> list[tuple[str, str, str]]:
        """Each label with its colour and symbol. A page sets these as text, in the reader's own font."""
        marks = {"o": "●", "^": "▲", "x": "✕", "d": "◆", "s": "■"}
        return [
            (
                label,
                to_hex(line.get_color()),
                {"-": "━━", "--": "╍╍"}.get(line.get_linestyle(), "") + marks.get(line.get_marker(), ""),
            )
            for label, line in self.legend.items()
        ]

    def without_legend(self) -> bytes:
        return save(self.axes.figure)

    def with_legend(self, kind: str) -> bytes:
        figure: Any = self.axes.figure
        if not figure.legends:
            columns = 2 if max(map(len, self.legend)) <= 28 else 1
            labels = [textwrap.fill(label, 60) for label in self.legend]
            figure.set_figheight(3.1 + 0.22 * -(-sum(label.count("\n") + 1 for label in labels) // columns))
            font = {"family": _families("".join(labels)), "size": 9}
            box = figure.legend(
                self.legend.values(),
                labels,
                loc="outside lower center",
                ncols=columns,
                frameon=False,
                prop=font,
            )
            for text in box.get_texts():
                text.set_parse_math(False)
        return save(figure, kind)


def scored_curve(curve: Curve, score: dict[str, Any], test_curve: Curve = ()) -> bytes:
    """A PNG of one run's returns, with its rollout's score at the end."""
    axes = _axes(score["game"])
    mean = score["mean_return"]
    legend: dict[str, Any] = {}
    for label, points, style in (
        ("training: last 100 episodes", curve, "-"),
        ("unseen levels", test_curve, "--"),
    ):
        if len(points):
            (legend[label],) = axes.plot(
                *np.transpose(points), "C0" + style, marker="." if len(points) < 20 else None
            )
    end = max((steps for steps, _ in curve), default=0)
    low, high = score["ci95"] or (mean, mean)
    error = [[max(0, mean - low)], [max(0, high - mean)]]
    legend[f"{score['episodes']} fresh episodes: {mean:.2f}"] = axes.errorbar(
        end, mean, error, fmt="C1o", capsize=4
    )
    if end:
        axes.set_xlim(left=0)
    else:  # there is no step to place it at
        axes.set(xticks=[], xlabel="no training episode has finished")
    return Plot(axes, legend).with_legend("png")


def seed_bands(
    title: str,
    groups: Mapping[str, tuple[list[Any], list[Any]]],
    published: Mapping[str, Curve],
    order: list[str],
) -> Plot:
    """For each group's training and test curves, a line for their mean and a band for their range.

    Where some seeds have no data, each of the others is a thin line, as a mean would jump there. A
    group's place in `order` gives it its colour, which is thus the same in every plot.
    """
    plot = Plot(_axes(title), {})
    end = 0.0
    for label, kinds in groups.items():
        for seeds, style, kind in zip(kinds, ("-", "--"), ("", ", on unseen levels"), strict=True):
            if not (curves := [each for each in seeds if each]):
                continue
            steps, returns = align(curves)
            end = max(end, steps[-1])
            look = _look(order.index(label), len(steps))
            plot.axes.fill_between(
                steps, returns.min(0), returns.max(0), color=look["color"], alpha=0.2, lw=0
            )
            if (alone := np.convolve(np.isnan(returns).any(0), [1, 1, 1])[1:-1] > 0).any():
                plot.axes.plot(steps, np.where(alone, returns, np.nan).T, style, color=look["color"], lw=0.6)
            count = f"{len(curves)} of {len(seeds)}" if len(curves) < len(seeds) else len(seeds)
            name = f"{label}{kind}, {count} seed(s)"
            if (first_end := min(curve[-1][0] for curve in curves)) < 0.95 * steps[-1]:
                name += f" up to {first_end:,.0f} steps"
            (plot.legend[name],) = plot.axes.plot(steps, returns.mean(0), style, **look)
    for label, points in published.items():
        if near := [point for point in points if point[0] <= 1.1 * end]:
            steps, means, deviations = np.transpose(near)
            plot.legend[label] = plot.axes.errorbar(
                steps, means, deviations, fmt="s", color="0.25", capsize=3, ms=4
            )[0]
    plot.axes.set_xlim(left=0)
    return plot


def profiles(thresholds: np.ndarray, shares: Mapping[str, Any], order: list[str]) -> Plot:
    axes = _axes("Performance profiles")
    axes.set(xlabel="normalised score", ylabel="share of runs above it", ylim=(-0.02, 1.02))
    axes.xaxis.set_major_formatter(ScalarFormatter())
    legend: dict[str, Any] = {}
    for label, (share, low, high) in shares.items():
        look = _look(order.index(label), len(thresholds))
        axes.fill_between(thresholds, low, high, color=look["color"], alpha=0.2, lw=0)
        (legend[label],) = axes.plot(thresholds, share, **look)
    return Plot(axes, legend)


def save(figure: Any, kind: str = "png") -> bytes:
    picture = io.BytesIO()
    # Publishers refuse Type 3 fonts. The warning is about a letter that the font lacks.
    with rc_context({"pdf.fonttype": 42}), warnings.catch_warnings(action="ignore", category=UserWarning):
        figure.savefig(picture, format=kind, dpi=140, bbox_inches="tight")
    return picture.getvalue()


def align(curves: Sequence[Curve]) -> tuple[np.ndarray, np.ndarray]:
    """Common steps, and each curve's returns there: NaN before its start and after its end."""
    columns = [np.transpose(curve) for curve in curves]
    steps = np.unique(np.concatenate([each for each, _ in columns]))
    steps = steps[np.unique(np.linspace(0, len(steps) - 1, BAND_POINTS).astype(int))]
    return steps, np.array([np.interp(steps, x, y, left=np.nan, right=np.nan) for x, y in columns])


def _axes(title: str) -> Axes:
    axes = Figure((4.8, 3.2), layout="constrained").subplots()
    axes.set_title(title, parse_math=False)
    axes.set(xlabel="game steps", ylabel="mean return")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="0.92")
    return axes


def _look(index: int, points: int) -> dict[str, Any]:
    """There are ten colours, so later lines get markers too. So does a line of one point."""
    marker = ["o" if points == 1 else None, "^", "x", "d"][index // 10 % 4]
    return {"color": f"C{index % 10}", "marker": marker, "markevery": max(1, points // 8), "ms": 4}


def _families(text: str) -> list[str]:
    """The default font, then installed ones for the letters that it lacks."""
    families = []
    missing = set(map(ord, text)) - {ord("\n")}
    default = font_manager.findfont("DejaVu Sans")
    known = font_manager.fontManager.ttflist
    if not text.isascii():  # matplotlib's cache lacks the fonts that were installed after it was made
        for path in set(font_manager.findSystemFonts()) - {font.fname for font in known}:
            with suppress(RuntimeError, OSError):
                font_manager.fontManager.addfont(path)
    fonts = [(font.name, font.fname) for font in known if "Last Resort" not in font.name]
    for name, path in [("DejaVu Sans", default), *sorted(fonts)]:
        if missing and (found := missing & font_manager.get_font(path).get_charmap().keys()):
            families.append(name)
            missing -= found
    if missing:
        letters = "".join(map(chr, sorted(missing)))
        log.warning("No font here has %s, so figures show boxes. Install one, or use --label.", letters)
    return families or ["DejaVu Sans"]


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
        colour = "white" if speed > 0.6 * best else "black"
        weight = "bold" if speed == best else "normal"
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

"""Learning curves and the heat map of `tune`."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from procgen_kit.envs.games import GAMES
from procgen_kit.files import read_json
from procgen_kit.training.progress import read_rows


def save_curve(run: Path, path: Path) -> None:
    rows = [row for row in read_rows(run) if "mean_return" in row]
    score = read_json(run / "rollout.json")
    figure = Figure((7, 3.6), layout="constrained")
    axes = figure.subplots()
    steps = [row["env_steps"] for row in rows]
    axes.plot(steps, [row["mean_return"] for row in rows], label="training: last 100 episodes")
    if score:
        mean, label = score["mean_return"], f"{score['episodes']} fresh episodes: {score['mean_return']:.2f}"
        axes.errorbar(steps[-1:] or [0], [mean], score["ci95"][1] - mean, fmt="o", capsize=4, label=label)
        axes.set_title(score["game"], parse_math=False)
        if score["game"] in GAMES and score["normalized_score"] is not None:
            axes.axhline(
                GAMES[score["game"]].easy[0], color="grey", linestyle=":", label="a blind policy (easy)"
            )
    axes.set(xlabel="game steps", ylabel="mean return")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=110)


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

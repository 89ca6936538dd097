"""Draws the README's picture: the kept curves of efficient.yaml, beside published PPO."""

import csv
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from procgen_kit.report.page import PUBLISHED
from procgen_kit.report.plots import save

DOCS = Path(__file__).parents[1] / "docs"
STEPS = 500_000


def main() -> None:
    curves = sorted(DOCS.glob("curves/efficient-*-seed1.csv"))
    published = list(csv.DictReader(PUBLISHED.read_text().splitlines()))
    columns = min(3, len(curves))
    rows = -(-len(curves) // columns)
    figure = Figure((2.7 * columns, 0.6 + 1.9 * rows), layout="constrained")
    for place, curve in enumerate(curves, 1):
        game, axes = curve.stem.split("-")[1], figure.add_subplot(rows, columns, place)
        axes.plot(*np.loadtxt(curve, delimiter=",", skiprows=1).T, label="efficient.yaml, one seed")
        steps, means, deviations = np.transpose(
            [
                [float(row[key]) for key in ("steps", "mean_return", "sd_of_3_seeds")]
                for row in published
                if (row["setting"], row["game"]) == ("all-levels", game) and int(row["steps"]) <= STEPS
            ]
        )
        axes.errorbar(steps, means, deviations, fmt="s", color="0.25", capsize=3, ms=4, label="published PPO")
        axes.set(title=game, xticks=[0, STEPS / 2, STEPS], xlim=(0, None), ylim=(0, None))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color="0.92")
    figure.supylabel("training return", size="medium")
    figure.supxlabel("game steps", size="medium")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    (DOCS / "media/curve.png").write_bytes(save(figure))


if __name__ == "__main__":
    main()

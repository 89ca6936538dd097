"""Keeps the training returns of a run as a small CSV file, for docs/curves."""

import argparse
import csv
from pathlib import Path

from procgen_kit.report.runs import read_runs

POINTS = 60


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("output", type=Path)
    options = parser.parse_args()
    (run,) = read_runs([options.run])
    with options.output.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["env_steps", "mean_return"])
        points = run.curve[:: -(len(run.curve) // POINTS + 1)][::-1]
        writer.writerows((int(steps), round(value, 2)) for steps, value in points)


if __name__ == "__main__":
    main()

"""Published PPO's returns, derived from the logs in openai/train-procgen (Cobbe et al. 2020, MIT licence)."""

import csv
from functools import cache
from pathlib import Path

Point = tuple[float, float, float]  # steps, and the mean and deviation of three seeds


@cache
def ppo_returns(game: str, num_levels: int) -> list[Point]:
    """In easy mode: on all levels, or on unseen ones after training on 200."""
    rows = csv.DictReader(Path(__file__).with_name("ppo-reference.csv").read_text().splitlines())
    wanted = ({0: "all-levels", 200: "200-levels-test"}.get(num_levels), game)
    return [
        (float(row["steps"]), float(row["mean_return"]), float(row["sd_of_3_seeds"]))
        for row in rows
        if (row["setting"], row["game"]) == wanted
    ]


def ppo_at(game: str, num_levels: int, steps: float) -> Point | None:
    """At the nearest budget that there is a figure for."""
    return min(ppo_returns(game, num_levels), key=lambda point: abs(point[0] - steps), default=None)

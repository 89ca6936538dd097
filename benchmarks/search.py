"""The steps that each kind of search spends until it has fully trained a setting near the known best."""

import argparse
import math
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space

from procgen_kit.config.loader import Draft
from procgen_kit.envs.wrappers import Step

EXPERIMENT = Path(__file__).with_suffix(".yaml")
BEST = (0.7, 0.2)
NEAR = 0.1
SAMPLES = 40


class Hill(VectorEnv[Any, Any, Any]):
    """An agent must learn to take action 1, which pays less the further `x` and `y` lie from the best."""

    def __init__(self, env_config: dict[str, float], num_envs: int, seed: int) -> None:
        self.num_envs = num_envs
        self.rng = np.random.default_rng(seed)
        self.metadata = {}
        self.pay = math.exp(-3 * math.dist((env_config["x"], env_config["y"]), BEST))
        self.single_observation_space = spaces.Box(0, 255, (1, 1, 1), np.uint8)
        self.single_action_space = spaces.Discrete(2)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return np.zeros((self.num_envs, 1, 1, 1), np.uint8), {}

    def step(self, actions: Any) -> Step:
        rewards = self.pay * actions + self.rng.normal(0, 0.1, self.num_envs)
        return self.reset()[0], rewards, np.ones(self.num_envs, bool), np.zeros(self.num_envs, bool), {}


def budgets_until_found(seed: int) -> float | None:
    """In whole budgets of one trial. None if the search ends without finding it."""
    from procgen_kit.cluster.grid import Grid
    from procgen_kit.cluster.search import Search

    grid = Grid(Draft.read(EXPERIMENT), [], 1, SAMPLES)
    with tempfile.TemporaryDirectory() as scratch:
        trials = Search(grid, bayes=True, stop_early=True, seed=seed).run(Path(scratch), 32, None)["trials"]
    budget = grid.trials()[0].experiment.stop.timesteps_total
    spent = 0
    for trial in trials:
        spent += trial["env_steps"]
        if trial["status"] == "scored" and math.dist(list(trial["values"].values()), BEST) < NEAR:
            return float(spent / budget)
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    found = [budgets_until_found(seed) for seed in range(parser.parse_args().rounds)]
    print(
        "bayes with early stopping, each round: "
        + ", ".join("not found" if f is None else f"{f:.1f}" for f in found)
    )
    # Each random sample costs a whole budget, and lies near the best with the chance of that circle's area.
    random = 1 / (math.pi * NEAR**2)
    if costs := [each for each in found if each is not None]:
        print(f"Mean of those found: {fmean(costs):.1f} budgets. Random search expects {random:.1f}.")
        print(f"Ratio: {fmean(costs) / random:.2f} (target < 0.5)")


if __name__ == "__main__":
    main()

"""Counts the steps and the raw rewards of some envs, and holds them to a budget."""

import math
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from procgen_kit.envs.wrappers import Step
from procgen_kit.system.threads import Watchdog

Episode = tuple[float, int, int]  # its raw return, its length in game steps, and its game's index


class OutOfSteps(BaseException):
    """It is no `Exception`, so that a user's `except` cannot swallow it."""


class Meter(VectorWrapper):
    """Lies beneath all wrappers, so none of them can change what it counts."""

    def __init__(self, env: VectorEnv, watchdog: Watchdog, games: np.ndarray) -> None:
        super().__init__(env)
        self.games = games  # the index of each env's game
        self.watchdog = watchdog
        self.steps = 0
        self.limit = math.inf
        self.episodes: list[Episode] = []
        self.running = np.zeros(env.num_envs)
        self.lengths = np.zeros(env.num_envs, int)
        self.levels = np.full(env.num_envs, -1)

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self.running[:] = 0
        self.lengths[:] = 0
        obs, info = self.env.reset(**kwargs)
        self.levels[:] = info.get("level_seed", -1)
        return obs, info

    def step(self, actions: Any) -> Step:
        if self.steps + self.num_envs > self.limit:
            raise OutOfSteps
        self.watchdog.beat()
        self.steps += self.num_envs
        obs, rewards, terminated, truncated, info = self.env.step(actions)
        self.running += rewards
        self.lengths += 1
        self.levels[:] = info.get("level_seed", -1)
        for env in np.flatnonzero(terminated | truncated):
            self.episodes.append((float(self.running[env]), int(self.lengths[env]), int(self.games[env])))
            self.running[env] = 0
            self.lengths[env] = 0
        return obs, rewards, terminated, truncated, info

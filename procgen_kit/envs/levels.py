"""Procgen envs whose next levels an agent chooses."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from procgen_kit.config.games import EnvConfig
from procgen_kit.envs.procgen import GameSpaces, make_pool
from procgen_kit.envs.wrappers import Step


class ChosenLevels(GameSpaces):
    """Each new episode plays a training level that is drawn by `weights`.

    EnvPool fixes a pool's levels when it is built, so every episode gets a pool of one env.
    """

    def __init__(self, env_config: Mapping[str, Any], num_envs: int, seed: int) -> None:
        self.config = EnvConfig(**env_config)
        super().__init__(self.config.games[0], num_envs)
        self.weights: np.ndarray | None = None  # they add up to 1
        self._rng = np.random.default_rng(seed)
        self._pools: list[Any] = [None] * num_envs
        self._levels = np.zeros(num_envs, np.int32)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        obs = np.stack([self._start(index) for index in range(self.num_envs)])
        return obs, {"level_seed": self._levels.copy()}

    def step(self, actions: Any) -> Step:
        for pool, action in zip(self._pools, self.checked(actions)[:, None], strict=True):
            pool.send(action)
        results = [pool.recv()[:4] for pool in self._pools]
        obs, rewards, terminated, truncated = map(np.concatenate, zip(*results, strict=True))
        ended = terminated | truncated
        for index in np.flatnonzero(ended):
            obs[index] = self._start(int(index))
        return obs, rewards, ended, np.zeros_like(ended), {"level_seed": self._levels.copy()}

    def close_extras(self, **kwargs: Any) -> None:
        self._pools = []

    def _start(self, index: int) -> Any:
        level = self.config.start_level + int(self._rng.choice(self.config.num_levels, p=self.weights))
        self._levels[index] = level
        self._pools[index] = make_pool(replace(self.config, num_levels=1, start_level=level), 1, 0, 1)
        return self._pools[index].reset()[0][0]

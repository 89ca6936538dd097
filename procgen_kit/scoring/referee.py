"""Keeps the score beneath a policy's wrappers. Local and container rollouts share it."""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from procgen_kit.config.games import normalize
from procgen_kit.config.layout import split
from procgen_kit.envs.wrappers import Step
from procgen_kit.scoring.statistics import mean_interval

MAX_ENVS = 32
CLIP_ENVS, CLIP_STEPS, SHORT_CLIP_STEPS = 4, 300, 150


def stream_seed(purpose: str, seed: int) -> int:
    """One-way, so that a policy cannot work out the levels from the seed of its actions."""
    return int.from_bytes(hashlib.sha256(f"{purpose}:{seed}".encode()).digest()[:8])


def hidden_levels(count: int) -> dict[str, Any]:
    """The info that wrappers get while a policy is scored: it has training's key, and tells nothing."""
    return {"level_seed": np.full(count, -1, np.int32)}


class Referee(VectorWrapper):
    """Counts each env's first few episodes, and no others.

    Taking the first episodes to finish anywhere would favour short ones.
    """

    def __init__(
        self, make: Callable[[int, int], VectorEnv], episodes: int, seed: int, game: str, mode: str
    ) -> None:
        super().__init__(make(min(episodes, MAX_ENVS), stream_seed("levels", seed)))
        self.names = (game, mode)
        self.quota = split(episodes, self.num_envs)
        self.finished: list[list[tuple[float, int | None]]] = [[] for _ in self.quota]
        self.playing = np.ones(self.num_envs, bool)
        self.running = np.zeros(self.num_envs)
        self.steps = 0
        self.clip: list[np.ndarray] = []
        self._first: np.ndarray | None = None
        self._levels: Any = None

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        if self.steps:
            raise ValueError("illegal action: a rollout cannot be reset once it has begun")
        if self._first is None:
            self._first, info = self.env.reset()
            self._levels = info.get("level_seed")
        return self._first.copy(), hidden_levels(self.num_envs)

    def step(self, actions: Any) -> Step:
        obs, rewards, terminated, truncated, info = self.env.step(actions)
        self.steps += 1
        self._film(obs)
        self.running += rewards
        ended = terminated | truncated
        for index in np.flatnonzero(ended & self.playing):
            level = None if self._levels is None else int(self._levels[index])
            self.finished[index].append((round(float(self.running[index]), 5), level))
            self.playing[index] = len(self.finished[index]) < self.quota[index]
        self.running[ended] = 0
        self._levels = info.get("level_seed")
        return obs, rewards, terminated, truncated, hidden_levels(self.num_envs)

    def result(self) -> dict[str, Any]:
        game, mode = self.names
        returns = [value for episodes in self.finished for value, _ in episodes]
        mean, interval = mean_interval(returns)
        return {
            "game": game,
            "episodes": len(returns),
            "mean_return": mean,
            "ci95": interval,
            "normalized_score": normalize(game, mode, mean),
            "returns": returns,
            "levels": [level for episodes in self.finished for _, level in episodes],
        }

    def _film(self, obs: np.ndarray) -> None:
        """An env that has filled its quota is no longer played by the policy, so its picture fades out."""
        live = self.playing[:CLIP_ENVS]
        if len(self.clip) < CLIP_STEPS and live.any():
            self.clip.append(obs[:CLIP_ENVS].copy())
            if not live.all():
                self.clip[-1][~live] = self.clip[-2][~live] * 0.8

"""Keeps the score beneath a policy's wrappers. Local and container rollouts share it."""

import hashlib
from collections.abc import Callable
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from procgen_kit.config.games import normalize
from procgen_kit.config.layout import split
from procgen_kit.envs.wrappers import Step
from procgen_kit.scoring.statistics import return_interval

MAX_ENVS = 32
CLIP_ENVS = 4
CLIP_STEPS = 300
SHORT_CLIP_STEPS = 150


def stream_seed(purpose: str, seed: int) -> int:
    """One-way, so that a policy cannot work out the levels from the seed of its actions."""
    return int.from_bytes(hashlib.sha256(f"{purpose}:{seed}".encode()).digest()[:8])


def hidden_levels(count: int) -> dict[str, Any]:
    """The info that wrappers get while a policy is scored: it has training's key, and tells nothing."""
    return {"level_seed": np.full(count, -1, np.int32)}


class Played(NamedTuple):
    total: float
    level: int | None
    length: int  # in game steps
    outcome: str  # completed, died or timeout


class Referee(VectorWrapper):
    """Counts each env's first few episodes, and no others.

    Taking the first episodes to finish anywhere would favour short ones.
    """

    def __init__(
        self, make: Callable[[int, int], VectorEnv], episodes: int, seed: int, game: str, mode: str
    ) -> None:
        super().__init__(make(min(episodes, MAX_ENVS), stream_seed("levels", seed)))
        self.game = game
        self.mode = mode
        self.quota = split(episodes, self.num_envs)
        self.finished: list[list[Played]] = [[] for _ in self.quota]
        self.playing = np.ones(self.num_envs, bool)
        self.running = np.zeros(self.num_envs)
        self._lengths = np.zeros(self.num_envs, int)
        self.steps = 0
        self.clip: list[np.ndarray] = []
        self.frames: Any = None  # the newest
        self._levels: Any = None

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        if self.steps:
            raise ValueError("illegal action: a rollout cannot be reset once it has begun")
        if self.frames is None:
            self.frames, info = self.env.reset()
            self._levels = info.get("level_seed")
        return self.frames.copy(), hidden_levels(self.num_envs)

    def step(self, actions: Any) -> Step:
        obs, rewards, terminated, truncated, info = self.env.step(actions)
        self.steps += 1
        self._film(obs)
        self.frames = obs.copy()  # a wrapper may write to them
        self.running += rewards
        self._lengths += 1
        ended = terminated | truncated
        for index in np.flatnonzero(ended & self.playing).tolist():
            level = None if self._levels is None else int(self._levels[index])
            self.finished[index].append(
                Played(
                    round(float(self.running[index]), 5),
                    level,
                    int(self._lengths[index]),
                    self._outcome(index, truncated, info),
                )
            )
            self.playing[index] = len(self.finished[index]) < self.quota[index]
        self.running[ended] = self._lengths[ended] = 0
        self._levels = info.get("level_seed")
        return obs, rewards, terminated, truncated, hidden_levels(self.num_envs)

    def result(self) -> dict[str, Any]:
        returns, levels, lengths, outcomes = map(
            list, zip(*(each for env in self.finished for each in env), strict=True)
        )
        mean, interval = return_interval([returns])
        return {
            "game": self.game,
            "episodes": len(returns),
            "mean_return": mean,
            "ci95": interval,
            "normalized_score": normalize(self.game, self.mode, mean),
            "returns": returns,
            "levels": levels,
            "lengths": lengths,
            "outcomes": outcomes,
        }

    def _outcome(self, index: int, truncated: np.ndarray, info: dict[str, Any]) -> str:
        if (known := getattr(self.env.unwrapped, "outcomes", None)) is not None:
            return str(known[index])
        if (success := info.get("final_info", info).get("is_success")) is not None and success[index]:
            return "completed"
        return "timeout" if truncated[index] else "died"

    def _film(self, obs: np.ndarray) -> None:
        """An env that has filled its quota is no longer played by the policy, so its picture fades out."""
        live = self.playing[:CLIP_ENVS]
        if len(self.clip) < CLIP_STEPS and live.any():
            self.clip.append(obs[:CLIP_ENVS].copy())
            if not live.all():
                self.clip[-1][~live] = self.clip[-2][~live] * 0.8


def combined(results: list[dict[str, Any]]) -> dict[str, Any]:
    """Of one policy on one game or several. Each counts the same, so the score is the mean of theirs."""
    if len(results) == 1:
        return results[0]
    mean, interval = return_interval([each["returns"] for each in results])
    scores = [each["normalized_score"] for each in results]
    lists = ("returns", "levels", "lengths", "outcomes")
    return {
        "game": "+".join(each["game"] for each in results),
        "episodes": sum(each["episodes"] for each in results),
        "mean_return": mean,
        "ci95": interval,
        "normalized_score": None if None in scores else fmean(scores),
        **{key: [value for each in results for value in each[key]] for key in lists},
        "games": {each["game"]: each for each in results},
    }

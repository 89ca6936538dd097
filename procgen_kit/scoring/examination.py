"""Plays a policy, and works out step by step what it expected and what followed."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.signal import lfilter
from scipy.special import softmax

from procgen_kit.learning.rewards import LIMIT
from procgen_kit.runs.checkpoint import Checkpoint
from procgen_kit.scoring.policy import Policy
from procgen_kit.scoring.recording import Episode, Recorder
from procgen_kit.scoring.rollout import check_envs, levels_to_play, with_policy
from procgen_kit.scoring.saliency import saliency
from procgen_kit.system.machine import usable_cpus

SURPRISE_DEVIATIONS = 4
MOST_SURPRISES = 8


@dataclass
class Examination:
    saved: Checkpoint
    result: dict[str, Any]
    episodes: list[Episode]
    action_names: list[str]
    temperature: float

    @classmethod
    def of(
        cls, saved: Checkpoint, episodes: int, seed: int, conditions: Mapping[str, Any], recorder: Recorder
    ) -> "Examination":
        """The episodes are those of `rollout` with the same seed, and last as long as the recorder."""

        def play(policy: Policy) -> Examination:
            check_envs(policy)
            levels, name = levels_to_play(policy.experiment, None, conditions)
            result, _ = policy.score(episodes, seed, usable_cpus(), recorder, **levels)
            temperature = policy.experiment.config.evaluation_temperature
            return cls(saved, result | {"on": name}, recorder.episodes(), policy.action_names, temperature)

        return with_policy(saved, usable_cpus(), play, conditions)

    def saliencies(self, steps: list[np.ndarray]) -> list[np.ndarray | None]:
        return with_policy(
            self.saved, usable_cpus(), lambda policy: [saliency(policy.network, each) for each in steps]
        )

    def probabilities(self, episode: Episode) -> np.ndarray:
        return np.asarray(softmax(episode["logits"].astype(float) / max(self.temperature, 1e-9), -1))

    def values(self, episode: Episode) -> np.ndarray:
        """In the game's own points, whatever the rewards were divided by in training."""
        return np.asarray(episode["values"] * self._scale(episode))

    def returns(self, episode: Episode) -> np.ndarray:
        """What each value tries to foresee: the discounted sum of the rewards from its step on."""
        gamma = self.saved.experiment.config.gamma
        return np.asarray(lfilter([1], [1, -gamma], self._rewards(episode)[::-1])[::-1])

    def surprises(self, episode: Episode) -> list[int]:
        """The steps whose temporal-difference error is far beyond the usual one of all episodes."""
        sizes = np.abs(self._errors(episode))
        largest = np.argsort(-sizes)[:MOST_SURPRISES]
        return sorted(largest[sizes[largest] > SURPRISE_DEVIATIONS * self._usual_error].tolist())

    @cached_property
    def _usual_error(self) -> float:
        return float(np.sqrt(np.mean(np.concatenate(list(map(self._errors, self.episodes))) ** 2)))

    def _errors(self, episode: Episode) -> np.ndarray:
        values = self.values(episode)
        return np.asarray(
            self._rewards(episode) + self.saved.experiment.config.gamma * np.append(values[1:], 0) - values
        )

    def _rewards(self, episode: Episode) -> np.ndarray:
        limit = LIMIT * self._scale(episode) if self.saved.experiment.config.normalize_rewards else np.inf
        return np.asarray(episode["rewards"].clip(-limit, limit))

    def _scale(self, episode: Episode) -> float:
        scales = dict(zip(self.saved.experiment.games, self.saved.reward_scales, strict=False))
        return scales.get(episode.game, float(np.mean(self.saved.reward_scales)))

"""Plays a policy, and works out step by step what it expected and what followed."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.signal import lfilter
from scipy.special import softmax

from procgen_kit.learning import contract
from procgen_kit.learning.rewards import LIMIT
from procgen_kit.runs.checkpoint import Checkpoint
from procgen_kit.scoring.playing import Levels, referee_for, score
from procgen_kit.scoring.policy import Policy
from procgen_kit.scoring.recording import Episode, Recorder
from procgen_kit.scoring.rollout import check_envs, levels_to_play, with_policy
from procgen_kit.scoring.saliency import saliency
from procgen_kit.system.machine import usable_cpus

SURPRISE_DEVIATIONS = 4
MOST_SURPRISES = 8


@dataclass
class Pictures:
    """Of some steps of an episode."""

    frames: np.ndarray  # the game's own
    heat: np.ndarray | None  # what the policy's choice depended on


@dataclass
class Examination:
    saved: Checkpoint
    conditions: Mapping[str, Any]
    levels: Levels
    count: int  # episodes of each game
    seed: int
    result: dict[str, Any]
    episodes: list[Episode]
    action_names: list[str]
    temperature: float

    @classmethod
    def of(
        cls,
        saved: Checkpoint,
        count: int,
        seed: int,
        conditions: Mapping[str, Any],
        recorder: Recorder,
        level: int | None = None,
    ) -> "Examination":
        """The episodes are those of `rollout` with the same seed, and last as long as the recorder."""

        def play(policy: Policy) -> Examination:
            check_envs(policy)
            levels, name = levels_to_play(policy.experiment, level, conditions)
            result, _ = score(policy, count, seed, usable_cpus(), levels, recorder)
            result["on"] = name
            temperature = policy.experiment.config.evaluation_temperature
            episodes = recorder.episodes()
            return cls(
                saved, conditions, levels, count, seed, result, episodes, policy.action_names, temperature
            )

        return with_policy(saved, usable_cpus(), play, conditions)

    def pictures(self, shown: dict[int, np.ndarray]) -> dict[int, Pictures]:
        """For some steps of some episodes, by their index.

        No frame was kept, so the actions are played again.
        """

        def film(policy: Policy) -> dict[int, Pictures]:
            found = {}
            for game in dict.fromkeys(self.episodes[index].game for index in shown):
                own = {index: steps for index, steps in shown.items() if self.episodes[index].game == game}
                seen = self._played_again(policy, game, own)
                for index, steps in own.items():
                    episode = self.episodes[index]
                    frames, obs = map(np.stack, zip(*seen[index], strict=True))
                    past = {key: episode[key][steps] for key in contract.PAST if key in episode.columns}
                    heat = saliency(policy.network, {"obs": obs, **past}) if obs.ndim == 4 else None
                    found[index] = Pictures(frames, heat)
            return found

        return with_policy(self.saved, usable_cpus(), film, self.conditions)

    def probabilities(self, episode: Episode) -> np.ndarray:
        return np.asarray(softmax(episode["logits"].astype(float) / max(self.temperature, 1e-9), -1))

    def values(self, episode: Episode) -> np.ndarray:
        """In the game's own points, whatever the rewards were divided by in training."""
        return np.asarray(episode["values"] * self._scale(episode))

    def returns(self, episode: Episode) -> np.ndarray:
        """The discounted sum of the game's own rewards from each step on."""
        gamma = self.saved.experiment.config.gamma
        return np.asarray(lfilter([1], [1, -gamma], episode["rewards"][::-1])[::-1])

    def clipping(self, episode: Episode) -> float | None:
        """The size at which training cut rewards off, if this episode has a larger one."""
        limit = LIMIT * self._scale(episode)
        is_clipped = (
            self.saved.experiment.config.normalize_rewards and (abs(episode["rewards"]) > limit).any()
        )
        return limit if is_clipped else None

    def surprises(self, episode: Episode) -> list[int]:
        """The steps whose temporal-difference error is far beyond the usual one of all episodes."""
        sizes = np.abs(self._errors(episode))
        largest = np.argsort(-sizes)[:MOST_SURPRISES]
        return sorted(largest[sizes[largest] > SURPRISE_DEVIATIONS * self._usual_error].tolist())

    def _played_again(self, policy: Policy, game: str, shown: dict[int, np.ndarray]) -> dict[int, list[Any]]:
        """The game's frame and the policy's observation, at each of those steps."""
        wanted: dict[int, list[int]] = {}  # the episodes that show each turn
        for index, steps in shown.items():
            for turn in self.episodes[index]["turn"][steps].tolist():
                wanted.setdefault(turn, []).append(index)
        seen: dict[int, list[Any]] = {index: [] for index in shown}
        with closing(
            referee_for(policy.experiment, game, self.count, self.seed, usable_cpus(), self.levels)
        ) as referee:
            actions = np.zeros((max(wanted) + 1, referee.num_envs), np.int64)
            for episode in (each for each in self.episodes if each.game == game):
                is_needed = episode["turn"] < len(actions)
                actions[episode["turn"][is_needed], episode.env] = episode["actions"][is_needed]
            envs = policy.with_wrappers(referee)
            obs, _ = envs.reset()
            for turn, chosen in enumerate(actions):
                policy.network.compute.watchdog.beat()
                for index in wanted.get(turn, ()):
                    env = self.episodes[index].env
                    seen[index].append((referee.frames[env].copy(), np.array(obs[env])))
                obs, *_ = envs.step(chosen)
        return seen

    @cached_property
    def _usual_error(self) -> float:
        return float(np.sqrt(np.mean(np.concatenate(list(map(self._errors, self.episodes))) ** 2)))

    def _errors(self, episode: Episode) -> np.ndarray:
        """With the rewards as training saw them, since those are what the values foresee."""
        values = self.values(episode)
        limit = self.clipping(episode) or np.inf
        rewards = episode["rewards"].clip(-limit, limit)
        return np.asarray(rewards + self.saved.experiment.config.gamma * np.append(values[1:], 0) - values)

    def _scale(self, episode: Episode) -> float:
        scales = dict(zip(self.saved.experiment.games, self.saved.reward_scales, strict=False))
        return scales.get(episode.game, float(np.mean(self.saved.reward_scales)))

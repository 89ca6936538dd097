"""Prioritized Level Replay (Jiang et al. 2021): PPO, which plays most where it has most to learn.

A level's score is the mean absolute error of the values on it. Levels are drawn by the rank of
their score, mixed with how long ago they were played, so that no score stays stale for good.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from agents import ppo
from procgen_kit import Batch, setting


@dataclass
class Config(ppo.Config):
    replay_temperature: float = setting(0.1, "A level's weight is 1 / rank, to the power of 1 / this.", gt=0)
    staleness_coeff: float = setting(
        0.1, "The share of replays that go to the levels that were played longest ago.", ge=0, le=1
    )


class Agent(ppo.Agent):
    Config = Config

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        count = self.config.env_config.get("num_levels", 0)
        self.level_weights = torch.ones(count, device=self.device)
        self.state["scores"] = torch.zeros(count, device=self.device)
        self.state["ages"] = torch.full((count,), -1.0, device=self.device)  # in updates; -1 until played

    def fit_steps(self, steps: Batch) -> None:
        levels = steps["levels"].flatten() - self.config.env_config["start_level"]
        self.note_scores(levels, (steps["targets"] - steps["values"]).abs().flatten())
        self.level_weights = self.next_level_weights()
        self.log_metric("levels_seen", (self.state["ages"] >= 0).sum())
        super().fit_steps(steps)

    def note_scores(self, levels: Tensor, errors: Tensor) -> None:
        scores = self.state["scores"]
        ages = self.state["ages"]
        totals = torch.zeros_like(scores).index_add_(0, levels, errors)
        counts = torch.zeros_like(scores).index_add_(0, levels, torch.ones_like(errors))
        self.state["scores"] = torch.where(counts > 0, totals / counts, scores)
        self.state["ages"] = torch.where(counts > 0, 0, ages + (ages >= 0))

    def next_level_weights(self) -> Tensor:
        """The chance of a replay is the share of the levels that have been seen. The rest are alike."""
        scores = self.state["scores"]
        ages = self.state["ages"]
        seen = ages >= 0
        ranks = torch.where(seen, scores, -1).argsort(descending=True, stable=True).argsort() + 1
        by_score = seen * ranks ** (-1 / self.config.replay_temperature)
        by_age = seen * (ages + 1e-6)
        share = self.config.staleness_coeff
        replay = (1 - share) * by_score / by_score.sum() + share * by_age / by_age.sum()
        return torch.where(seen, replay * seen.sum(), 1)

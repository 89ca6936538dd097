"""A run's recent episodes and metrics, as the columns of progress.csv."""

import math
from collections import deque
from statistics import fmean
from typing import Any

from procgen_kit.acting.sampler import Sample
from procgen_kit.config.games import normalize
from procgen_kit.config.schema import Experiment

RECENT_EPISODES = 100


class Tally:
    def __init__(self, experiment: Experiment) -> None:
        self.games = experiment.games or [experiment.game]
        self.mode = experiment.config.env_config.get("distribution_mode", "easy")
        self.returns = [deque[float](maxlen=RECENT_EPISODES) for _ in self.games]
        self.lengths = [deque[float](maxlen=RECENT_EPISODES) for _ in self.games]
        self.unfinished_return = 0.0  # of the episodes under way
        self.metrics: dict[str, float] = {}  # of the last update
        self.tested: dict[str, float] = {}  # if the last step ended with a scoring

    def add(self, sample: Sample) -> None:
        for total, length, game in sample.episodes:
            self.returns[game].append(total)
            self.lengths[game].append(length)
        self.unfinished_return = sample.unfinished_return

    def add_test(self, result: dict[str, Any]) -> None:
        games = result["games"].values() if "games" in result else [result]
        self.tested = self._columns("test_return", [game["mean_return"] for game in games])

    def recent(self) -> dict[str, float]:
        """Means over the last episodes of each game."""
        returns = [fmean(each) if each else math.nan for each in self.returns]
        lengths = [fmean(each) if each else math.nan for each in self.lengths]
        columns = self._columns("mean_return", returns) | self._columns("episode_length", lengths)
        if len(self.games) > 1:
            scores = [
                normalize(game, self.mode, mean) for game, mean in zip(self.games, returns, strict=True)
            ]
            columns["normalized_score"] = fmean(math.nan if score is None else score for score in scores)
        return columns

    def _columns(self, name: str, values: list[float]) -> dict[str, float]:
        columns = {name: fmean(values)}
        if len(values) > 1:
            columns |= {f"{name}/{game}": value for game, value in zip(self.games, values, strict=True)}
        return columns

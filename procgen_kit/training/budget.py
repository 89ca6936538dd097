"""The one owner of a run's steps and seconds."""

import math
from collections.abc import Mapping
from typing import Any

from procgen_kit.acting.sampler import Sample
from procgen_kit.config.schema import Experiment, Stop
from procgen_kit.runs.progress import Counters
from procgen_kit.system import clock
from procgen_kit.system.threads import Watchdog


def spent_share(stop: Stop, counters: Mapping[str, Any]) -> float:
    """Of the budget that is nearest to its end: steps, seconds or updates."""
    return float(
        max(
            counters["env_steps"] / stop.timesteps_total,
            counters["train_seconds"] / (stop.time_total_s or math.inf),
            counters["updates"] / (stop.training_iteration or math.inf),
        )
    )


class Budget:
    def __init__(self, experiment: Experiment, watchdog: Watchdog, overlapped: bool) -> None:
        self.stop = experiment.stop
        self.watchdog = watchdog
        self.counters = Counters()
        self.least_cost = self.batch_cost = experiment.batch_game_steps
        # With overlap, a batch that starts now ends after the update under way, and then needs its own.
        self.steps_ahead = 2 if overlapped else 1
        self.step_seconds = self.save_seconds = 0.0  # of the last training step, and the last save
        self.interrupted = self.return_reached = False
        self.too_small = False  # what is left gave no whole batch
        self._origin: float | None = None  # when training would have begun, had it never paused

    def resume(self, counters: Counters) -> None:
        self.counters = counters
        self._origin = None
        self.too_small = False

    def read_clock(self) -> None:
        """Brings `train_seconds` and the deadline up to date. The first call starts the clock."""
        now = clock.now()
        limit = self.stop.time_total_s or math.inf
        if self._origin is None:
            self._origin = now - self.counters.train_seconds
        self.counters.train_seconds = now - self._origin
        self.watchdog.deadline = self._origin + limit - min(1.0, limit / 10) - 2 * self.save_seconds

    def spend(self, game_steps: int) -> None:
        self.counters.env_steps += min(game_steps, self.steps_left)

    def charge(self, sample: Sample, lost_steps: int) -> None:
        """Counts a batch that was played, with the steps that were asked of runners that died."""
        self.spend(sample.game_steps + lost_steps)
        self.counters.env_seconds += sample.env_seconds
        self.counters.inference_seconds += sample.inference_seconds
        self.counters.transfer_seconds += sample.transfer_seconds
        self.counters.learning_seconds += sample.learning_seconds
        self.counters.episodes += len(sample.episodes)
        if sample.is_whole:  # a user's wrapper may make a batch cost more than the experiment tells
            self.batch_cost = max(sample.game_steps, self.least_cost)
        else:
            self.too_small = self.has_time()

    def count_update(self, sample: Sample, lag: int) -> None:
        self.counters.updates += 1
        self.counters.trained_steps += sample.game_steps
        self.counters.max_policy_lag = max(self.counters.max_policy_lag, lag)

    @property
    def time_share(self) -> float:
        """How much is spent of the time in which an update can still begin."""
        if self._origin is None:
            return 0.0
        usable = self.watchdog.deadline - self._origin - self.steps_ahead * self.step_seconds
        return (clock.now() - self._origin) / usable if usable > 0 else 1.0

    @property
    def steps_left(self) -> int:
        return self.stop.timesteps_total - self.counters.env_steps

    def has_time(self) -> bool:
        needed = 1.2 * self.steps_ahead * self.step_seconds
        return not self.interrupted and clock.now() + needed < self.watchdog.deadline

    def note_return(self, mean_return: float) -> None:
        target = self.stop.episode_reward_mean
        self.return_reached |= target is not None and mean_return >= target

    def ending(self, pending_updates: int = 0) -> str | None:
        """The budget or the target that allows no further batch, apart from time."""
        if self.return_reached:
            return "return"
        if self.counters.updates + pending_updates >= (self.stop.training_iteration or math.inf):
            return "iterations"
        return "steps" if self.too_small or self.steps_left < self.batch_cost else None

    def allows_batch(self, pending_updates: int = 0) -> bool:
        return not self.ending(pending_updates) and self.has_time()

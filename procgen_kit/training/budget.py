"""The one owner of a run's steps and seconds."""

import math

from procgen_kit.config.schema import Experiment
from procgen_kit.runs.progress import Counters
from procgen_kit.system.threads import Pulse


class Budget:
    def __init__(self, experiment: Experiment, pulse: Pulse, overlapped: bool) -> None:
        self.stop = experiment.stop
        self.pulse = pulse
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
        now = self.pulse.now()
        limit = self.stop.time_total_s or math.inf
        if self._origin is None:
            self._origin = now - self.counters.train_seconds
        self.counters.train_seconds = now - self._origin
        self.pulse.deadline = self._origin + limit - min(1.0, limit / 10) - 2 * self.save_seconds

    def spend(self, game_steps: int) -> None:
        self.counters.env_steps += min(game_steps, self.steps_left)

    def note_batch(self, game_steps: int) -> None:
        """A user's wrapper may make a batch cost more than the experiment tells."""
        self.batch_cost = max(game_steps, self.least_cost)

    @property
    def steps_left(self) -> int:
        return self.stop.timesteps_total - self.counters.env_steps

    def has_time(self) -> bool:
        needed = 1.2 * self.steps_ahead * self.step_seconds
        return not self.interrupted and self.pulse.now() + needed < self.pulse.deadline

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

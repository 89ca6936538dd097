"""Collects, updates, evaluates and saves, within the budget. `_train` is one training step."""

import math
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from procgen_kit.acting.sampler import Request, Sample, derive_seed
from procgen_kit.learning.tensors import CPU, use_own_stream
from procgen_kit.runs import checkpoint
from procgen_kit.runs.progress import Counters
from procgen_kit.system import project
from procgen_kit.system.errors import Failed
from procgen_kit.system.threads import START_SECONDS, Cancelled, Pulse, Threads
from procgen_kit.training.budget import Budget
from procgen_kit.training.plan import Plan
from procgen_kit.training.process import tuned_for_training
from procgen_kit.training.replica import Replica

# Makes what needs Ray: a stand-in for the replica if there are several learners, or else its collector.
Remote = Callable[..., Any]
GRACE_SECONDS = 5.0  # after an interruption, for the batches under way to be learnt from


class Trainer:
    """Users' code runs on a thread of the trainer's own, so that the caller can see it stall."""

    replica: Replica

    def __init__(self, plan: Plan, remote: Remote | None = None) -> None:
        self.plan, self.remote, self.pulse = plan, remote, Pulse()
        self.config: Any = plan.experiment.config
        self.budget = Budget(plan.experiment, self.pulse, plan.layout.overlapped)
        self.episodes: deque[tuple[float, int]] = deque(maxlen=100)  # returns and lengths
        self.metrics: dict[str, float] = {}  # of the last update
        self.test_return: float | None = None  # if the last step ended with a scoring
        self.acting = False
        self._launched_at: int | None = None  # the update count of the weights that are playing
        self._cancelled = False
        self._stack = ExitStack()

    @property
    def counters(self) -> Counters:
        return self.budget.counters

    @property
    def finished(self) -> bool:
        return self._cancelled or (self._launched_at is None and not self.budget.allows_batch())

    def recent(self) -> dict[str, float]:
        """Means over the last 100 episodes."""
        means = map(fmean, zip(*self.episodes, strict=True)) if self.episodes else [math.nan] * 2
        return dict(zip(("mean_return", "episode_length"), means, strict=True))

    def build(self, saved: checkpoint.Checkpoint | None = None) -> None:
        plan, source = self.plan, None if saved else self.config.initial_weights
        initial = checkpoint.find(project.find_file(source)).tensors(training=False) if source else None
        self._stack.enter_context(tuned_for_training(self.config.deterministic))
        self._thread = Threads(
            1, self.pulse, partial(use_own_stream, plan.device if plan.learns_here else CPU)
        )
        self._stack.callback(self._thread.close)
        if plan.learns_here:
            self.replica = self._watched(partial(Replica, plan, self.pulse, initial), START_SECONDS)
        else:
            assert self.remote
            self.replica = self.remote(plan, self.pulse, initial)
        self._stack.callback(self.replica.close)
        if saved:
            self.load(saved)

    def start_acting(self) -> None:
        """Waits until the envs are ready. Their seeds differ for each stretch of a run."""
        seed = derive_seed(self.config.seed, self.counters.env_steps)
        if (
            self.remote and self.plan.layout.num_workers
        ):  # Ray's processes end with the thread that starts them
            self.replica.start_acting(seed, self.remote)
        else:
            self._watched(partial(self.replica.start_acting, seed), START_SECONDS)
        self.acting = True

    def step(self) -> None:
        if not self.acting:
            self.start_acting()
        self.budget.read_clock()
        started, self.test_return = self.pulse.now(), None
        try:
            self._watched(self._train)
        except BaseException as error:  # out of time, interrupted or failed
            self._cancelled = True
            self.pulse.cancel()
            self.budget.spend(self.replica.abandon())
            if not isinstance(error, Cancelled):
                raise
        finally:
            self.budget.step_seconds = self.pulse.now() - started
            self.budget.read_clock()

    def interrupt(self) -> None:
        """Lets the batches under way end, for a moment. A second call skips that wait."""
        self.pulse.cancel(0 if self.budget.interrupted else GRACE_SECONDS)
        self.budget.interrupted = True

    def save(self, folder: Path) -> None:
        about = (self.plan.experiment, self.plan.spaces, self.counters, self.plan.rule is not None)
        self.pulse.run(partial(checkpoint.write, folder, *about, *self.replica.tensors()))

    def load(self, saved: checkpoint.Checkpoint) -> None:
        self.replica.load(saved.tensors())
        self.acting, self._launched_at = False, None
        self.budget.resume(saved.counters)

    def score(self, episodes: int) -> dict[str, Any]:
        self.pulse.lift_limits()
        return dict(self._watched(partial(self.replica.score, episodes)))

    def close(self) -> None:
        self.pulse.cancel()
        self._stack.close()
        self.pulse.lift_limits()

    def _train(self) -> None:
        """Waits for a batch, starts the next with the newest weights, and learns meanwhile."""
        if self._launched_at is None:
            self._launch()
        if self._launched_at is None:
            return
        counters, config = self.counters, self.config
        steps_before, lag = counters.env_steps, counters.updates - self._launched_at
        sample = self._collect()
        if not sample.is_whole:
            self.budget.too_small = self.budget.has_time()
            return
        self.budget.note_batch(sample.game_steps)
        if lag > config.max_policy_lag:
            raise Failed(f"A batch is {lag} updates old, and the bound is {config.max_policy_lag}.")

        if self.plan.layout.overlapped:
            with counters.timing("transfer_seconds", self.pulse.now):
                self._launch(pending_updates=1)
        optimizer_steps, done = self.replica.optimizer_steps, False
        try:
            with counters.timing("learning_seconds", self.pulse.now):
                self.metrics = self.replica.learn(steps_before, lag)
            done = True
        finally:
            if done or self.replica.optimizer_steps > optimizer_steps:
                counters.updates += 1
                counters.trained_steps += sample.game_steps
                counters.max_policy_lag = max(counters.max_policy_lag, lag)

        interval = config.evaluation_interval
        if interval and counters.updates % interval == 0 and not self.budget.interrupted:
            with counters.timing("evaluation_seconds", self.pulse.now):
                self.test_return = self.replica.score(config.evaluation_num_episodes)["mean_return"]

    def _launch(self, pending_updates: int = 0) -> None:
        if self.budget.allows_batch(pending_updates):
            request = Request(self.plan.rounds, self.budget.steps_left, self.counters.env_steps)
            self.replica.launch(request, self.budget.batch_cost)
            self._launched_at = self.counters.updates

    def _collect(self) -> Sample:
        counters, layout, started = self.counters, self.plan.layout, self.pulse.now()
        sample, self._launched_at = self.replica.collect(self.budget.has_time), None
        if layout.overlapped or layout.num_workers:
            counters.waiting_seconds += self.pulse.now() - started - sample.transfer_seconds
        self.budget.spend(sample.game_steps + self.replica.abandon())  # with the shares of dead runners
        counters.env_seconds += sample.env_seconds
        counters.inference_seconds += sample.inference_seconds
        counters.transfer_seconds += sample.transfer_seconds
        counters.episodes += len(sample.episodes)
        self.episodes.extend(sample.episodes)
        self.budget.note_return(self.recent()["mean_return"])
        return sample

    def _watched(self, work: Callable[[], Any], least_seconds: float = 0) -> Any:
        return self.pulse.wait(self._thread.submit(work), max(self.plan.stall_seconds, least_seconds))

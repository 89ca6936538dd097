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
from procgen_kit.config.games import normalize
from procgen_kit.learning.tensors import CPU, Batch, use_own_stream
from procgen_kit.runs import checkpoint
from procgen_kit.runs.progress import Counters
from procgen_kit.system.errors import Failed
from procgen_kit.system.threads import START_SECONDS, Cancelled, Pulse, Threads
from procgen_kit.training.budget import Budget
from procgen_kit.training.plan import Plan
from procgen_kit.training.process import tuned_for_training
from procgen_kit.training.replica import Learners, Replica

# Makes what needs Ray: a stand-in for the replica if there are several learners, or else its collector.
Remote = Callable[..., Any]
GRACE_SECONDS = 5.0  # after an interruption, for the batches under way to be learnt from


class Trainer:
    """Users' code runs on a thread of the trainer's own, so that the caller can see it stall."""

    replica: Learners

    def __init__(self, plan: Plan, remote: Remote | None = None) -> None:
        self.plan = plan
        self.remote = remote
        self.pulse = Pulse()
        self.config: Any = plan.experiment.config
        self.budget = Budget(plan.experiment, self.pulse, plan.layout.overlapped)
        self.games = plan.experiment.games or [plan.experiment.game]
        self.episodes = [deque[tuple[float, int]](maxlen=100) for _ in self.games]  # returns and lengths
        self.unfinished_return = 0.0  # of the episodes under way
        self.metrics: dict[str, float] = {}  # of the last update
        self.tested: dict[str, float] = {}  # if the last step ended with a scoring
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
        """Means over the last 100 episodes of each game."""
        returns, lengths = (
            [fmean(each[i] for each in last) if last else math.nan for last in self.episodes] for i in (0, 1)
        )
        found = self._columns("mean_return", returns) | self._columns("episode_length", lengths)
        if len(self.games) > 1:
            scores = [
                normalize(game, self.config.env_config["distribution_mode"], value)
                for game, value in zip(self.games, returns, strict=True)
            ]
            found["normalized_score"] = fmean(math.nan if score is None else score for score in scores)
        return found

    def _columns(self, name: str, values: list[float]) -> dict[str, float]:
        each = zip(self.games, values, strict=True) if len(values) > 1 else ()
        return {name: fmean(values), **{f"{name}/{game}": value for game, value in each}}

    def build(self, saved: checkpoint.Checkpoint | None = None) -> None:
        plan = self.plan
        source = None if saved else self.config.initial_weights
        initial = checkpoint.find(Path(source)).tensors(training=False) if source else None
        self._stack.enter_context(tuned_for_training(self.config.deterministic))
        self._thread = Threads(
            1, self.pulse, partial(use_own_stream, plan.device if plan.learns_here else CPU)
        )
        self._stack.callback(self._thread.close)
        if plan.learns_here:
            runners = [self.remote] if self.remote and plan.layout.num_workers else []
            self.replica = self._watched(partial(Replica, plan, self.pulse, initial, *runners), START_SECONDS)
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
            self.replica.start_acting(seed)
        else:
            self._watched(partial(self.replica.start_acting, seed), START_SECONDS)
        self.acting = True

    def step(self) -> None:
        if not self.acting:
            self.start_acting()
        self.budget.read_clock()
        started = self.pulse.now()
        self.tested = {}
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
        self.acting = False
        self._launched_at = None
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
        counters = self.counters
        config = self.config
        steps_before = counters.env_steps
        lag = counters.updates - self._launched_at
        sample, batch = self._collect()
        if not sample.is_whole:
            self.budget.too_small = self.budget.has_time()
            return
        self.budget.note_batch(sample.game_steps)
        if lag > config.max_policy_lag:
            raise Failed(f"A batch is {lag} updates old, and the bound is {config.max_policy_lag}.")

        if self.plan.layout.overlapped:
            with counters.timing("transfer_seconds", self.pulse.now):
                self._launch(pending_updates=1)
        optimizer_steps = self.replica.optimizer_steps
        done = False
        try:
            with counters.timing("learning_seconds", self.pulse.now):
                self.metrics = self.replica.learn(batch, steps_before, lag, counters.updates)
            done = True
        finally:
            if done or self.replica.optimizer_steps > optimizer_steps:
                counters.updates += 1
                counters.trained_steps += sample.game_steps
                counters.max_policy_lag = max(counters.max_policy_lag, lag)

        interval = config.evaluation_interval
        if interval and counters.updates % interval == 0 and not self.budget.interrupted:
            with counters.timing("evaluation_seconds", self.pulse.now):
                result = self.replica.score(config.evaluation_num_episodes)
            each = result.get("games", {"": result}).values()
            self.tested = self._columns("test_return", [game["mean_return"] for game in each])

    def _launch(self, pending_updates: int = 0) -> None:
        if self.budget.allows_batch(pending_updates):
            request = Request(self.plan.rounds, self.budget.steps_left, self.counters.env_steps)
            self.replica.launch(request, self.budget.batch_cost)
            self._launched_at = self.counters.updates

    def _collect(self) -> tuple[Sample, Batch]:
        counters = self.counters
        layout = self.plan.layout
        started = self.pulse.now()
        (sample, batch) = self.replica.collect(self.budget.has_time)
        self._launched_at = None
        if layout.overlapped or layout.num_workers:
            counters.waiting_seconds += self.pulse.now() - started - sample.transfer_seconds
        self.budget.spend(sample.game_steps + self.replica.abandon())  # with the shares of dead runners
        counters.env_seconds += sample.env_seconds
        counters.inference_seconds += sample.inference_seconds
        counters.transfer_seconds += sample.transfer_seconds
        counters.episodes += len(sample.episodes)
        for total, length, game in sample.episodes:
            self.episodes[game].append((total, length))
        self.unfinished_return = sample.unfinished_return
        self.budget.note_return(self.recent()["mean_return"])
        return sample, batch

    def _watched(self, work: Callable[[], Any], least_seconds: float = 0) -> Any:
        return self.pulse.wait(self._thread.submit(work), max(self.plan.stall_seconds, least_seconds))

"""Collects, updates, evaluates and saves, within the budget. `_train` is one training step."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from procgen_kit.acting.sampler import Request, Sample, derive_seed
from procgen_kit.envs.state import WrapperState
from procgen_kit.learning.tensors import CPU, Batch, use_own_stream
from procgen_kit.runs import checkpoint, code
from procgen_kit.runs.progress import Counters
from procgen_kit.system import clock
from procgen_kit.system.errors import Failed
from procgen_kit.system.threads import START_SECONDS, Cancelled, Threads, Watchdog
from procgen_kit.training.budget import Budget
from procgen_kit.training.collector import Collector
from procgen_kit.training.plan import Plan
from procgen_kit.training.process import tuned_for_training
from procgen_kit.training.replica import Learners, Replica
from procgen_kit.training.tally import Tally

# Makes what needs Ray: a stand-in for the replica if the plan does not learn here, or else its collector.
Remote = Callable[..., Any]
GRACE_SECONDS = 5.0  # after an interruption, for the batches under way to be learnt from


class Trainer:
    """Users' code runs on a thread of the trainer's own, so that the caller can see it stall."""

    replica: Learners

    def __init__(self, plan: Plan, remote: Remote | None = None) -> None:
        self.plan = plan
        self.remote = remote
        self.config: Any = plan.experiment.config
        self.watchdog = Watchdog()
        self.budget = Budget(plan.experiment, self.watchdog, plan.layout.overlapped)
        self.tally = Tally(plan.experiment)
        self.collector: Collector | None = None
        self.wrapper_state: WrapperState = {}
        self.code: dict[str, bytes] = {}  # the user's files that it trains with
        self._launched_at: int | None = None  # the update count of the weights that are playing
        self._cancelled = False
        self._stack = ExitStack()

    def _train(self) -> None:
        """Waits for a batch, starts the next with the newest weights, and learns meanwhile."""
        if self._launched_at is None:
            self._launch()
        if self._launched_at is None:  # the budget allows no batch
            return
        env_steps = self.counters.env_steps
        lag = self.counters.updates - self._launched_at
        sample, batch = self._collect()
        if not sample.is_whole:
            return
        if self.plan.layout.overlapped:
            with self.counters.timing("transfer_seconds"):
                self._launch(pending_updates=1)
        self._learn(sample, batch, env_steps, lag)
        self._test_if_due()

    def _launch(self, pending_updates: int = 0) -> None:
        assert self.collector
        if self.budget.allows_batch(pending_updates):
            request = Request(
                self.plan.rounds,
                self.budget.steps_left,
                self.counters.env_steps,
                self.replica.level_weights(),
                self.budget.time_share,
                self.wrapper_state,
            )
            self.collector.launch(request, self.budget.batch_cost)
            self._launched_at = self.counters.updates

    def _collect(self) -> tuple[Sample, Batch]:
        assert self.collector
        started = clock.now()
        sample, batch = self.collector.collect(self.budget.has_time)
        self._launched_at = None
        if self.plan.layout.overlapped or self.plan.layout.num_workers:
            self.counters.waiting_seconds += (
                clock.now() - started - sample.transfer_seconds - sample.learning_seconds
            )
        self.budget.charge(sample, lost_steps=self.collector.abandon())
        self.tally.add(sample)
        self.budget.note_return(self.tally.recent()["mean_return"])
        self.wrapper_state = sample.wrapper_state or self.wrapper_state
        return sample, batch

    def _learn(self, sample: Sample, batch: Batch, env_steps: int, lag: int) -> None:
        if lag > self.config.max_policy_lag:
            raise Failed(f"A batch is {lag} updates old, and the bound is {self.config.max_policy_lag}.")
        optimizer_steps = self.replica.optimizer_steps
        try:
            with self.counters.timing("learning_seconds"):
                self.tally.metrics = self.replica.learn(
                    batch, env_steps, lag, self.counters.updates, self.budget.time_share
                )
        except BaseException:
            if self.replica.optimizer_steps > optimizer_steps:  # the weights have learnt from a part of it
                self.budget.count_update(sample, lag)
            raise
        self.budget.count_update(sample, lag)

    def _test_if_due(self) -> None:
        interval = self.config.evaluation_interval
        if interval and self.counters.updates % interval == 0 and not self.budget.interrupted:
            with self.counters.timing("evaluation_seconds"):
                self.tally.add_test(
                    self.replica.score(self.config.evaluation_num_episodes, self.wrapper_state)
                )

    # What a run asks for.

    @property
    def counters(self) -> Counters:
        return self.budget.counters

    @property
    def finished(self) -> bool:
        return self._cancelled or (self._launched_at is None and not self.budget.allows_batch())

    def build(self, saved: checkpoint.Checkpoint | None = None) -> None:
        plan = self.plan
        initial = None
        if self.config.initial_weights and not saved:
            source = checkpoint.find(Path(self.config.initial_weights))
            initial = source.tensors(training=False)
            if source.experiment.config.wrappers == self.config.wrappers:
                self.wrapper_state = source.wrapper_state
        self.code = code.snapshot(plan.experiment.targets())
        self._stack.enter_context(tuned_for_training(self.config.deterministic))
        self._thread = Threads(
            1, self.watchdog, partial(use_own_stream, plan.device if plan.learns_here else CPU)
        )
        self._stack.callback(self._thread.close)
        if plan.learns_here:
            runners = [self.remote] if self.remote and plan.layout.num_workers else []
            self.replica = self._watched(
                partial(Replica, plan, self.watchdog, initial, *runners), START_SECONDS
            )
        else:
            assert self.remote
            self.replica = self.remote(plan, self.watchdog, initial)
        self._stack.callback(self.replica.close)
        if saved:
            self.load(saved)

    def start_acting(self) -> None:
        """Waits until the envs are ready. Their seeds differ for each stretch of a run."""
        start = partial(self.replica.start_acting, derive_seed(self.config.seed, self.counters.env_steps))
        if self.remote and self.plan.layout.num_workers:
            self.collector = start()  # Ray's processes end with the thread that starts them
        else:
            self.collector = self._watched(start, START_SECONDS)

    def step(self) -> None:
        if not self.collector:
            self.start_acting()
        assert self.collector
        self.budget.read_clock()
        started = clock.now()
        self.tally.tested = {}
        try:
            self._watched(self._train)
        except BaseException as error:  # out of time, interrupted or failed
            self._cancelled = True
            self.watchdog.cancel()
            self.budget.spend(self.collector.abandon())
            if not isinstance(error, Cancelled):
                raise
        finally:
            self.budget.step_seconds = clock.now() - started
            self.budget.read_clock()

    def interrupt(self) -> None:
        """Lets the batches under way end, for a moment. A second call skips that wait."""
        self.watchdog.cancel(0 if self.budget.interrupted else GRACE_SECONDS)
        self.budget.interrupted = True

    def save(self, folder: Path) -> None:
        plan = self.plan
        model, state = self.replica.tensors()
        write = partial(
            checkpoint.write,
            folder,
            plan.experiment,
            plan.spaces,
            self.counters,
            own_actions=plan.rule is not None,
            model=model,
            state=state,
            wrappers=self.wrapper_state,
            code_hashes=code.hashes(self.code),
        )
        self.watchdog.run(write)

    def load(self, saved: checkpoint.Checkpoint) -> None:
        self.replica.load(saved.tensors())
        self.wrapper_state = saved.wrapper_state
        self.collector = None
        self._launched_at = None
        self.budget.resume(saved.counters)

    def score(self, episodes: int) -> dict[str, Any]:
        self.watchdog.lift_limits()
        return dict(self._watched(partial(self.replica.score, episodes, self.wrapper_state)))

    def close(self) -> None:
        self.watchdog.cancel()
        self._stack.close()
        self.watchdog.lift_limits()

    def _watched(self, work: Callable[[], Any], least_seconds: float = 0) -> Any:
        return self.watchdog.wait(self._thread.submit(work), max(self.plan.stall_seconds, least_seconds))

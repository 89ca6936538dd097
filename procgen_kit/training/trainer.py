"""Collects, updates, evaluates and saves, within the budget. `_train` is one training step."""

import math
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from procgen_kit import project
from procgen_kit.acting.sampler import Request, Sample, derive_seed
from procgen_kit.config.schema import PROCGEN
from procgen_kit.errors import Failed, Refused
from procgen_kit.learning.contract import build_model
from procgen_kit.learning.learner import Learner
from procgen_kit.learning.network import Network
from procgen_kit.learning.tensors import use_own_stream
from procgen_kit.runs import checkpoint
from procgen_kit.runs.progress import Counters
from procgen_kit.scoring.policy import Policy
from procgen_kit.threads import START_SECONDS, Cancelled, Pulse, Threads
from procgen_kit.training import process
from procgen_kit.training.budget import Budget
from procgen_kit.training.collector import Collector, LocalCollector
from procgen_kit.training.plan import Plan

# Makes the collector of a layout with workers, from the arguments of `LocalCollector`.
Remote = Callable[[Plan, Network, int, bool], Collector]
COMPILE_SECONDS = 1200  # torch.compile gives no sign of life
GRACE_SECONDS = 5.0  # after an interruption, for the batches under way to be learnt from


class Trainer:
    """Users' code runs on a thread of the trainer's own, so that the caller can see it stall."""

    def __init__(self, plan: Plan, remote: Remote | None = None) -> None:
        self.plan, self.remote, self.pulse = plan, remote, Pulse()
        self.config: Any = plan.experiment.config
        self.budget = Budget(plan.experiment, self.pulse, plan.layout.overlapped)
        self.episodes: deque[tuple[float, int]] = deque(maxlen=100)  # returns and lengths
        self.metrics: dict[str, float] = {}  # of the last update
        self.test_return: float | None = None  # if the last step ended with a scoring
        self.collector: Collector | None = None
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
        self._stack.enter_context(process.tuned_for_training(self.config.deterministic))
        self._thread = Threads(1, self.pulse, partial(use_own_stream, self.plan.device))
        self._stack.callback(self._thread.close)
        self._watched(partial(self._build, fresh=saved is None), START_SECONDS)
        if saved:
            self.load(saved)

    def start_acting(self) -> None:
        """Waits until the envs are ready. Their seeds differ for each stretch of a run."""
        seed = derive_seed(self.config.seed, self.counters.env_steps)
        self.learner.fitter.seed(seed)
        if self.counters.env_steps:
            process.seed_users_code(seed)
        arguments = (self.plan, self.learner.network, seed, self.learner.agent.level_weights is not None)
        if self.plan.layout.num_workers:
            assert self.remote
            self.collector = self.remote(*arguments)
        else:
            self.collector = self._watched(partial(LocalCollector, *arguments), START_SECONDS)

    def step(self) -> None:
        if self.collector is None:
            self.start_acting()
        self.budget.read_clock()
        started, self.test_return = self.pulse.now(), None
        try:
            self._watched(self._train, COMPILE_SECONDS * self.config.torch_compile)
        except BaseException as error:  # out of time, interrupted or failed
            self._cancelled = True
            self.pulse.cancel()
            assert self.collector
            self.budget.spend(self.collector.abandon())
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
        model, state = self.learner.scored_model.state_dict(), self.learner.state_dict()
        about = (self.plan.experiment, self.plan.spaces, self.counters, self.plan.rule is not None)
        self._wait_for_device()
        self.pulse.run(partial(checkpoint.write, folder, *about, model, state))

    def load(self, saved: checkpoint.Checkpoint) -> None:
        self._stop_acting()
        self._wait_for_device()
        saved.load_model(self.learner.scored_model)
        self.learner.load_state_dict(saved.training_state())
        self._wait_for_device()
        self.budget.resume(saved.counters)

    def score(self, episodes: int) -> dict[str, Any]:
        self.pulse.lift_limits()
        result: dict[str, Any] = self._watched(partial(self._score, episodes))
        return result

    def close(self) -> None:
        self.pulse.cancel()
        with self._stack:
            self._stop_acting()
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
        if sample.batch is None:
            self.budget.too_small = self.budget.has_time()
            return
        self.budget.note_batch(sample.game_steps)
        if lag > config.max_policy_lag:
            raise Failed(f"A batch is {lag} updates old, and the bound is {config.max_policy_lag}.")

        if self.plan.layout.overlapped:
            with counters.timing("transfer_seconds", self.pulse.now):
                self._launch(pending_updates=1)
        optimizer_steps, done = self.learner.fitter.steps, False
        try:
            with counters.timing("learning_seconds", self.pulse.now):
                self.metrics = self.learner.learn(sample.batch, steps_before, lag)
            done = True
        finally:
            if done or self.learner.fitter.steps > optimizer_steps:
                counters.updates += 1
                counters.trained_steps += sample.game_steps
                counters.max_policy_lag = max(counters.max_policy_lag, lag)

        interval = config.evaluation_interval
        if interval and counters.updates % interval == 0 and not self.budget.interrupted:
            with counters.timing("evaluation_seconds", self.pulse.now):
                self.test_return = self._score(config.evaluation_num_episodes)["mean_return"]

    def _launch(self, pending_updates: int = 0) -> None:
        assert self.collector
        if self.budget.allows_batch(pending_updates):
            request = Request(self.plan.rounds, self.budget.steps_left, self.counters.env_steps)
            request.level_weights = self._level_weights()
            self.collector.launch(request, self.budget.batch_cost)
            self._launched_at = self.counters.updates

    def _collect(self) -> Sample:
        assert self.collector
        counters, layout, started = self.counters, self.plan.layout, self.pulse.now()
        sample, self._launched_at = self.collector.collect(self.budget.has_time), None
        if layout.overlapped or layout.num_workers:
            counters.waiting_seconds += self.pulse.now() - started - sample.transfer_seconds
        self.budget.spend(sample.game_steps + self.collector.abandon())  # with the shares of dead runners
        counters.env_seconds += sample.env_seconds
        counters.inference_seconds += sample.inference_seconds
        counters.transfer_seconds += sample.transfer_seconds
        counters.episodes += len(sample.episodes)
        self.episodes.extend(sample.episodes)
        self.budget.note_return(self.recent()["mean_return"])
        return sample

    def _score(self, episodes: int) -> dict[str, Any]:
        """Plays unseen levels, the same ones each time, without touching anything that training uses."""
        network = self.learner.fitter.network_of(self.learner.scored_model)
        with process.random_state_kept():
            policy, seed = (
                Policy(self.plan.experiment, network, self.plan.rule),
                derive_seed(self.config.seed),
            )
            return policy.score(episodes, seed, self.config.env_threads, num_levels=0, start_level=0).result()

    def _build(self, fresh: bool) -> None:
        plan, config = self.plan, self.config
        process.seed_users_code(derive_seed(config.seed))
        model = build_model(config.model, plan.spaces, plan.device)
        if fresh and config.initial_weights:
            checkpoint.find(project.find_file(config.initial_weights)).load_initial_weights(model)
        network = Network.checked(model, plan.spaces, plan.compute(self.pulse), config.learner_threads)
        self._stack.callback(network.compute.lanes.close)
        self.learner = Learner(plan.experiment.agent_class(), config, network)
        self._level_weights()

    def _level_weights(self) -> Any:
        if (weights := self.learner.agent.level_weights) is None:
            return None
        count = self.config.env_config.get("num_levels") if self.plan.experiment.env == PROCGEN else 0
        if not count:
            raise Refused(
                f"run: {self.plan.experiment.run} chooses levels, which needs a Procgen game and a limited "
                "number of them. Set config.env_config.num_levels, for example to 200."
            )
        weights = weights.detach().cpu().double()
        if weights.shape != (count,) or weights.min() < 0 or not 0 < weights.sum() < math.inf:
            raise Failed(f"level_weights must be {count} finite numbers, none negative and not all 0.")
        return (weights / weights.sum()).numpy()

    def _stop_acting(self) -> None:
        if self.collector:
            self.collector.close()
        self.collector = self._launched_at = None

    def _wait_for_device(self) -> None:
        """The caller's thread is on another CUDA stream than the learner's."""
        if self.plan.device.type == "cuda" and not self.pulse.stuck:
            torch.cuda.synchronize(self.plan.device)

    def _watched(self, work: Callable[[], Any], least_seconds: float = 0) -> Any:
        return self.pulse.wait(self._thread.submit(work), max(self.config.stall_timeout_s, least_seconds))

"""The RLlib algorithm: one training step is one batch and one update."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import ray
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.tune import PlacementGroupFactory

from procgen_kit import project
from procgen_kit.errors import Failed, Refused
from procgen_kit.experiment.loader import Draft
from procgen_kit.experiment.schema import flatten
from procgen_kit.learning.tensors import to_tensor
from procgen_kit.machine import Machine, this_machine
from procgen_kit.training import checkpoint
from procgen_kit.training.networks import derive_seed
from procgen_kit.training.plan import Plan, make_plan
from procgen_kit.training.progress import Counters
from procgen_kit.training.ray_session import start_local_ray
from procgen_kit.training.rllib import MODULE_ID, ProcgenLearner, ProcgenModule
from procgen_kit.training.runners import LocalRunner, RemoteRunners
from procgen_kit.training.sampler import Sample
from procgen_kit.training.watchdog import watchdog


class ProcgenConfig(AlgorithmConfig):
    def __init__(self, algo_class: Any = None) -> None:
        super().__init__(algo_class or ProcgenAlgorithm)
        self.experiment: str | None = None
        self.set: dict[str, Any] = {}
        self.num_env_runners, self.log_sys_usage = 0, False

    def update_from_dict(self, config_dict: dict[str, Any]) -> "ProcgenConfig":
        """Takes `experiment` and `set`. RLlib would accept any other key, and ignore it."""
        given = dict(config_dict)
        self.experiment = given.pop("experiment", self.experiment)
        self.set = given.pop("set", self.set)
        if unknown := [key for key in given if not key.startswith("__")]:
            raise Refused(
                f"Unknown keys {unknown}. Pass `experiment`, a file, and `set`, such as "
                '{"config.lr": 1e-4}.'
            )
        super().update_from_dict(given)
        return self


@dataclass
class _Recent:
    returns: deque[float] = field(default_factory=lambda: deque(maxlen=100))
    stats: dict[str, float] = field(default_factory=dict)


class ProcgenAlgorithm(Algorithm):
    """Trains any agent. Its config is `{"experiment": FILE, "set": {DOTTED_KEY: VALUE}}`."""

    def __init__(self, config: Any = None, *, plan: Plan | None = None, **kwargs: Any) -> None:
        self._plan = plan
        super().__init__(config or {}, **kwargs)

    @classmethod
    def get_default_config(cls) -> ProcgenConfig:
        return ProcgenConfig(cls)

    @classmethod
    def default_resource_request(cls, config: Any) -> PlacementGroupFactory:
        """A trial takes a whole machine, unless `tune.with_resources` gives it a share."""
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        best = max(nodes, key=lambda node: (node.get("GPU", 0) > 0, node.get("CPU", 0)))
        return PlacementGroupFactory([{"CPU": best.get("CPU", 1), "GPU": min(1, best.get("GPU", 0))}])

    def setup(self, config: Any) -> None:
        self.plan = plan = self._plan or self._plan_from(config)
        self.counters, self.recent = Counters(), _Recent()
        self.may_sample: Callable[[], bool] = lambda: True
        self._set_up_metrics()
        self.callbacks: list[Any] = []
        self.env_runner_group = None
        self._runners: LocalRunner | RemoteRunners | None = None
        self._in_flight = self._spent = False
        self._batch_cost = plan.experiment.batch_game_steps
        settings = plan.experiment.config
        self.run_seed = settings.seed or 0
        torch.manual_seed(derive_seed(self.run_seed))
        np.random.seed(derive_seed(self.run_seed))  # noqa: NPY002 (for users' code)
        layout = plan.layout
        options = {
            "experiment": plan.experiment,
            "gpu": layout.num_gpus > 0,
            "threads": layout.learner_threads,
        }
        spec = RLModuleSpec(ProcgenModule, *plan.spaces, model_config=options)
        learners = AlgorithmConfig().learners(learner_class=ProcgenLearner)
        with watchdog(settings, starting=True):
            self.learner_group = learners.build_learner_group(rl_module_spec=spec)
            self.learner: ProcgenLearner = self.learner_group._learner
            self.learner.agent = self.agent = plan.agent_class(settings, self.learner.network)

    def start_runners(self) -> None:
        """Waits until the runners are ready. Their seeds differ for each stretch of a run."""
        seed = derive_seed(self.run_seed, self.counters.env_steps)
        self.agent._rng.manual_seed(seed)
        if self.plan.layout.num_workers:
            start_local_ray(self.plan.store_bytes)
            self._runners = RemoteRunners(self.plan, self.learner.network, seed)
        else:
            with watchdog(self.plan.experiment.config, starting=True):
                self._runners = LocalRunner(self.plan, self.learner.network, seed)

    @property
    def steps_left(self) -> int:
        return self.plan.experiment.stop.timesteps_total - self.counters.env_steps

    @property
    def budget_spent(self) -> bool:
        return self._spent or self.steps_left < self._batch_cost

    @property
    def finished(self) -> bool:
        return not self._in_flight and (self.budget_spent or not self.may_sample())

    def step(self) -> dict[str, Any]:
        if self._runners is None:
            self.start_runners()
        started = time.perf_counter()
        try:
            with watchdog(self.plan.experiment.config):
                self.training_step()
        finally:
            self.counters.train_seconds += time.perf_counter() - started
        counters, limit = self.counters, self.plan.experiment.stop.time_total_s or float("inf")
        mean_return = fmean(self.recent.returns) if self.recent.returns else float("nan")
        return {
            **asdict(counters),
            "num_env_steps_sampled_lifetime": counters.env_steps,
            "timesteps_total": counters.env_steps,
            "env_runners": {"episode_return_mean": mean_return},
            "learners": {MODULE_ID: self.recent.stats},
            "done": self.finished or counters.train_seconds >= limit,
        }

    def training_step(self) -> None:
        """Waits for a batch, starts the next with the newest weights, and learns meanwhile."""
        if not self._in_flight and not self._launch():
            return
        counters, config = self.counters, self.plan.experiment.config
        steps_before, samples = counters.env_steps, self._collect()
        parts = [sample.arrays for sample in samples if sample.arrays is not None]
        if len(parts) < len(samples):
            self._spent = self.may_sample()
            return
        game_steps = sum(sample.game_steps for sample in samples)
        self._batch_cost = max(game_steps, self.plan.experiment.batch_game_steps)
        lag = counters.updates - min(sample.version for sample in samples)
        if lag > config.max_policy_lag:
            raise Failed(f"A batch is {lag} updates old, and the bound is {config.max_policy_lag}.")

        with counters.timing("transfer_seconds"):
            if self.plan.overlapped:
                self._launch()
            device = self.learner.network.device
            batch = {key: to_tensor(*(part[key] for part in parts), device=device) for key in parts[0]}
            del samples, parts  # frees the object store's copy
        optimizer_steps, done = self.agent._optimizer.steps, False
        try:
            with counters.timing("learning_seconds"):
                self.recent.stats = self.learner.update(batch, env_steps=steps_before, lag=lag)
            done = True
        finally:
            if done or self.agent._optimizer.steps > optimizer_steps:
                counters.updates += 1
                counters.trained_steps += game_steps
                counters.max_policy_lag = max(counters.max_policy_lag, lag)

    def abandon_sample(self) -> None:
        """Counts the steps of a batch that will never be collected as spent."""
        if self._runners:
            self.counters.env_steps += min(self._runners.uncounted, self.steps_left)
            self._runners.uncounted, self._in_flight = 0, False

    def get_module(self, module_id: str = MODULE_ID) -> Any:
        return self.learner.module[module_id]

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        checkpoint.write(
            Path(checkpoint_dir),
            self.plan.experiment,
            self.plan.spaces,
            self.counters,
            self.learner.network.model.state_dict(),
            self.agent._get_state(),
        )

    def load_checkpoint(self, checkpoint_dir: str) -> None:
        saved = checkpoint.Checkpoint(Path(checkpoint_dir))
        saved.load_model(self.learner.network.model)
        self.agent._set_state(saved.training_state())
        self.counters = saved.counters
        self._stop_runners()

    def cleanup(self) -> None:
        self._stop_runners()
        self.learner.network.close()

    def _launch(self) -> bool:
        assert self._runners
        self._in_flight = not self.budget_spent and self.may_sample()
        if self._in_flight:
            self._runners.launch(self.counters.updates, self.steps_left, self._batch_cost)
        return self._in_flight

    def _collect(self) -> list[Sample]:
        assert self._runners
        counters, started = self.counters, time.perf_counter()
        samples = self._runners.collect(self.may_sample)
        if self.plan.layout.num_workers:
            counters.waiting_seconds += time.perf_counter() - started
        counters.env_steps += sum(sample.game_steps for sample in samples)
        self.abandon_sample()  # the shares of runners that died
        counters.env_seconds += fmean(sample.env_seconds for sample in samples)
        counters.inference_seconds += fmean(sample.inference_seconds for sample in samples)
        for sample in samples:
            counters.episodes += len(sample.returns)
            self.recent.returns.extend(sample.returns)
        return samples

    def _stop_runners(self) -> None:
        if self._runners:
            self._runners.stop()
        self._runners, self._in_flight = None, False

    def _plan_from(self, config: ProcgenConfig) -> Plan:
        path = project.find_file(config.experiment) if config.experiment else project.default_experiment()
        experiment, _ = Draft.read(path).with_values(flatten(config.set)).check()
        machine: Machine = this_machine()
        if share := self.trial_resources:
            granted = share.required_resources
            machine = replace(
                machine,
                cpus=max(1, int(granted.get("CPU", 1))),
                gpus=min(machine.gpus, granted.get("GPU", 0)),
            )
        return make_plan(experiment, machine)

    def _setup_logdir(self) -> None:
        if self._storage:  # outside Tune, RLlib would leave an empty folder in the home directory
            super()._setup_logdir()

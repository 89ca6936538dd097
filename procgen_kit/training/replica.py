"""A model with its agent and its games. A run has one, or one in each learner's process."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch

from procgen_kit.acting.sampler import derive_seed
from procgen_kit.envs.state import WrapperState
from procgen_kit.learning.contract import build_model
from procgen_kit.learning.learner import Learner
from procgen_kit.learning.network import Network
from procgen_kit.learning.tensors import Batch
from procgen_kit.runs.checkpoint import Tensors
from procgen_kit.scoring.playing import ALL_LEVELS, score
from procgen_kit.scoring.policy import Policy
from procgen_kit.system import project
from procgen_kit.system.errors import Failed, Refused
from procgen_kit.system.threads import Watchdog
from procgen_kit.training import process, transfer
from procgen_kit.training.collector import Collector, LocalCollector
from procgen_kit.training.plan import Plan


class Learners(Protocol):
    """What a trainer drives: one `Replica`, or one of the stand-ins for it in `cluster/`."""

    @property
    def optimizer_steps(self) -> int: ...

    def start_acting(self, seed: int) -> Collector: ...

    def level_weights(self) -> np.ndarray | None:
        """Each training level's chance to be played next, if the agent chooses levels."""

    def learn(
        self, batch: Batch, env_steps: int, lag: int, updates: int, time_share: float
    ) -> dict[str, float]: ...

    def score(self, episodes: int, wrapper_state: WrapperState) -> dict[str, Any]:
        """Plays unseen levels, the same ones each time, without touching anything that training uses."""

    def tensors(self) -> tuple[Batch, Batch]:
        """The scored weights, and all else that a checkpoint holds."""

    def load(self, saved: Tensors) -> None: ...

    def close(self) -> None: ...


class Replica:
    def __init__(
        self,
        plan: Plan,
        watchdog: Watchdog,
        initial: Tensors | None,
        make_collector: Callable[..., Collector] = LocalCollector,
    ) -> None:
        self.plan = plan
        self.watchdog = watchdog
        self.make_collector = make_collector
        config: Any = plan.experiment.config
        self.config = config
        self.collector: Collector | None = None
        self.network = starting_network(plan, watchdog, initial)
        try:
            experiment = plan.experiment
            games = len(experiment.games) or 1
            self.learner = Learner(
                experiment.agent_class(), config, self.network, games, experiment.stop.timesteps_total
            )
            self.learn = self.learner.learn
            config.precision = self.network.precision
            self.level_weights()
        except BaseException:
            self.close()
            raise

    @property
    def optimizer_steps(self) -> int:
        return self.learner.fitter.steps

    def start_acting(self, seed: int) -> Collector:
        self.learner.fitter.seed(seed)
        process.seed_users_code(derive_seed(seed))
        chooses_levels = self.learner.agent.level_weights is not None
        self.collector = self.make_collector(self.plan, self.network, seed, chooses_levels)
        return self.collector

    def score(self, episodes: int, wrapper_state: WrapperState) -> dict[str, Any]:
        network = self.learner.fitter.network_of(self.learner.scored_model)
        return test_score(self.plan, network, episodes, wrapper_state)

    def tensors(self) -> tuple[Batch, Batch]:
        self._wait_for_device()
        return self.learner.scored_model.state_dict(), self.learner.state_dict()

    def load(self, saved: Tensors) -> None:
        self._stop_acting()
        self._wait_for_device()
        saved.load_model(self.learner.scored_model)
        self.learner.load_state_dict(saved.training)
        self._wait_for_device()

    def close(self) -> None:
        self._stop_acting()
        self.network.compute.lanes.close()
        if not self.watchdog.stuck:
            self._wait_for_device()
            self.network.compute.graphs.close()

    def level_weights(self) -> np.ndarray | None:
        if (weights := self.learner.agent.level_weights) is None:
            return None
        count = self.config.env_config.get("num_levels") if len(self.plan.experiment.games) == 1 else 0
        if not count and project.ROUND_VARIABLE in os.environ:
            raise Refused(
                f"run: {', '.join(self.plan.experiment.agents)} chooses among a limited number of levels, "
                "and this round trains on all of them. Use another agent, or a round such as "
                "generalization."
            )
        if not count:
            raise Refused(
                f"run: {', '.join(self.plan.experiment.agents)} chooses levels, which needs one Procgen "
                "game and a limited number of them. Set config.env_config.num_levels, for example to 200."
            )
        weights = weights.detach().cpu().double()
        if weights.shape != (count,) or weights.min() < 0 or not 0 < weights.sum() < torch.inf:
            raise Failed(f"level_weights must be {count} finite numbers, none negative and not all 0.")
        return (weights / weights.sum()).numpy()

    def _stop_acting(self) -> None:
        if self.collector:
            self.collector.close()
        self.collector = None

    def _wait_for_device(self) -> None:
        """The caller's thread may be on another CUDA stream than the learner's."""
        if self.plan.device.type == "cuda" and not self.watchdog.stuck:
            torch.cuda.synchronize(self.plan.device)


def starting_network(plan: Plan, watchdog: Watchdog, initial: Tensors | None) -> Network:
    config: Any = plan.experiment.config
    process.seed_users_code(derive_seed(config.seed))
    model = build_model(config.model, plan.spaces, plan.device)
    if initial:
        transfer.start_from(initial, model, plan)
    transfer.freeze(model, config.freeze)
    return Network.checked(model, plan.spaces, plan.compute(watchdog), config.learner_threads)


def test_score(plan: Plan, network: Network, episodes: int, wrapper_state: WrapperState) -> dict[str, Any]:
    config: Any = plan.experiment.config
    if plan.device.type == "cpu":  # as `rollout` plays, whatever kind of CPU this is
        plain = replace(network.compute, precision="float32", compiled=False, onednn=False)
        network = Network(network.model, network.spaces, plain)
    with process.random_state_kept():
        policy = Policy(plan.experiment, network, plan.rule, wrapper_state)
        result, _ = score(policy, episodes, derive_seed(config.seed), config.env_threads, ALL_LEVELS)
    return result

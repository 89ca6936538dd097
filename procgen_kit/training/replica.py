"""A model with its agent and its games. A run has one, or one in each learner's process."""

from collections.abc import Callable
from typing import Any

import torch

from procgen_kit.acting.sampler import Request, Sample, derive_seed
from procgen_kit.config.schema import PROCGEN
from procgen_kit.learning.contract import build_model
from procgen_kit.learning.learner import Learner
from procgen_kit.learning.network import Network
from procgen_kit.learning.tensors import Batch
from procgen_kit.runs.checkpoint import Tensors
from procgen_kit.scoring.policy import Policy
from procgen_kit.system.errors import Failed, Refused
from procgen_kit.system.threads import Pulse
from procgen_kit.training import process
from procgen_kit.training.collector import Collector, LocalCollector
from procgen_kit.training.plan import Plan


class Replica:
    def __init__(self, plan: Plan, pulse: Pulse, initial: Tensors | None) -> None:
        self.plan, self.pulse = plan, pulse
        config: Any = plan.experiment.config
        self.config = config
        self.collector: Collector | None = None
        self.batch: Batch | None = None  # the last that was collected
        process.seed_users_code(derive_seed(config.seed))
        model = build_model(config.model, plan.spaces, plan.device)
        if initial:
            initial.start_model(model)
        self.network = Network.checked(model, plan.spaces, plan.compute(pulse), config.learner_threads)
        try:
            self.learner = Learner(plan.experiment.agent_class(), config, self.network)
            self._level_weights()
        except BaseException:
            self.close()
            raise

    @property
    def optimizer_steps(self) -> int:
        return self.learner.fitter.steps

    def start_acting(self, seed: int, make_collector: Callable[..., Collector] = LocalCollector) -> None:
        self.learner.fitter.seed(seed)
        process.seed_users_code(derive_seed(seed))
        self.collector = make_collector(
            self.plan, self.network, seed, self.learner.agent.level_weights is not None
        )

    def launch(self, request: Request, cost: int) -> None:
        assert self.collector
        request.level_weights = self._level_weights()
        self.collector.launch(request, cost)

    def collect(self, may_retry: Callable[[], bool] = lambda: False) -> Sample:
        """The batch stays here, for `learn`."""
        assert self.collector
        sample, self.batch = self.collector.collect(may_retry)
        return sample

    def abandon(self) -> int:
        return self.collector.abandon() if self.collector else 0

    def learn(self, env_steps: int, lag: int) -> dict[str, float]:
        batch, self.batch = self.batch, None
        assert batch
        return self.learner.learn(batch, env_steps, lag)

    def score(self, episodes: int) -> dict[str, Any]:
        """Plays unseen levels, the same ones each time, without touching anything that training uses."""
        network = self.learner.fitter.network_of(self.learner.scored_model)
        with process.random_state_kept():
            policy, seed = (
                Policy(self.plan.experiment, network, self.plan.rule),
                derive_seed(self.config.seed),
            )
            return policy.score(episodes, seed, self.config.env_threads, num_levels=0, start_level=0).result()

    def tensors(self) -> tuple[Batch, Batch]:
        """The scored weights, and all else that a checkpoint holds."""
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
        if weights.shape != (count,) or weights.min() < 0 or not 0 < weights.sum() < torch.inf:
            raise Failed(f"level_weights must be {count} finite numbers, none negative and not all 0.")
        return (weights / weights.sum()).numpy()

    def _stop_acting(self) -> None:
        if self.collector:
            self.collector.close()
        self.collector = None

    def _wait_for_device(self) -> None:
        """The caller's thread may be on another CUDA stream than the learner's."""
        if self.plan.device.type == "cuda" and not self.pulse.stuck:
            torch.cuda.synchronize(self.plan.device)

"""A model with its agent and its games. A run has one, or one in each learner's process."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

import torch

from procgen_kit.acting.sampler import Request, Sample, derive_seed
from procgen_kit.learning.contract import build_model
from procgen_kit.learning.learner import Learner
from procgen_kit.learning.network import Network
from procgen_kit.learning.tensors import Batch
from procgen_kit.runs.checkpoint import Tensors
from procgen_kit.scoring.policy import Policy
from procgen_kit.system.errors import Failed, Refused
from procgen_kit.system.threads import Pulse
from procgen_kit.training import process, transfer
from procgen_kit.training.collector import Collector, LocalCollector
from procgen_kit.training.plan import Plan


class Learners(Protocol):
    """What a trainer drives: one `Replica`, or the `LearnerGroup` of several in `cluster/learners.py`."""

    @property
    def optimizer_steps(self) -> int: ...

    def start_acting(self, seed: int) -> None: ...

    def launch(self, request: Request, cost: int) -> None:
        """Begins a batch of about `cost` game steps, with the weights as they are now."""

    def collect(self, may_retry: Callable[[], bool]) -> tuple[Sample, Batch]:
        """Waits for it. Several learners each keep their own share, and return an empty batch."""

    def abandon(self) -> int:
        """The game steps of a batch that will never be collected."""

    def learn(self, batch: Batch, env_steps: int, lag: int, updates: int) -> dict[str, float]: ...

    def score(self, episodes: int) -> dict[str, Any]:
        """Plays unseen levels, the same ones each time, without touching anything that training uses."""

    def tensors(self) -> tuple[Batch, Batch]:
        """The scored weights, and all else that a checkpoint holds."""

    def load(self, saved: Tensors) -> None: ...

    def close(self) -> None: ...


class Replica:
    def __init__(
        self,
        plan: Plan,
        pulse: Pulse,
        initial: Tensors | None,
        make_collector: Callable[..., Collector] = LocalCollector,
    ) -> None:
        self.plan = plan
        self.pulse = pulse
        self.make_collector = make_collector
        config: Any = plan.experiment.config
        self.config = config
        self.collector: Collector | None = None
        process.seed_users_code(derive_seed(config.seed))
        model = build_model(config.model, plan.spaces, plan.device)
        if initial:
            transfer.start_from(initial, model, plan)
        transfer.freeze(model, config.freeze)
        self.network = Network.checked(model, plan.spaces, plan.compute(pulse), config.learner_threads)
        try:
            self.learner = Learner(
                plan.experiment.agent_class(), config, self.network, len(plan.experiment.games) or 1
            )
            config.precision = self.network.precision
            self._level_weights()
        except BaseException:
            self.close()
            raise

    @property
    def optimizer_steps(self) -> int:
        return self.learner.steps

    def start_acting(self, seed: int) -> None:
        self.learner.seed(seed)
        process.seed_users_code(derive_seed(seed))
        self.collector = self.make_collector(
            self.plan, self.network, seed, self.learner.agent.level_weights is not None
        )

    def launch(self, request: Request, cost: int) -> None:
        assert self.collector
        request.level_weights = self._level_weights()
        self.collector.launch(request, cost)

    def collect(self, may_retry: Callable[[], bool]) -> tuple[Sample, Batch]:
        assert self.collector
        return self.collector.collect(may_retry)

    def abandon(self) -> int:
        return self.collector.abandon() if self.collector else 0

    def learn(self, batch: Batch, env_steps: int, lag: int, updates: int) -> dict[str, float]:
        return self.learner.learn(batch, env_steps, lag, updates)

    def score(self, episodes: int) -> dict[str, Any]:
        config = self.config
        network = self.learner.network_of(self.learner.scored_model)
        if self.plan.device.type == "cpu":  # as `rollout` plays, whatever kind of CPU this is
            plain = replace(network.compute, precision="float32", compiled=False, onednn=False)
            network = Network(network.model, network.spaces, plain)
        with process.random_state_kept():
            policy = Policy(self.plan.experiment, network, self.plan.rule)
            return policy.score(
                episodes, derive_seed(config.seed), config.env_threads, num_levels=0, start_level=0
            )[0]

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
        if not self.pulse.stuck:
            self._wait_for_device()
            self.network.compute.graphs.close()

    def _level_weights(self) -> Any:
        if (weights := self.learner.agent.level_weights) is None:
            return None
        count = self.config.env_config.get("num_levels") if len(self.plan.experiment.games) == 1 else 0
        if not count:
            raise Refused(
                f"run: {self.plan.experiment.run} chooses levels, which needs one Procgen game and a limited "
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

"""Where batches come from: the learner's own process, or Ray actors that are replaced if they die.

RLlib's EnvRunnerGroup is not used: it needs a running Ray even with no workers, and it restarts an
actor with its first seed, which would replay the same levels.
"""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from procgen_kit.errors import Failed
from procgen_kit.learning import pulse
from procgen_kit.learning.network import Network
from procgen_kit.training.networks import derive_seed
from procgen_kit.training.plan import Plan
from procgen_kit.training.rllib import ProcgenRunner
from procgen_kit.training.sampler import Sample

log = logging.getLogger(__name__)
MAX_DEATHS_IN_A_ROW = 3
START_SECONDS = 180
WAIT_SECONDS = 0.5


class LocalRunner:
    """Samples when asked to collect, with the learner's own weights."""

    def __init__(self, plan: Plan, network: Network, seed: int) -> None:
        (envs,) = plan.layout.envs
        self.runner = ProcgenRunner(plan.experiment.to_data(), plan.spaces, envs, seed, network)
        self.runner.make_env()
        self.rounds = plan.rounds
        self.request: dict[str, int] | None = None
        self.uncounted = 0  # game steps played for a batch that has not been collected

    def launch(self, version: int, allowance: int, cost: int) -> None:
        self.request = {"rounds": self.rounds, "allowance": allowance, "version": version}

    def collect(self, may_retry: Callable[[], bool]) -> list[Sample]:
        assert self.request and self.runner.sampler
        request, self.request, before = self.request, None, self.runner.sampler.steps
        try:
            return [self.runner.sample(**request)]
        except BaseException:
            self.uncounted = self.runner.sampler.steps - before
            raise

    def stop(self) -> None:
        self.runner.stop()


@dataclass
class _Slot:
    index: int
    envs: int
    actor: Any = None
    generation: int = 0
    deaths: int = 0
    allowance: int = 0
    cost: int = 0


class RemoteRunners:
    """Each runner always owes the same share of a batch, so nothing queues and nothing is dropped."""

    def __init__(self, plan: Plan, network: Network, seed: int) -> None:
        self.plan, self.network, self.seed = plan, network, seed
        self.slots = [_Slot(index, envs) for index, envs in enumerate(plan.layout.envs)]
        self.pending: dict[Any, _Slot] = {}
        self.uncounted = 0  # game steps asked for and not yet collected
        # Until a sample has been timed, allow for a runner as slow as ten steps a second.
        self.patience = START_SECONDS + plan.experiment.batch_game_steps / 10
        for slot in self.slots:
            self._start(slot)
            self.pending[slot.actor.serve.remote()] = slot
        self.request: dict[str, Any] = {}
        try:
            self.collect(lambda: True)
        except BaseException:
            self.stop()
            raise

    def launch(self, version: int, allowance: int, cost: int) -> None:
        weights = ray.put(self.network.get_weights())
        self.request = {"weights": weights, "rounds": self.plan.rounds, "version": version}
        self.uncounted, total = cost, sum(self.plan.layout.envs)
        for slot in self.slots:
            slot.allowance, slot.cost = allowance * slot.envs // total, cost * slot.envs // total
            self._ask(slot)

    def collect(self, may_retry: Callable[[], bool]) -> list[Sample]:
        """Sleeps until every share is in. A lost share's steps count as spent: they may be."""
        samples: dict[int, Sample] = {}
        lost, waited = 0, 0.0
        while self.pending:
            pulse.beat()
            ready, _ = ray.wait(list(self.pending), timeout=WAIT_SECONDS)
            waited = 0.0 if ready else waited + WAIT_SECONDS
            if waited > self.patience:
                raise Failed(
                    f"Training stalled: a runner has not answered for {waited:.0f} s. It is frozen, "
                    "or Ray cannot place it. See ray.log in the run's folder."
                )
            for reference in ready:
                slot = self.pending.pop(reference)
                try:
                    result = ray.get(reference)
                except ray.exceptions.RayError as error:
                    lost += slot.cost
                    self.uncounted += slot.cost
                    slot.allowance -= slot.cost
                    if may_retry() and self._replace(slot, error):
                        continue
                    result = Sample(None, 0)
                if isinstance(result, Failed):
                    raise result
                if result is not None:
                    samples[slot.index], slot.deaths = result, 0
        ordered = [samples[index] for index in sorted(samples)]
        if ordered:
            slowest = max(sample.env_seconds + sample.inference_seconds for sample in ordered)
            self.patience = 2 * self.plan.experiment.config.stall_timeout_s + 5 * slowest
            self.uncounted = lost
        return ordered

    def stop(self) -> None:
        if ray.is_initialized():
            for slot in self.slots:
                ray.kill(slot.actor)

    def _ask(self, slot: _Slot) -> None:
        allowance = {"allowance": slot.allowance} if self.request else {}
        self.pending[slot.actor.serve.remote(**self.request, **allowance)] = slot

    def _replace(self, slot: _Slot, error: Exception) -> bool:
        """Starts a new runner, and asks it for the lost share if the budget still covers that."""
        slot.deaths += 1
        if slot.deaths >= MAX_DEATHS_IN_A_ROW:
            raise Failed(
                f"Runner {slot.index} died {slot.deaths} times in a row. A crash in native code or "
                f"too little memory does that; see ray.log in the run's folder.\n{error}"
            )
        if slot.allowance < slot.cost:
            return False
        log.warning("Runner %d died, and is replaced.", slot.index)
        ray.kill(slot.actor)
        slot.generation += 1
        self.patience += START_SECONDS
        self._start(slot)
        self._ask(slot)
        return True

    def _start(self, slot: _Slot) -> None:
        gpu = self.plan.layout.num_gpus_per_worker
        environ = {}
        options: dict[str, Any]
        if self.plan.machine.cluster_cpus is None:
            # The layout has shared this machine out already. Asking Ray for nothing cannot wait.
            node = ray.get_runtime_context().get_node_id()
            options = {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}
            environ["CUDA_VISIBLE_DEVICES"] = self._gpu_of(slot) if gpu else ""
        else:
            # A replacement asks for nothing either: the node that it would have used may be gone.
            gpu = 0 if slot.generation else gpu
            options = {
                "num_cpus": 0 if slot.generation else 1,
                "num_gpus": gpu,
                "scheduling_strategy": "SPREAD",
            }
        seed = derive_seed(self.seed, slot.index, slot.generation)
        data = self.plan.experiment.to_data()
        actor: Any = ray.remote(ProcgenRunner).options(**options)
        slot.actor = actor.remote(data, self.plan.spaces, slot.envs, seed, gpu=gpu > 0, environ=environ)

    def _gpu_of(self, slot: _Slot) -> str:
        """Runners take turns on the GPUs after the learner's, or share it if it is the only one."""
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        devices = visible.split(",") if visible else [str(i) for i in range(int(self.plan.machine.gpus) or 1)]
        spare = devices[1:] or devices
        return spare[slot.index % len(spare)]

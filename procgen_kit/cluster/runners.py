"""Collects batches from Ray actors, and replaces those that die.

RLlib's EnvRunnerGroup is not used: it restarts an actor with its first seed, which would replay
the same levels, and importing RLlib would add seconds to the start of every runner.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray

from procgen_kit.acting.sampler import Request, Sample, derive_seed, joined
from procgen_kit.cluster.runner import Assignment, Runner, Share
from procgen_kit.cluster.session import RaySession, check_node, on_this_node, visible_gpus
from procgen_kit.learning.network import Network
from procgen_kit.learning.tensors import Batch, to_tensor
from procgen_kit.system import clock
from procgen_kit.system.errors import Failed
from procgen_kit.training.plan import Plan

log = logging.getLogger(__name__)
MAX_DEATHS_IN_A_ROW = 3
START_SECONDS = 180
WAIT_SECONDS = 0.5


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

    def __init__(
        self, plan: Plan, network: Network, seed: int, chooses_levels: bool, log_file: Path | None = None
    ) -> None:
        self.plan = plan
        self.network = network
        self.seed = seed
        self.chooses_levels = chooses_levels
        self.slots = [_Slot(index, envs) for index, envs in enumerate(plan.layout.envs)]
        self.pending: dict[Any, _Slot] = {}
        self.request: Request | None = None
        self.uncounted = 0  # game steps asked for and not yet collected
        # Until a sample has been timed, allow for a runner as slow as ten steps a second.
        self.patience = START_SECONDS + plan.experiment.batch_game_steps / 10
        self.session = RaySession(log_file)
        try:
            self.session.start(plan.store_bytes)
            for slot in self.slots:
                self._start(slot)
                self._ask(slot)
            self._gather(lambda: True)
        except BaseException:
            self.close()
            raise

    def launch(self, request: Request, cost: int) -> None:
        check_node()
        self.weights = ray.put(self.network.get_weights())
        self.request = request
        self.uncounted = cost
        total = sum(self.plan.layout.envs)
        for slot in self.slots:
            slot.allowance = request.allowance * slot.envs // total
            slot.cost = cost * slot.envs // total
            self._ask(slot)

    def collect(self, may_retry: Callable[[], bool]) -> tuple[Sample, Batch]:
        samples, parts = zip(*self._gather(may_retry), strict=True)
        slowest = max(sample.env_seconds + sample.inference_seconds for sample in samples)
        self.patience = 2 * self.plan.experiment.config.stall_timeout_s + 5 * slowest
        sample = joined(samples)
        compute = self.network.compute
        started = clock.now()
        keys = parts[0] if sample.is_whole else ()
        # The one copy out of Ray's store.
        batch = {key: to_tensor(*(part[key] for part in parts), device=compute.device) for key in keys}
        return replace(sample, transfer_seconds=clock.now() - started), batch

    def abandon(self) -> int:
        steps = self.uncounted
        self.uncounted = 0
        return steps

    def close(self) -> None:
        with self.session:
            for slot in self.slots:
                if slot.actor and ray.is_initialized() and not self.session.owns_node:
                    ray.kill(slot.actor)

    def _gather(self, may_retry: Callable[[], bool]) -> list[Share]:
        """Sleeps until every share is in. A lost share's steps count as spent: they may be."""
        shares: dict[int, Share] = {}
        lost = 0
        waited = 0.0
        while self.pending:
            self.network.compute.watchdog.beat()
            check_node()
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
                    check_node()
                    lost += slot.cost
                    self.uncounted += slot.cost
                    slot.allowance -= slot.cost
                    if may_retry() and self._replace(slot, error):
                        continue
                    result = Sample(False, 0), {}
                if isinstance(result, Failed):
                    raise result
                shares[slot.index] = result
                slot.deaths = 0
        self.uncounted = lost
        return [shares[index] for index in sorted(shares)]

    def _ask(self, slot: _Slot) -> None:
        work = (self.weights, replace(self.request, allowance=slot.allowance)) if self.request else ()
        self.pending[slot.actor.serve.remote(*work)] = slot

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
        if self.plan.machine.cluster is None:
            options = on_this_node()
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
        about = (self.plan.experiment.to_data(), self.plan.spaces, self.plan.rule is not None)
        assignment = Assignment(
            *about, self.chooses_levels, slot.envs, seed, gpu > 0, sum(self.plan.layout.envs[: slot.index])
        )
        slot.actor = ray.remote(Runner).options(**options).remote(assignment, environ)

    def _gpu_of(self, slot: _Slot) -> str:
        """Runners take turns on the GPUs after the learner's, or share it if it is the only one."""
        devices = visible_gpus(self.plan.machine)
        spare = devices[1:] or devices
        return spare[slot.index % len(spare)]

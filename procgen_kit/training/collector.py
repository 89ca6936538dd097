"""Where batches come from. `cluster/runners.py` has the other kind of collector."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from typing import Protocol

import torch

from procgen_kit.acting.sampler import Request, Sample, Sampler
from procgen_kit.learning.contract import build_model
from procgen_kit.learning.network import Network
from procgen_kit.learning.tensors import Batch, use_own_stream, use_threads
from procgen_kit.system.threads import Threads
from procgen_kit.training.plan import Plan

SETTLE_SECONDS = 1.0  # for a cancelled batch to end


class Collector(Protocol):
    def launch(self, request: Request, cost: int) -> None:
        """Begins a batch of about `cost` game steps, with the weights as they are now."""

    def collect(self, may_retry: Callable[[], bool]) -> tuple[Sample, Batch]:
        """Waits for it. Several learners each keep their own share, and return an empty batch."""

    def abandon(self) -> int:
        """The game steps of a batch that will never be collected."""

    def close(self) -> None: ...


class LocalCollector:
    """Plays in the learner's process: in turns with it, or on a thread and a CUDA stream beside it."""

    def __init__(
        self, plan: Plan, network: Network, seed: int, chooses_levels: bool, first_env: int = 0
    ) -> None:
        self.learning = self.acting = network
        self.device = network.compute.device
        self.watchdog = network.compute.watchdog
        self.thread: Threads | None = None
        if plan.layout.overlapped:
            with torch.random.fork_rng(devices=[]):
                model = build_model(plan.experiment.config.model, plan.spaces, self.device)
            compute = replace(network.compute, compiled=False, lanes=Threads(0, self.watchdog))
            self.acting = Network(model, plan.spaces, compute)
            self.thread = Threads(1, self.watchdog, self._prepare_thread)
        envs = plan.layout.envs[0]
        self.sampler = Sampler(plan.experiment, self.acting, plan.rule, envs, seed, chooses_levels, first_env)
        self.counted = 0
        self.playing: Future[tuple[Sample, Batch]] | None = None

    def launch(self, request: Request, cost: int) -> None:
        self.request = request
        if self.thread:
            self.acting.copy_weights(self.learning)
            copied = torch.cuda.current_stream().record_event() if self.device.type == "cuda" else None
            self.playing = self.thread.submit(partial(self._play_beside, request, copied))

    def collect(self, may_retry: Callable[[], bool]) -> tuple[Sample, Batch]:
        sample, batch = self.playing.result() if self.playing else self.sampler.sample(self.request)
        if self.playing and self.device.type == "cuda":
            for tensor in batch.values():  # or the actor could reuse it while it is read
                tensor.record_stream(torch.cuda.current_stream())
        self.counted = self.sampler.steps
        self.playing = None
        return sample, batch

    def abandon(self) -> int:
        if self.playing:
            wait([self.playing], SETTLE_SECONDS)
        played = self.sampler.steps - self.counted
        self.counted = self.sampler.steps
        return played

    def close(self) -> None:
        if self.playing:
            wait([self.playing], SETTLE_SECONDS)
        if self.thread:
            self.thread.close()
        if not self.watchdog.stuck and (self.playing is None or self.playing.done()):
            self.sampler.close()

    def _prepare_thread(self) -> None:
        use_threads(1)
        use_own_stream(self.device, urgent=True)  # the games wait for each of its small passes

    def _play_beside(self, request: Request, copied: torch.cuda.Event | None) -> tuple[Sample, Batch]:
        if copied is not None:
            copied.wait()
        sample = self.sampler.sample(request)
        if copied is not None:
            torch.cuda.current_stream().synchronize()
        return sample

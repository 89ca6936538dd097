"""A Ray actor that plays its share of each batch with a copy of the model."""

import ctypes
import os
import signal
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from procgen_kit.acting.actor import action_rule
from procgen_kit.acting.sampler import Request, Sample, Sampler
from procgen_kit.config.schema import Experiment
from procgen_kit.learning.contract import Spaces, build_model
from procgen_kit.learning.graphs import Graphs
from procgen_kit.learning.network import Compute, Network, Weights
from procgen_kit.learning.tensors import CPU, use_own_stream
from procgen_kit.system.errors import Failed, describe
from procgen_kit.system.machine import has_bfloat16
from procgen_kit.system.threads import START_SECONDS, Threads, Watchdog
from procgen_kit.training.process import keep_freed_memory

Share = tuple[Sample, dict[str, np.ndarray]]  # the batch travels as arrays, which Ray need not copy


@dataclass
class Assignment:
    experiment: dict[str, Any]
    spaces: Spaces
    own_actions: bool
    chooses_levels: bool
    num_envs: int
    seed: int
    gpu: bool
    first_env: int


class Runner:
    def __init__(self, assignment: Assignment, environ: dict[str, str]) -> None:
        os.environ.update(environ)
        set_parent_death_signal = 1  # so that even a stuck runner ends with its Ray node
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)
        keep_freed_memory()
        self.assignment = assignment
        self.watchdog = Watchdog()
        self.device = torch.device("cuda", 0) if assignment.gpu else CPU
        self.thread = Threads(1, self.watchdog, partial(use_own_stream, self.device))
        self.sampler: Sampler | None = None

    def serve(self, weights: Weights | None = None, request: Request | None = None) -> Share | Failed | None:
        """Gets ready, and plays any request. An error comes back as a value, its cause intact."""
        try:
            if self.sampler is None:
                self.sampler = self.watchdog.wait(
                    self.thread.submit(self._build), self._patience(START_SECONDS)
                )
            if weights is None or request is None:
                return None
            return self.watchdog.wait(
                self.thread.submit(partial(self._play, weights, request)), self._patience()
            )
        except (Exception, SystemExit) as error:
            return Failed(f"In a runner: {describe(error)}")

    def _patience(self, least: float = 0) -> float:
        (body,) = self.assignment.experiment.values()
        return float(max(least, body["config"]["stall_timeout_s"]))

    def _build(self) -> Sampler:
        job = self.assignment
        experiment = Experiment.stored(job.experiment, "experiment", job.own_actions)
        config: Any = experiment.config
        on_learners_kind = job.gpu == (config.num_gpus > 0) and (job.gpu or has_bfloat16())
        precision = config.precision if on_learners_kind else "float32"
        graphs = Graphs(job.gpu and config.cuda_graphs)
        compute = Compute(
            self.device,
            precision,
            graphs=graphs,
            watchdog=self.watchdog,
            chunk_size=config.fixed_chunk_size,
            onednn=not job.gpu,
        )
        model = build_model(config.model, job.spaces, self.device)
        network = Network.checked(model, job.spaces, compute, config.worker_threads)
        rule = action_rule(experiment) if job.own_actions else None
        return Sampler(experiment, network, rule, job.num_envs, job.seed, job.chooses_levels, job.first_env)

    def _play(self, weights: Weights, request: Request) -> Share:
        assert self.sampler
        self.sampler.network.set_weights(weights)
        sample, batch = self.sampler.sample(request)
        return sample, {key: tensor.cpu().numpy() for key, tensor in batch.items()}

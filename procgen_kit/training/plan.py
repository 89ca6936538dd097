"""Settles everything about a run that depends on the machine, before any of it starts."""

import math
import secrets
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from procgen_kit.acting.actor import Rule, action_rule
from procgen_kit.config.layout import Layout, choose_device_keys, choose_layout
from procgen_kit.config.schema import Experiment
from procgen_kit.envs.assembly import make_base, wrap
from procgen_kit.learning.agent import Agent
from procgen_kit.learning.contract import Spaces
from procgen_kit.learning.graphs import Graphs
from procgen_kit.learning.network import Compute
from procgen_kit.learning.tensors import CPU
from procgen_kit.system import checks
from procgen_kit.system.errors import Refused
from procgen_kit.system.machine import Machine, gigabytes
from procgen_kit.system.threads import START_SECONDS, Watchdog

COMPILE_SECONDS = 1200  # torch.compile gives no sign of life
PROCESS_BYTES = 400 * 2**20  # Python with torch and the games


@dataclass
class Plan:
    experiment: Experiment  # with no `auto` left
    layout: Layout
    machine: Machine
    spaces: Spaces  # of one wrapped env
    rule: Rule | None  # if the agent has its own way to choose actions
    notices: list[str]
    float32_fallback: bool = False  # the precision was `auto`, so a model that fails in it may run in float32

    def __str__(self) -> str:
        config = self.experiment.config
        used = {"CUDA graphs": config.cuda_graphs, "torch.compile": config.torch_compile}
        return ", ".join([str(self.layout), config.precision, *(name for name in used if used[name])])

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", 0) if self.layout.num_gpus else CPU

    @property
    def learns_here(self) -> bool:
        """Whether the kit's own learner runs in this process."""
        return self.layout.num_learners == 1 and not self.is_rllibs

    @property
    def is_rllibs(self) -> bool:
        return hasattr(self.experiment.agent_class(), "rllib_algorithm")

    @property
    def needs_ray(self) -> bool:
        return self.layout.num_workers > 0 or not self.learns_here

    @property
    def stall_seconds(self) -> float:
        config = self.experiment.config
        return max(config.stall_timeout_s, COMPILE_SECONDS if config.torch_compile else 0)

    def compute(self, watchdog: Watchdog) -> Compute:
        config: Any = self.experiment.config
        graphs = Graphs(config.cuda_graphs)
        return Compute(
            self.device,
            config.precision,
            config.torch_compile,
            graphs,
            watchdog,
            config.fixed_chunk_size,
            self.layout.num_learners,
            onednn=self.device == CPU,
            float32_fallback=self.float32_fallback,
        )

    def warnings(self, run: Path) -> list[str]:
        """From the checks of the machine that cost nothing."""
        needed = 200 * 2**20 + ((self.experiment.keep_checkpoints_num or 5) + 1) * self.buffer_bytes
        findings = [checks.pins(), checks.openmp(), checks.gpu(), checks.disk(run, needed)]
        if self.layout.num_workers:
            findings.append(checks.shared_memory(self.store_bytes))
        return [f"{found.message} {found.fix}" for found in findings if found.status != "ok"]

    @property
    def rounds(self) -> int:
        """Unrolls that each env adds to a batch."""
        config = self.experiment.config
        return config.train_batch_size // config.rollout_fragment_length // sum(self.layout.envs)

    @property
    def frame_bytes(self) -> int:
        return int(math.prod(self.spaces[0].shape) * self.spaces[0].dtype.itemsize)

    @property
    def batch_bytes(self) -> int:
        return self.experiment.config.train_batch_size * self.frame_bytes

    @property
    def store_bytes(self) -> int:
        """The size of Ray's object store: room for the batches under way, and for weights."""
        batches = 3 if self.learns_here else 8 if self.is_rllibs else 0
        return batches * self.batch_bytes + 200 * 2**20

    @property
    def buffer_bytes(self) -> int:
        return int(self.experiment.agent_class().stored_frames(self.experiment.config) * self.frame_bytes)

    @property
    def memory_needed(self) -> int:
        """With workers, a batch is in their buffers, twice in the object store, and in the learner."""
        workers = self.layout.num_workers
        config = self.experiment.config
        minibatch = config.minibatch_size * self.frame_bytes if config.sgd_minibatch_size else 0
        frames = self.batch_bytes * (4 if workers else 1) + minibatch + self.buffer_bytes
        others = workers if self.learns_here else self.layout.num_learners
        if self.machine.cluster is not None:
            return PROCESS_BYTES + (frames if self.learns_here else 0)
        return frames + PROCESS_BYTES * (1 + others)


def _for_rllib(layout: Layout, notices: list[str]) -> Layout:
    """RLlib gives every runner as many envs, and decides by itself when they play."""
    total = sum(layout.envs)
    runners = max(count for count in range(1, len(layout.envs) + 1) if total % count == 0)
    if runners < layout.num_workers:
        notices.append(
            f"Using {runners} worker(s), not {layout.num_workers}: RLlib needs equal shares of the envs."
        )
    return replace(
        layout,
        num_workers=min(runners, layout.num_workers),
        num_envs_per_worker=total // runners,
        num_gpus_per_worker=0,
        env_threads=1,
        envs=(total // runners,) * runners,
        overlapped=False,
    )


def make_plan(experiment: Experiment, machine: Machine) -> Plan:
    layout, notices = choose_layout(experiment.config, machine)
    device_keys = choose_device_keys(experiment, machine, layout.num_gpus > 0)
    if hasattr(experiment.agent_class(), "rllib_algorithm"):
        layout = _for_rllib(layout, notices)
        device_keys |= {"precision": "float32", "cuda_graphs": False, "torch_compile": False}
    resolved = experiment.with_config(**layout.keys, **device_keys)
    config = resolved.config
    if config.seed is None:
        config.seed = secrets.randbelow(2**31)

    def find_spaces() -> Spaces:
        with closing(wrap(make_base(resolved, 1, 0), config.wrappers, resolved.games)) as envs:
            return envs.single_observation_space, envs.single_action_space

    spaces = Watchdog().run(find_spaces, max(config.stall_timeout_s, START_SECONDS))
    rule = action_rule(resolved) if resolved.agent_class().action_logits is not Agent.action_logits else None
    plan = Plan(resolved, layout, machine, spaces, rule, notices, experiment.config.precision == "auto")
    if (games := len(resolved.games)) > (envs := sum(layout.envs)):
        raise Refused(
            f"config.env_config.env_name: {games} games need as many envs, and there are {envs}. Use a "
            f"train_batch_size of {games * config.rollout_fragment_length} or more, "
            "and num_envs_per_worker: auto."
        )
    if games and envs % games:
        notices.append(
            f"The {envs} envs do not divide among {games} games: the first {envs % games} get one more."
        )
    if plan.buffer_bytes and not plan.learns_here:
        raise Refused(
            f"config.num_learners: {', '.join(experiment.agents)} keeps a buffer, which would be split over "
            "the learners, and a checkpoint holds one learner's state. Use `num_learners: 1`."
        )
    if plan.memory_needed > machine.memory:
        buffer = f" and the agent's buffer of {gigabytes(plan.buffer_bytes)}" if plan.buffer_bytes else ""
        raise Refused(
            f"config.train_batch_size: with batches of {config.train_batch_size} steps{buffer}, this "
            f"run needs about {gigabytes(plan.memory_needed)} of memory, and there is "
            f"{gigabytes(machine.memory)}. Use a smaller batch or buffer, fewer stacked frames, or "
            "fewer workers."
        )
    return plan

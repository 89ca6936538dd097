"""Settles everything about a run that depends on the machine, before any of it starts."""

import math
import secrets
from dataclasses import dataclass, replace
from typing import Any

from procgen_kit import project
from procgen_kit.envs.stack import make_base, wrap
from procgen_kit.errors import Refused
from procgen_kit.experiment import layout as layouts
from procgen_kit.experiment.schema import Experiment
from procgen_kit.machine import Machine, gigabytes
from procgen_kit.training.watchdog import watchdog

PROCESS_BYTES = 400 * 2**20  # Python with torch and RLlib


@dataclass
class Plan:
    experiment: Experiment  # with no `auto` left
    layout: layouts.Layout
    machine: Machine
    spaces: tuple[Any, Any]  # of one wrapped env
    agent_class: Any
    notices: list[str]

    @property
    def overlapped(self) -> bool:
        """Whether runners sample the next batch during an update."""
        return bool(self.layout.num_workers and self.experiment.config.max_policy_lag)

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
        return 3 * self.batch_bytes + 200 * 2**20

    @property
    def buffer_bytes(self) -> int:
        return int(self.agent_class.stored_frames(self.experiment.config) * self.frame_bytes)

    @property
    def memory_needed(self) -> int:
        """With workers, a batch is in their buffers, twice in the object store, and in the learner."""
        workers, config = self.layout.num_workers, self.experiment.config
        minibatch = config.minibatch_size * self.frame_bytes if config.sgd_minibatch_size else 0
        frames = self.batch_bytes * (4 if workers else 1) + minibatch + self.buffer_bytes
        return frames + PROCESS_BYTES * (1 + (workers if self.machine.cluster_cpus is None else 0))


def make_plan(experiment: Experiment, machine: Machine) -> Plan:
    layout, notices = layouts.plan(experiment.config, machine)
    config = layout.apply(experiment.config)
    if config.seed is None:
        config.seed = secrets.randbelow(2**31)
    resolved = replace(experiment, config=config)
    resolved.name = experiment.name
    with watchdog(config, starting=True):
        envs = wrap(make_base(resolved, 1, 0), config.wrappers)
    spaces = (envs.single_observation_space, envs.single_action_space)
    envs.close()
    agent_class = project.import_target(project.agent_target(experiment.run, project.code_roots()))
    plan = Plan(resolved, layout, machine, spaces, agent_class, notices)
    if plan.memory_needed > machine.memory:
        buffer = f" and the agent's buffer of {gigabytes(plan.buffer_bytes)}" if plan.buffer_bytes else ""
        raise Refused(
            f"config.train_batch_size: with batches of {config.train_batch_size} steps{buffer}, this "
            f"run needs about {gigabytes(plan.memory_needed)} of memory, and there is "
            f"{gigabytes(machine.memory)}. Use a smaller batch or buffer, fewer stacked frames, or "
            "fewer workers."
        )
    return plan

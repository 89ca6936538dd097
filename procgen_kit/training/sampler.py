"""Plays the games and records unrolls. It knows nothing of Ray."""

import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from procgen_kit.envs.stack import make_base, wrap
from procgen_kit.envs.wrappers import Step
from procgen_kit.experiment.layout import split
from procgen_kit.experiment.schema import Experiment
from procgen_kit.learning import pulse
from procgen_kit.learning.network import Network, sample_actions
from procgen_kit.training.networks import derive_seed

MIN_ENVS_PER_LANE = 4


@dataclass
class Sample:
    """One runner's part of a batch. `arrays` is None if the budget ran out, or it was lost."""

    arrays: dict[str, np.ndarray] | None
    game_steps: int
    version: int = 0  # of the weights that played it
    returns: list[float] = field(default_factory=list)  # of finished episodes, from raw rewards
    env_seconds: float = 0.0
    inference_seconds: float = 0.0


class _OutOfSteps(BaseException):
    pass


class _Meter(VectorWrapper):
    """Lies beneath all wrappers, where it counts true steps and rewards, and enforces the budget."""

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        self.steps, self.limit = 0, float("inf")
        self.returns: list[float] = []
        self.running = np.zeros(env.num_envs)

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self.running[:] = 0
        return self.env.reset(**kwargs)

    def step(self, actions: Any) -> Step:
        if self.steps + self.num_envs > self.limit:
            raise _OutOfSteps
        pulse.beat()
        self.steps += self.num_envs
        result = _, rewards, terminated, truncated, _ = self.env.step(actions)
        self.running += rewards
        if (ended := terminated | truncated).any():
            self.returns += self.running[ended].tolist()
            self.running[ended] = 0
        return result


class _Group:
    """The envs that one lane plays."""

    def __init__(self, experiment: Experiment, first: int, size: int, seed: int, threads: int) -> None:
        self.first, self.size, self.gamma = first, size, experiment.config.gamma
        self.meter = _Meter(make_base(experiment, size, derive_seed(seed, 0), threads))
        self.envs = wrap(self.meter, experiment.config.wrappers)
        self.rng = np.random.default_rng(derive_seed(seed, 1))
        self.obs: Any = None
        self.discounted = np.zeros(size, np.float32)
        self.env_seconds = self.inference_seconds = 0.0

    def unroll(self, network: Network, out: dict[str, np.ndarray]) -> None:
        if self.obs is None:
            self.obs, _ = self.envs.reset()
        for t in range(out["actions"].shape[1]):
            started = time.perf_counter()
            out["obs"][:, t] = self.obs
            logits, out["values"][:, t] = network.infer(self.obs)
            actions = sample_actions(logits, self.rng)
            out["logits"][:, t], out["actions"][:, t] = logits, actions
            acted = time.perf_counter()
            self.obs, rewards, terminated, truncated, _ = self.envs.step(actions)
            ended = terminated | truncated
            self.discounted = self.gamma * self.discounted + rewards
            out["rewards"][:, t], out["dones"][:, t] = rewards, ended
            out["discounted_returns"][:, t] = self.discounted
            self.discounted[ended] = 0
            self.inference_seconds += acted - started
            self.env_seconds += time.perf_counter() - acted
        out["last_obs"][:] = self.obs
        out["last_value"][:] = network.infer(self.obs)[1]


class Sampler:
    def __init__(
        self, experiment: Experiment, network: Network, num_envs: int, seed: int, env_threads: int
    ) -> None:
        self.network, self.num_envs = network, num_envs
        self.length = experiment.config.rollout_fragment_length
        sizes = split(num_envs, max(1, min(network.lanes, num_envs // MIN_ENVS_PER_LANE)))
        self.groups = [
            _Group(experiment, sum(sizes[:index]), size, derive_seed(seed, index), env_threads)
            for index, size in enumerate(sizes)
        ]

    @property
    def steps(self) -> int:
        return sum(group.meter.steps for group in self.groups)

    def sample(self, rounds: int, allowance: int) -> Sample:
        """`rounds` unrolls from every env, in at most `allowance` game steps."""
        arrays, before = self._allocate(rounds * self.num_envs), self.steps

        def play(group: _Group) -> bool:
            group.env_seconds = group.inference_seconds = 0.0
            group.meter.returns = []
            group.meter.limit = group.meter.steps + allowance * group.size // self.num_envs
            try:
                for start in range(group.first, rounds * self.num_envs, self.num_envs):
                    rows = slice(start, start + group.size)
                    group.unroll(self.network, {key: array[rows] for key, array in arrays.items()})
            except _OutOfSteps:
                return False
            return True

        complete = list(self.network.map(play, self.groups))
        return Sample(
            arrays if all(complete) else None,
            self.steps - before,
            returns=[value for group in self.groups for value in group.meter.returns],
            env_seconds=float(np.mean([group.env_seconds for group in self.groups])),
            inference_seconds=float(np.mean([group.inference_seconds for group in self.groups])),
        )

    def close(self) -> None:
        for group in self.groups:
            group.envs.close()

    def _allocate(self, unrolls: int) -> dict[str, np.ndarray]:
        frame: Any = self.groups[0].envs.single_observation_space
        actions: Any = self.groups[0].envs.single_action_space
        steps = (unrolls, self.length)
        return {
            "obs": np.empty((*steps, *frame.shape), frame.dtype),
            "actions": np.empty(steps, np.int64),
            "rewards": np.empty(steps, np.float32),
            "dones": np.empty(steps, bool),
            "logits": np.empty((*steps, int(actions.n)), np.float32),
            "values": np.empty(steps, np.float32),
            "discounted_returns": np.empty(steps, np.float32),
            "last_obs": np.empty((unrolls, *frame.shape), frame.dtype),
            "last_value": np.empty(unrolls, np.float32),
        }

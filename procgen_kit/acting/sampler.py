"""Makes one process's part of a training batch, with an actor on each lane."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from procgen_kit.acting.actor import Actor, Rule
from procgen_kit.config.layout import split
from procgen_kit.config.schema import Experiment
from procgen_kit.envs.assembly import make_base, wrap
from procgen_kit.envs.levels import ChosenLevels
from procgen_kit.envs.wrappers import Step
from procgen_kit.learning.network import Network
from procgen_kit.learning.tensors import Allocator, Batch, to_tensor
from procgen_kit.system.threads import Pulse

MIN_ENVS_PER_LANE = 4
Episode = tuple[float, int, int]  # its raw return, its length in game steps, and its game's index


def derive_seed(*parts: int) -> int:
    """A seed for one role in one stretch of a run, independent of every other."""
    return int(np.random.SeedSequence([len(parts), *parts]).generate_state(1)[0])


@dataclass
class Request:
    rounds: int  # unrolls from every env
    allowance: int  # the most game steps that it may cost
    env_steps: int = 0  # played before it
    level_weights: np.ndarray | None = None


@dataclass
class Sample:
    """What is known of a batch, apart from its tensors."""

    is_whole: bool  # not if the budget ran out first, or a part of it was lost
    game_steps: int
    episodes: list[Episode] = field(default_factory=list)
    env_seconds: float = 0.0
    inference_seconds: float = 0.0
    transfer_seconds: float = 0.0
    unfinished_return: float = 0.0  # the mean of the episodes under way


def joined(shares: Sequence[Sample]) -> Sample:
    """Of parts that were played side by side."""
    return Sample(
        all(share.is_whole for share in shares),
        sum(share.game_steps for share in shares),
        [episode for share in shares for episode in share.episodes],
        fmean(share.env_seconds for share in shares),
        fmean(share.inference_seconds for share in shares),
        unfinished_return=fmean(share.unfinished_return for share in shares),
    )


class _OutOfSteps(BaseException):
    pass


class _Meter(VectorWrapper):
    """Lies beneath all wrappers, where it counts true steps and rewards, and enforces the budget."""

    def __init__(self, env: VectorEnv, pulse: Pulse, games: np.ndarray) -> None:
        super().__init__(env)
        self.games = games  # the index of each env's
        self.pulse = pulse
        self.steps = 0
        self.limit = float("inf")
        self.episodes: list[Episode] = []
        self.running = np.zeros(env.num_envs)
        self.lengths = np.zeros(env.num_envs, int)
        self.levels = np.full(env.num_envs, -1)

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self.running[:] = self.lengths[:] = 0
        obs, info = self.env.reset(**kwargs)
        self.levels[:] = info.get("level_seed", -1)
        return obs, info

    def step(self, actions: Any) -> Step:
        if self.steps + self.num_envs > self.limit:
            raise _OutOfSteps
        self.pulse.beat()
        self.steps += self.num_envs
        result = _, rewards, terminated, truncated, info = self.env.step(actions)
        self.running += rewards
        self.lengths += 1
        self.levels[:] = info.get("level_seed", -1)
        if (ended := terminated | truncated).any():
            self.episodes += zip(
                *(each[ended].tolist() for each in (self.running, self.lengths, self.games)), strict=True
            )
            self.running[ended] = self.lengths[ended] = 0
        return result


@dataclass
class _Group:
    """The envs that one lane plays."""

    first: int
    meter: _Meter
    actor: Actor
    discounted: np.ndarray  # each env's discounted return so far, by which rewards are normalised


class Sampler:
    def __init__(
        self,
        experiment: Experiment,
        network: Network,
        rule: Rule | None,
        num_envs: int,
        seed: int,
        chooses_levels: bool = False,
        first_env: int = 0,
    ) -> None:
        """`first_env` counts the envs of the run's other processes before these, for dealing out games."""
        config: Any = experiment.config
        self.config = config
        self.network = network
        self.num_envs = num_envs
        self.allocators: dict[str, Allocator] = defaultdict(lambda: Allocator(network.compute.device))
        self.groups: list[_Group] = []
        sizes = split(num_envs, max(1, min(network.compute.lanes.width, num_envs // MIN_ENVS_PER_LANE)))
        for index, size in enumerate(sizes):
            env_seed, action_seed = (derive_seed(derive_seed(seed, index), role) for role in (0, 1))
            first = sum(sizes[:index])
            names = experiment.games
            games = np.arange(first_env + first, first_env + first + size) % max(1, len(names))
            if chooses_levels:
                envs: VectorEnv = ChosenLevels(self.config.env_config, size, env_seed)
            else:
                dealt = {"env_name": names[games[0] :] + names[: games[0]]} if names else {}
                envs = make_base(experiment, size, env_seed, config.env_threads, **dealt)
            meter = _Meter(envs, network.compute.pulse, games)
            actor = Actor(network, rule, action_seed).attach(wrap(meter, config.wrappers, names))
            self.groups.append(_Group(first, meter, actor, np.zeros(size, np.float32)))

    @property
    def steps(self) -> int:
        return sum(group.meter.steps for group in self.groups)

    def sample(self, request: Request) -> tuple[Sample, Batch]:
        """An agent may keep the batch's tensors: no later batch overwrites one that is still in use."""
        compute = self.network.compute
        unrolls = request.rounds * self.num_envs
        batch, played = self._allocate(unrolls)

        def play(group: _Group) -> Sample:
            started = compute.pulse.now()
            meter = group.meter
            actor = group.actor
            meter.episodes = []
            actor.env_seconds = 0.0
            before = meter.steps
            is_whole = True
            meter.limit = meter.steps + request.allowance * meter.num_envs // self.num_envs
            if isinstance(meter.env, ChosenLevels):
                meter.env.weights = request.level_weights
            actor.env_steps.fill_(request.env_steps)
            try:
                for start in range(group.first, unrolls, self.num_envs):
                    rows = slice(start, start + meter.num_envs)
                    told = {key: array[rows] for key, array in played.items()}
                    actor.unroll(
                        {key: tensor[rows] for key, tensor in batch.items()}, told, lambda: meter.levels
                    )
                    told["games"][:] = meter.games[:, None]
                    self._discount(group, told)
            except _OutOfSteps:
                is_whole = False
            inference_seconds = compute.pulse.now() - started - actor.env_seconds
            seconds = (actor.env_seconds, inference_seconds, 0.0)
            return Sample(is_whole, meter.steps - before, meter.episodes, *seconds, meter.running.mean())

        with self.network.unchanged():
            sample = joined(list(compute.lanes.map(play, self.groups)))
        return sample, batch | {key: to_tensor(array, device=compute.device) for key, array in played.items()}

    def close(self) -> None:
        for group in self.groups:
            group.actor.envs.close()

    def _discount(self, group: _Group, told: dict[str, np.ndarray]) -> None:
        gamma = self.config.gamma if (own := self.config.normalize_rewards_gamma) is None else own
        for t, (rewards, ended) in enumerate(zip(told["rewards"].T, told["dones"].T, strict=True)):
            told["discounted_returns"][:, t] = gamma * group.discounted + rewards
            group.discounted = told["discounted_returns"][:, t] * ~ended

    def _allocate(self, unrolls: int) -> tuple[Batch, dict[str, np.ndarray]]:
        (frame, actions) = self.network.spaces
        steps = (unrolls, self.config.rollout_fragment_length)
        tables: dict[str, tuple[tuple[int, ...], Any]] = {
            "obs": ((*steps, *frame.shape), frame.dtype),
            "actions": (steps, np.int64),
            "logits": ((*steps, int(actions.n)), np.float32),
            "values": (steps, np.float32),
            "last_obs": ((unrolls, *frame.shape), frame.dtype),
            "last_value": ((unrolls,), np.float32),
        }
        if (size := self.network.memory_size) is not None:
            tables |= {"memory": ((unrolls, size), np.float32), "last_reward": ((unrolls, 1), np.float32)}
            tables |= {"starts": (steps, bool), "prev_actions": (steps, np.int64)}
            tables["prev_rewards"] = (steps, np.float32)
        told: dict[str, Any] = {"rewards": np.float32, "dones": bool, "discounted_returns": np.float32}
        told |= {"levels": np.int64, "games": np.int64}
        return (
            {key: self.allocators[key].empty(shape, dtype) for key, (shape, dtype) in tables.items()},
            {key: np.empty(steps, dtype) for key, dtype in told.items()},
        )

"""Makes one process's part of a training batch, with an actor on each lane."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from procgen_kit.acting.actor import Actor, Rule
from procgen_kit.acting.meter import Episode, Meter, OutOfSteps
from procgen_kit.config.layout import split
from procgen_kit.config.schema import Experiment
from procgen_kit.envs.assembly import make_base, wrap
from procgen_kit.envs.levels import ChosenLevels
from procgen_kit.envs.reflection import Reflected
from procgen_kit.envs.state import WrapperState, load_state, state_of
from procgen_kit.learning.network import Network
from procgen_kit.learning.tensors import Allocator, Batch, to_tensor
from procgen_kit.system import clock

MIN_ENVS_PER_LANE = 4


def derive_seed(*parts: int) -> int:
    """A seed for one role in one stretch of a run, independent of every other."""
    return int(np.random.SeedSequence([len(parts), *parts]).generate_state(1)[0])


@dataclass
class Request:
    rounds: int  # unrolls from every env
    allowance: int  # the most game steps that it may cost
    env_steps: int = 0  # played before it
    level_weights: np.ndarray | None = None
    time_share: float = 0.0  # of the run's time limit, that is spent
    wrapper_state: WrapperState = field(default_factory=dict)  # for envs that have not played yet


@dataclass
class Sample:
    """What is known of a batch, apart from its tensors."""

    is_whole: bool  # not if the budget ran out first, or a part of it was lost
    game_steps: int
    episodes: list[Episode] = field(default_factory=list)
    env_seconds: float = 0.0
    inference_seconds: float = 0.0
    transfer_seconds: float = 0.0
    learning_seconds: float = 0.0  # if it was learnt from as it was played
    unfinished_return: float = 0.0  # the mean of the episodes under way
    wrapper_state: WrapperState = field(default_factory=dict)  # of the first set of envs


def joined(shares: Sequence[Sample]) -> Sample:
    """Of parts that were played side by side."""
    return Sample(
        all(share.is_whole for share in shares),
        sum(share.game_steps for share in shares),
        [episode for share in shares for episode in share.episodes],
        fmean(share.env_seconds for share in shares),
        fmean(share.inference_seconds for share in shares),
        unfinished_return=fmean(share.unfinished_return for share in shares),
        wrapper_state=shares[0].wrapper_state,
    )


@dataclass
class _Group:
    """The envs that one lane plays."""

    first: int
    meter: Meter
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
        self.may_truncate = not experiment.games
        self.allocators: dict[str, Allocator] = defaultdict(lambda: Allocator(network.compute.device))
        self.groups: list[_Group] = []
        sizes = split(num_envs, max(1, min(network.compute.lanes.width, num_envs // MIN_ENVS_PER_LANE)))
        for index, size in enumerate(sizes):
            own_seed = derive_seed(seed, index)
            env_seed, action_seed, view_seed = (derive_seed(own_seed, role) for role in range(3))
            first = sum(sizes[:index])
            names = experiment.games
            games = np.arange(first_env + first, first_env + first + size) % max(1, len(names))
            if chooses_levels:
                envs: VectorEnv = ChosenLevels(self.config.env_config, size, env_seed)
            else:
                dealt = {"env_name": names[games[0] :] + names[: games[0]]} if names else {}
                envs = make_base(experiment, size, env_seed, config.env_threads, **dealt)
            envs = meter = Meter(envs, network.compute.watchdog, games)
            if config.reflect_episodes:
                envs = Reflected(meter, [names[game] for game in games], view_seed)
            actor = Actor(network, rule, action_seed).attach(wrap(envs, config.wrappers, names))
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
            started = clock.now()
            meter = group.meter
            actor = group.actor
            before = meter.steps
            self._prepare(group, request)
            is_whole = True
            try:
                for start in range(group.first, unrolls, self.num_envs):
                    rows = slice(start, start + meter.num_envs)
                    own = {key: array[rows] for key, array in played.items()}
                    actor.unroll(
                        {key: tensor[rows] for key, tensor in batch.items()}, own, lambda: meter.levels
                    )
                    own["games"][:] = meter.games[:, None]
                    self._discount(group, own)
            except OutOfSteps:
                is_whole = False
            return Sample(
                is_whole,
                meter.steps - before,
                meter.episodes,
                env_seconds=actor.env_seconds,
                inference_seconds=clock.now() - started - actor.env_seconds,
                unfinished_return=meter.running.mean(),
                wrapper_state=state_of(actor.envs),
            )

        with self.network.unchanged():
            sample = joined(list(compute.lanes.map(play, self.groups)))
        return sample, batch | {key: to_tensor(array, device=compute.device) for key, array in played.items()}

    def close(self) -> None:
        for group in self.groups:
            group.actor.envs.close()

    def _prepare(self, group: _Group, request: Request) -> None:
        meter = group.meter
        if not meter.steps:
            load_state(group.actor.envs, request.wrapper_state)
        meter.episodes = []
        meter.limit = meter.steps + request.allowance * meter.num_envs // self.num_envs
        if isinstance(meter.env, ChosenLevels):
            meter.env.weights = request.level_weights
        group.actor.env_seconds = 0.0
        group.actor.env_steps.fill_(request.env_steps)

    def _discount(self, group: _Group, played: dict[str, np.ndarray]) -> None:
        gamma = self.config.gamma if (own := self.config.normalize_rewards_gamma) is None else own
        for t, (rewards, ended) in enumerate(zip(played["rewards"].T, played["dones"].T, strict=True)):
            played["discounted_returns"][:, t] = gamma * group.discounted + rewards
            group.discounted = played["discounted_returns"][:, t] * ~ended
        # An end that is reported late comes with a step that is no part of the episode, and takes no time.
        if self.may_truncate and not group.meter.metadata["ends_late"]:
            played["final_discounts"] *= self.config.gamma

    def _allocate(self, unrolls: int) -> tuple[Batch, dict[str, np.ndarray]]:
        frame, actions = self.network.spaces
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
        played: dict[str, Any] = {"rewards": np.float32, "dones": bool, "discounted_returns": np.float32}
        played |= {"levels": np.int64, "games": np.int64}
        if self.may_truncate:
            tables |= {"final_obs": tables["obs"], "final_values": tables["values"]}
            played["final_discounts"] = np.float32
        return (
            {key: self.allocators[key].empty(shape, dtype) for key, (shape, dtype) in tables.items()},
            {key: np.empty(steps, dtype) for key, dtype in played.items()},
        )

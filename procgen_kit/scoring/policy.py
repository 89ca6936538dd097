"""A trained policy, loaded without Ray, a GPU or pickle."""

import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv

from procgen_kit.acting.actor import Actor, Rule, Watcher, action_rule, checked_actions
from procgen_kit.config.games import action_name
from procgen_kit.config.schema import Experiment
from procgen_kit.envs.assembly import make_base, wrap
from procgen_kit.envs.state import WrapperState, load_state
from procgen_kit.learning.contract import build_model
from procgen_kit.learning.network import Compute, Network
from procgen_kit.learning.tensors import CPU, Batch, threads_at_most, to_tensor
from procgen_kit.runs.checkpoint import Checkpoint, find
from procgen_kit.scoring.following import Followed
from procgen_kit.system.machine import usable_cpus, usable_gpus
from procgen_kit.system.threads import Watchdog


class Policy:
    checkpoint: Path

    def __init__(
        self,
        experiment: Experiment,
        network: Network,
        rule: Rule | None,
        wrapper_state: WrapperState,
        seed: int = 0,
    ) -> None:
        self.wrapper_state = wrapper_state
        self.experiment = experiment
        self.network = network
        self.rule = rule
        self.trained = experiment  # it gives the actions their meaning, also if it is scored on another game
        self.model = network.model
        self._cpus = usable_cpus()
        self._actor = self._new_actor(seed)
        self._followed: weakref.WeakSet[Followed] = weakref.WeakSet()

    @classmethod
    def of(cls, saved: Checkpoint, watchdog: Watchdog, seed: int = 0, threads: int | None = None) -> "Policy":
        """It runs in float32, wherever it trained. Without `threads`, it runs on the caller's own."""
        device = torch.device("cuda", 0) if usable_gpus() else CPU
        experiment = saved.with_code()
        with torch.random.fork_rng(devices=[]), threads_at_most(threads or usable_cpus()):
            model = build_model(experiment.config.model, saved.spaces, device, experiment.load)
            network = Network.checked(model, saved.spaces, Compute(device, watchdog=watchdog))
            saved.tensors(training=False).load_model(model)
        if threads:
            network = Network.checked(model, saved.spaces, network.compute, threads)
        rule = action_rule(experiment) if saved.own_actions else None
        policy = cls(experiment, network, rule, saved.wrapper_state, seed)
        policy.checkpoint = saved.path
        return policy

    @property
    def action_names(self) -> list[str]:
        count = int(self.network.spaces[1].n)
        actions = self.trained.game_actions(count)
        if not actions:
            return [f"action {index}" for index in range(count)]
        return [action_name(self.experiment.games, action) for action in actions]

    def make_envs(self, num_envs: int, seed: int) -> VectorEnv:
        """Envs like those that it trained on, with their wrappers."""
        return self.wrap(make_base(self.experiment, num_envs, seed, self._cpus))

    def wrap(self, envs: VectorEnv) -> VectorEnv:
        """Applies the wrappers that the policy was trained with. A recurrent policy follows these envs."""
        wrapped = self.with_wrappers(envs)
        if self.network.memory_size is None:
            return wrapped
        followed = Followed(wrapped, self._actor)
        self._followed.add(followed)
        return followed

    def logits(self, obs: np.ndarray) -> np.ndarray:
        return self._look(obs)["logits"].cpu().numpy()

    def values(self, obs: np.ndarray) -> np.ndarray:
        return self._look(obs)["values"].cpu().numpy()

    def act(self, obs: np.ndarray) -> np.ndarray:
        """An action for each wrapped env."""
        with threads_at_most(self._cpus):
            return checked_actions(self._actor.choose(self._frames(obs), self._actor.noise(len(obs))))

    def play(self, envs: Any, seed: int, watch: Watcher | None = None) -> None:
        """Acts until `envs.playing` says that every env has filled its quota."""
        self._new_actor(seed).attach(self.with_wrappers(envs)).play(lambda: envs.playing, watch)

    def with_wrappers(self, envs: VectorEnv) -> VectorEnv:
        wrapped = wrap(envs, self.experiment.config.wrappers, self.trained.games, self.trained.load)
        load_state(wrapped, self.wrapper_state)
        return wrapped

    def _new_actor(self, seed: int) -> Actor:
        return Actor(self.network, self.rule, seed, self.experiment.config.evaluation_temperature)

    def _look(self, obs: np.ndarray) -> Batch:
        with threads_at_most(self._cpus):
            return self._actor.look(frames := self._frames(obs), torch.zeros((), device=frames.device))

    def _frames(self, obs: np.ndarray) -> torch.Tensor:
        """It also gives the actor the memory that belongs to them."""
        source = getattr(obs, "source", None)
        obs = np.asarray(obs)
        shape = self.network.spaces[0].shape
        if obs.shape[1:] != shape:
            raise ValueError(
                f"The policy takes a batch of {shape} frames, not an array of {obs.shape}. "
                "Take them from policy.wrap(envs)."
            )
        if self.network.memory_size is not None:
            self._actor.past = self._envs_behind(source, len(obs)).past
        return to_tensor(obs, device=self.network.compute.device)

    def _envs_behind(self, source: Followed | None, count: int) -> Followed:
        """Those that returned the frames. Frames that do not say are of the only envs that it follows."""
        candidates = (
            [source] if source in self._followed else [each for each in self._followed if not each.closed]
        )
        if len(candidates) > 1:
            raise ValueError(
                "This recurrent policy follows several sets of envs, and cannot tell whose frames these are. "
                "Pass the array that reset() or step() returned, or load a policy for each set."
            )
        envs = candidates[0] if candidates else None
        if envs is None or not envs.past or envs.num_envs != count:
            raise ValueError(
                "A recurrent policy must know where episodes start. Give it all the frames of the envs "
                "that policy.wrap(envs) returns, after their reset()."
            )
        return envs


def load_policy(path: str | os.PathLike[str], seed: int = 0) -> Policy:
    """The policy of a checkpoint, or of a run's newest one. `seed` fixes how it draws actions."""
    return Policy.of(find(Path(path)), Watchdog(), seed)

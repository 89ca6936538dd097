"""A trained policy, loaded without Ray, a GPU or pickle."""

import os
import weakref
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv, VectorWrapper

from procgen_kit.acting.actor import Actor, Rule, Watcher, action_rule, checked_actions
from procgen_kit.config.games import ACTION_NAMES
from procgen_kit.config.schema import Experiment
from procgen_kit.envs.assembly import make_base, wrap
from procgen_kit.envs.wrappers import Step
from procgen_kit.learning.contract import build_model
from procgen_kit.learning.network import Compute, Network
from procgen_kit.learning.tensors import CPU, Batch, threads_at_most, to_tensor
from procgen_kit.runs.checkpoint import Checkpoint, find
from procgen_kit.scoring.recording import Recorder
from procgen_kit.scoring.referee import Referee, combined, stream_seed
from procgen_kit.system.machine import usable_cpus, usable_gpus
from procgen_kit.system.threads import Pulse


class Policy:
    checkpoint: Path

    def __init__(self, experiment: Experiment, network: Network, rule: Rule | None, seed: int = 0) -> None:
        self.experiment = experiment
        self.network = network
        self.rule = rule
        self.trained = experiment  # it gives the actions their meaning, also if it is scored on another game
        self.model = network.model
        self._cpus = usable_cpus()
        self._actor = self._new_actor(seed)
        self._memories = _Memories()

    @classmethod
    def of(cls, saved: Checkpoint, pulse: Pulse, seed: int = 0, threads: int | None = None) -> "Policy":
        """It runs in float32, wherever it trained. Without `threads`, it runs on the caller's own."""
        device = torch.device("cuda", 0) if usable_gpus() else CPU
        experiment = saved.with_code()
        with torch.random.fork_rng(devices=[]), threads_at_most(threads or usable_cpus()):
            model = build_model(experiment.config.model, saved.spaces, device)
            network = Network.checked(model, saved.spaces, Compute(device, pulse=pulse))
            saved.tensors(training=False).load_model(model)
        if threads:
            network = Network.checked(model, saved.spaces, network.compute, threads)
        policy = cls(experiment, network, action_rule(experiment) if saved.own_actions else None, seed)
        policy.checkpoint = saved.path
        return policy

    @property
    def action_names(self) -> list[str]:
        count = int(self.network.spaces[1].n)
        actions = self.trained.game_actions(count)
        return (
            [ACTION_NAMES[action] for action in actions] if actions else [f"action {i}" for i in range(count)]
        )

    def make_envs(self, num_envs: int, seed: int) -> VectorEnv:
        """Envs like those that it trained on, with their wrappers."""
        return self.wrap(make_base(self.experiment, num_envs, seed, self._cpus))

    def wrap(self, envs: VectorEnv) -> VectorEnv:
        """Applies the wrappers that the policy was trained with. A recurrent policy follows these envs."""
        wrapped = self._wrapped(envs)
        return (
            wrapped if self.network.memory_size is None else _Followed(wrapped, self._actor, self._memories)
        )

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
        self._new_actor(seed).attach(self._wrapped(envs)).play(lambda: envs.playing, watch)

    def score(
        self, episodes: int, seed: int, threads: int, recorder: Recorder | None = None, **levels: int
    ) -> tuple[dict[str, Any], list[np.ndarray]]:
        """The result of so many episodes of each game, and a clip. `levels` replace a game's own."""
        experiment = self.experiment
        referees = []
        mode = experiment.config.env_config.get("distribution_mode", "easy")
        for game in experiment.games or [experiment.game]:
            options: Any = {"env_name": game, **levels} if experiment.games else {}
            make = partial(make_base, experiment, threads=threads, **options)
            with closing(Referee(make, episodes, seed, game, mode)) as referee:
                self.play(
                    referee,
                    stream_seed("actions", seed),
                    partial(recorder.watch, referee) if recorder else None,
                )
            referees.append(referee)
        return combined([referee.result() for referee in referees]), [
            f for each in referees for f in each.clip
        ]

    def _wrapped(self, envs: VectorEnv) -> VectorEnv:
        return wrap(envs, self.experiment.config.wrappers, self.trained.games)

    def _new_actor(self, seed: int) -> Actor:
        return Actor(self.network, self.rule, seed, self.experiment.config.evaluation_temperature)

    def _look(self, obs: np.ndarray) -> Batch:
        with threads_at_most(self._cpus):
            return self._actor.look(frames := self._frames(obs), torch.zeros((), device=frames.device))

    def _frames(self, obs: np.ndarray) -> torch.Tensor:
        """It also gives the actor the memory that belongs to them."""
        obs = np.asarray(obs)
        shape = self.network.spaces[0].shape
        if obs.shape[1:] != shape:
            raise ValueError(
                f"The policy takes a batch of {shape} frames, not an array of {obs.shape}. "
                "Take them from policy.wrap(envs)."
            )
        if self.network.memory_size is not None:
            self._actor.past = self._memories.owner_of(obs).past
        return to_tensor(obs, device=self.network.compute.device)


class _Memories:
    """The sets of envs that a recurrent policy follows. It knows each by the frames that it returned last."""

    def __init__(self) -> None:
        self.sets: weakref.WeakSet[_Followed] = weakref.WeakSet()
        self.last: _Followed | None = None
        self.take_turns = False

    def owner_of(self, obs: np.ndarray) -> "_Followed":
        found = [each for each in self.sets if each.obs is obs]
        found = found or [each for each in self.sets if np.array_equal(each.obs, obs)]
        if len(found) == 1:
            return found[0]
        if self.take_turns:
            raise ValueError(
                "This recurrent policy follows several sets of envs, and cannot tell whose frames these are. "
                "Pass the array that reset() or step() returned, or load a policy for each set."
            )
        if self.last is None or self.last.num_envs != len(obs):
            raise ValueError(
                "A recurrent policy must know where episodes start. Give it all the frames of the envs "
                "that policy.wrap(envs) returns, after their reset()."
            )
        return self.last


class _Followed(VectorWrapper):
    def __init__(self, env: VectorEnv, actor: Actor, memories: _Memories) -> None:
        super().__init__(env)
        self.actor = actor
        self.memories = memories

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self.actor.forget(self.num_envs)
        self.past = self.actor.past
        (self.obs, info) = self.env.reset(**kwargs)
        self.memories.sets.add(self)
        self.memories.last = self
        return self.obs, info

    def step(self, actions: Any) -> Step:
        result = self.obs, rewards, terminated, truncated, _ = self.env.step(actions)
        self.memories.take_turns |= self.memories.last is not self
        self.memories.last = self
        self.actor.past = self.past
        self.past["prev_actions"][:, 0] = torch.as_tensor(actions)  # the caller may play its own
        self.actor.observe(rewards, terminated | truncated)
        return result


def load_policy(path: str | os.PathLike[str], seed: int = 0) -> Policy:
    """The policy of a checkpoint, or of a run's newest one. `seed` fixes how it draws actions."""
    return Policy.of(find(Path(path)), Pulse(), seed)

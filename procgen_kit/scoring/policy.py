"""A trained policy, loaded without Ray, a GPU or pickle."""

import os
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv, VectorWrapper

from procgen_kit.acting.actor import Actor, checked_actions
from procgen_kit.acting.chooser import Chooser, Rule, action_rule
from procgen_kit.config.schema import PROCGEN, Experiment
from procgen_kit.envs.assembly import make_base, wrap
from procgen_kit.envs.wrappers import Step
from procgen_kit.learning.contract import build_model
from procgen_kit.learning.network import Compute, Network
from procgen_kit.learning.tensors import CPU, to_tensor
from procgen_kit.runs.checkpoint import Checkpoint, find
from procgen_kit.scoring.referee import Referee, stream_seed
from procgen_kit.system.machine import usable_gpus
from procgen_kit.system.threads import Pulse


class Policy:
    checkpoint: Path

    def __init__(self, experiment: Experiment, network: Network, rule: Rule | None, seed: int = 0) -> None:
        self.experiment, self.network, self.rule = experiment, network, rule
        self.model = network.model
        self._chooser = self._new_chooser(seed)

    @classmethod
    def of(cls, saved: Checkpoint, pulse: Pulse, seed: int = 0, threads: int | None = None) -> "Policy":
        """Without `threads`, the model runs on the caller's own."""
        experiment, device = saved.experiment, torch.device("cuda", 0) if usable_gpus() else CPU
        with torch.random.fork_rng(devices=[]):
            model = build_model(experiment.config.model, saved.spaces, device)
            network = Network.checked(model, saved.spaces, Compute(device, pulse=pulse), threads)
        saved.tensors(training=False).load_model(model)
        policy = cls(experiment, network, action_rule(experiment) if saved.own_actions else None, seed)
        policy.checkpoint = saved.path
        return policy

    def wrap(self, envs: VectorEnv) -> VectorEnv:
        """Applies the wrappers that the policy was trained with. A recurrent policy follows these envs."""
        wrapped = wrap(envs, self.experiment.config.wrappers)
        return wrapped if self.network.memory_size is None else _Followed(wrapped, self._chooser)

    def logits(self, obs: np.ndarray) -> np.ndarray:
        frames = self._frames(obs)
        noise = torch.zeros((), device=frames.device)
        return self._chooser.look(frames, noise)["logits"].cpu().numpy()

    def act(self, obs: np.ndarray) -> np.ndarray:
        """An action for each wrapped env."""
        return checked_actions(self._chooser.choose(self._frames(obs), self._chooser.noise(len(obs))))

    def play(self, envs: Any, seed: int) -> None:
        """Acts until `envs.playing` says that every env has filled its quota."""
        Actor(envs, self.experiment.config.wrappers, self._new_chooser(seed)).play(lambda: envs.playing)

    def score(self, episodes: int, seed: int, threads: int, **levels: int) -> Referee:
        """Plays the experiment's envs. `levels` replace a game's `num_levels` and `start_level`."""
        experiment = self.experiment

        def make(num_envs: int, env_seed: int) -> VectorEnv:
            return make_base(
                experiment, num_envs, env_seed, threads, **levels if experiment.env == PROCGEN else {}
            )

        mode = experiment.config.env_config.get("distribution_mode", "easy")
        with closing(Referee(make, episodes, seed, experiment.game, mode)) as referee:
            self.play(referee, stream_seed("actions", seed))
        return referee

    def _new_chooser(self, seed: int) -> Chooser:
        return Chooser(self.network, self.rule, seed, self.experiment.config.evaluation_temperature)

    def _frames(self, obs: np.ndarray) -> torch.Tensor:
        obs, shape = np.asarray(obs), self.network.spaces[0].shape
        if obs.shape[1:] != shape:
            raise ValueError(
                f"The policy takes a batch of {shape} frames, not an array of {obs.shape}. "
                "Take them from policy.wrap(envs)."
            )
        if self.network.memory_size is not None and len(self._chooser.past.get("starts", ())) != len(obs):
            raise ValueError(
                "A recurrent policy must know where episodes start. Give it all the frames of the envs "
                "that policy.wrap(envs) returns, after their reset()."
            )
        return to_tensor(obs, device=self.network.compute.device)


class _Followed(VectorWrapper):
    def __init__(self, env: VectorEnv, chooser: Chooser) -> None:
        super().__init__(env)
        self.chooser = chooser

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self.chooser.reset(self.num_envs)
        return self.env.reset(**kwargs)

    def step(self, actions: Any) -> Step:
        result = _, rewards, terminated, truncated, _ = self.env.step(actions)
        self.chooser.past["prev_actions"][:, 0] = torch.as_tensor(actions)  # the caller may play its own
        self.chooser.observe(rewards, terminated | truncated)
        return result


def load_policy(path: str | os.PathLike[str], seed: int = 0) -> Policy:
    """The policy of a checkpoint, or of a run's newest one. `seed` fixes how it draws actions."""
    return Policy.of(find(Path(path)), Pulse(), seed)

"""A trained policy, loaded without Ray, a GPU or pickle."""

import os
from pathlib import Path

import numpy as np
import torch
from gymnasium.vector import VectorEnv

from procgen_kit.envs.stack import wrap
from procgen_kit.errors import Failed
from procgen_kit.learning.network import sample_actions
from procgen_kit.machine import usable_cpus, usable_gpus
from procgen_kit.training import checkpoint
from procgen_kit.training.networks import build_network

MIN_FRAMES_PER_LANE = 8


class Policy:
    def __init__(self, saved: checkpoint.Checkpoint, seed: int, threads: int | None = None) -> None:
        self.experiment, self.checkpoint = saved.experiment, saved.path
        config = self.experiment.config
        config.precision, config.torch_compile = "float32", False
        self.temperature = config.evaluation_temperature
        self._shape = saved.spaces[0].shape
        with torch.random.fork_rng(devices=[]):
            self._network = build_network(
                self.experiment, saved.spaces, usable_gpus() > 0, threads or usable_cpus()
            )
        self.model = self._network.model
        saved.load_model(self.model)
        self.seed(seed)

    def seed(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)

    def wrap(self, envs: VectorEnv) -> VectorEnv:
        """Applies the wrappers that the policy was trained with."""
        return wrap(envs, self.experiment.config.wrappers)

    def logits(self, obs: np.ndarray) -> np.ndarray:
        obs = np.asarray(obs)
        if obs.shape[1:] != self._shape:
            raise ValueError(
                f"The policy takes a batch of {self._shape} frames, not an array of {obs.shape}. "
                "Take them from policy.wrap(envs)."
            )
        parts = np.array_split(obs, max(1, min(self._network.lanes, len(obs) // MIN_FRAMES_PER_LANE)))
        spread = self._network.map if len(parts) > 1 else map
        return np.concatenate([logits for logits, _ in spread(self._network.infer, parts)])

    def act(self, obs: np.ndarray) -> np.ndarray:
        """An action for each wrapped env."""
        logits = self.logits(obs)
        if np.isnan(logits).any():
            raise Failed("The model's logits are NaN. Look for a division by zero in it.")
        return sample_actions(logits, self._rng, self.temperature)


def load_policy(path: str | os.PathLike[str], seed: int = 0) -> Policy:
    """The policy of a checkpoint, or of a run's newest one. `seed` fixes how it draws actions."""
    return Policy(checkpoint.find(Path(path)), seed)

"""Keeps a recurrent policy's memory with the envs that it belongs to."""

from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv, VectorWrapper

from procgen_kit.acting.actor import Actor
from procgen_kit.envs.wrappers import Step
from procgen_kit.learning.tensors import Batch


class Frames(np.ndarray):
    """Observations that know which envs returned them. A copy of them knows it too."""

    source: "Followed | None" = None

    def __array_finalize__(self, original: Any) -> None:
        self.source = getattr(original, "source", None)


class Followed(VectorWrapper):
    """Holds the past of its envs, and clears an env's when its episode ends."""

    def __init__(self, env: VectorEnv, actor: Actor) -> None:
        super().__init__(env)
        self.actor = actor
        self.past: Batch = {}

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self.actor.forget(self.num_envs)
        self.past = self.actor.past
        obs, info = self.env.reset(**kwargs)
        return self._marked(obs), info

    def step(self, actions: Any) -> Step:
        obs, rewards, terminated, truncated, info = self.env.step(actions)
        self.actor.past = self.past
        self.past["prev_actions"][:, 0] = torch.as_tensor(actions)  # the caller may play its own
        self.actor.observe(rewards, terminated | truncated)
        return self._marked(obs), rewards, terminated, truncated, info

    def _marked(self, obs: np.ndarray) -> Frames:
        frames = obs.view(Frames)
        frames.source = self
        return frames

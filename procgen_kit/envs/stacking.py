"""Frame stacks and differences, on tensors: a GPU makes its own, so a frame crosses the bus only once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space
from torch import Tensor

from procgen_kit.envs.wrappers import Count, Step


class FrameStack(VectorWrapper):
    """Joins the last `frames` frames along the channels, oldest first.

    `keep` picks some by index: `[0, -1]` is the first and the last. An episode starts with copies
    of its first frame, so no stack shows two episodes.
    """

    def __init__(self, env: VectorEnv, frames: Count = 4, keep: Sequence[int] | None = None) -> None:
        super().__init__(env)
        self.frames = frames
        self.keep = range(frames) if keep is None else keep
        if not self.keep or not all(-frames <= index < frames for index in self.keep):
            raise ValueError(f"keep needs indices from {-frames} to {frames - 1}, not {keep}")
        space: Any = env.single_observation_space
        low, high = (np.concatenate([b] * len(self.keep), -1) for b in (space.low, space.high))
        self.single_observation_space = spaces.Box(low, high, dtype=space.dtype)
        self.observation_space = batch_space(self.single_observation_space, env.num_envs)
        self.history: list[Tensor] = []
        self.deferred = False  # if so, it passes single frames on, and an actor calls `push` with them

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        return self._stacked(obs, np.ones(self.num_envs, bool)), info

    def step(self, actions: Any) -> Step:
        obs, rewards, terminated, truncated, info = self.env.step(actions)
        if "final_obs" in info:
            final = torch.as_tensor(info["final_obs"], device=self.history[0].device)
            stacked = torch.cat(self.parts([*self.history[1:], final]), -1)
            info = {**info, "final_obs": stacked.cpu().numpy()}
        return self._stacked(obs, terminated | truncated), rewards, terminated, truncated, info

    def push(self, frame: Tensor, starts: np.ndarray) -> Tensor:
        if starts.all():
            self.history = [frame.clone() for _ in range(self.frames)]
        else:
            self.history.append(self.history.pop(0).copy_(frame))
            for row in np.flatnonzero(starts).tolist():
                for older in self.history[:-1]:
                    older[row] = frame[row]
        if frame.is_cuda:
            return torch.cat(self.parts(self.history), -1)
        # A CPU is slow to join so short an axis, and three times as fast a channel at a time.
        return torch.from_numpy(
            np.stack([plane.numpy() for part in self.parts(self.history) for plane in part.unbind(-1)], -1)
        )

    def parts(self, history: list[Tensor]) -> list[Tensor]:
        return [history[index] for index in self.keep]

    def _stacked(self, obs: np.ndarray, starts: np.ndarray) -> np.ndarray:
        return (
            obs
            if self.deferred
            else self.push(torch.from_numpy(np.require(obs, None, ["C", "W"])), starts).numpy()
        )


class FrameDifference(FrameStack):
    """The newest frame, then its change since the one before, as `128 + change / 2`."""

    def __init__(self, env: VectorEnv) -> None:
        if env.single_observation_space.dtype != np.uint8:
            raise ValueError("it needs uint8 frames")
        super().__init__(env, frames=2)

    def parts(self, history: list[Tensor]) -> list[Tensor]:
        before, now = history
        return [now, ((now.short() - before + 256) >> 1).byte()]

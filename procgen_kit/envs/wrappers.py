"""The built-in wrappers. Each expects the envs to reset in the step that ends an episode."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space
from pydantic import Field

from procgen_kit.config.games import GAMES, NOOP

Step = tuple[Any, Any, Any, Any, dict[str, Any]]  # frames, rewards, terminated, truncated, info
Count = Annotated[int, Field(ge=1, le=64)]


class FrameStack(VectorWrapper):
    """Joins the last `frames` frames along the channels, oldest first.

    `keep` picks some by index: `[0, -1]` is the first and the last. An episode starts with copies
    of its first frame, so no stack shows two episodes.
    """

    def __init__(self, env: VectorEnv, frames: Count = 4, keep: Sequence[int] | None = None) -> None:
        super().__init__(env)
        self.frames, self.keep = frames, range(frames) if keep is None else keep
        if not self.keep or not all(-frames <= index < frames for index in self.keep):
            raise ValueError(f"keep needs indices from {-frames} to {frames - 1}, not {keep}")
        space: Any = env.single_observation_space
        low, high = (np.concatenate([b] * len(self.keep), -1) for b in (space.low, space.high))
        self.single_observation_space = spaces.Box(low, high, dtype=space.dtype)
        self.observation_space = batch_space(self.single_observation_space, env.num_envs)
        self.history: list[np.ndarray] = []

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        self.history = [obs.copy() for _ in range(self.frames)]
        return self.joined(), info

    def step(self, actions: Any) -> Step:
        obs, rewards, terminated, truncated, info = self.env.step(actions)
        self.history.append(self.history.pop(0))
        self.history[-1][:] = obs
        if (ended := terminated | truncated).any():
            for frame in self.history[:-1]:
                frame[ended] = obs[ended]
        return self.joined(), rewards, terminated, truncated, info

    def joined(self) -> np.ndarray:
        return _join_channels([self.history[index] for index in self.keep])


class FrameDifference(FrameStack):
    """The newest frame, then its change since the one before, as `128 + change / 2`."""

    def __init__(self, env: VectorEnv) -> None:
        if env.single_observation_space.dtype != np.uint8:
            raise ValueError("it needs uint8 frames")
        super().__init__(env, frames=2)

    def joined(self) -> np.ndarray:
        before, now = self.history
        change = (now.astype(np.int16) - before + 256) >> 1
        return _join_channels([now, change.astype(np.uint8)])


class ActionRepeat(VectorWrapper):
    """Plays each action `repeats` times, and adds up the rewards.

    Envs move in step, so one whose episode ends early waits out the rest in its new episode with
    the no-op action. What it earns meanwhile is paid with its next step.
    """

    def __init__(self, env: VectorEnv, repeats: Count = 2) -> None:
        super().__init__(env)
        self.repeats = repeats
        self.noop = _noop(env)
        self.owed = np.zeros(env.num_envs, np.float32)

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self.owed[:] = 0
        return self.env.reset(**kwargs)

    def step(self, actions: Any) -> Step:
        total, self.owed = self.owed, np.zeros_like(self.owed)
        ended = np.zeros(self.num_envs, bool)
        for _ in range(self.repeats):
            played = actions if self.noop is None else np.where(ended, self.noop, actions)
            obs, rewards, terminated, truncated, info = self.env.step(played)
            total += rewards * ~ended
            self.owed += rewards * ended
            ended |= terminated | truncated
        return obs, total, ended, np.zeros_like(ended), info


class MergeActions(VectorWrapper):
    """Offers only the actions that differ in this game: 4 of the 15 in fruitbot."""

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        game = getattr(env.unwrapped, "game", None)
        if game not in GAMES or env.single_action_space != env.unwrapped.single_action_space:
            raise ValueError("it needs a Procgen game with its own 15 actions")
        self.distinct = np.array(GAMES[game].actions)
        self.single_action_space = spaces.Discrete(len(self.distinct))
        self.action_space = batch_space(self.single_action_space, env.num_envs)

    def step(self, actions: Any) -> Step:
        return self.env.step(self.distinct[actions])


def _noop(env: VectorEnv) -> int | None:
    game = getattr(env.unwrapped, "game", None)
    if game not in GAMES:
        return None
    merged = env.single_action_space == spaces.Discrete(len(GAMES[game].actions))
    return GAMES[game].actions.index(NOOP) if merged else NOOP


def _join_channels(frames: list[np.ndarray]) -> np.ndarray:
    """`np.concatenate(frames, -1)`, a channel at a time: NumPy is slow over so short an axis."""
    channels = [frame[..., index] for frame in frames for index in range(frame.shape[-1])]
    return np.stack(channels, axis=-1)

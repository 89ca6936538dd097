"""The built-in wrappers. Each expects the envs to reset in the step that ends an episode."""

from typing import Annotated, Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space
from pydantic import Field

from procgen_kit.config.games import GAMES, NOOP, distinct_actions

Step = tuple[Any, Any, Any, Any, dict[str, Any]]  # frames, rewards, terminated, truncated, info
Count = Annotated[int, Field(ge=1, le=64)]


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
        total = self.owed
        self.owed = np.zeros_like(self.owed)
        ended = np.zeros(self.num_envs, bool)
        cut_off = np.zeros(self.num_envs, bool)
        final = None
        for _ in range(self.repeats):
            played = actions if self.noop is None else np.where(ended, self.noop, actions)
            obs, rewards, terminated, truncated, info = self.env.step(played)
            total += rewards * ~ended
            self.owed += rewards * ended
            now_cut_off = truncated & ~terminated & ~ended
            if now_cut_off.any() and "final_obs" in info:
                final = np.array(obs) if final is None else final
                final[now_cut_off] = info["final_obs"][now_cut_off]
            cut_off |= now_cut_off
            ended |= terminated | truncated
        if final is not None:
            info = {**info, "final_obs": final}
        return obs, total, ended & ~cut_off, cut_off, info


class MergeActions(VectorWrapper):
    """Offers only the actions that differ in this game: 4 of the 15 in fruitbot.

    It goes by the games that a policy trains on, so an action means the same in any other game.
    """

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        if not _is_procgen(env) or env.single_action_space != env.unwrapped.single_action_space:
            raise ValueError("it needs a Procgen game with its own 15 actions")
        games = env.metadata.get("trained_games") or env.unwrapped.game.split("+")
        self.distinct = np.array(distinct_actions(games))
        self.single_action_space = spaces.Discrete(len(self.distinct))
        self.action_space = batch_space(self.single_action_space, env.num_envs)

    def step(self, actions: Any) -> Step:
        return self.env.step(self.distinct[actions])


def _is_procgen(env: VectorEnv) -> bool:
    return set(str(getattr(env.unwrapped, "game", None)).split("+")) <= GAMES.keys()


def _noop(env: VectorEnv) -> int | None:
    inner = env
    while isinstance(inner, VectorWrapper) and not isinstance(inner, MergeActions):
        inner = inner.env
    if isinstance(inner, MergeActions) and inner.single_action_space == env.single_action_space:
        return int(np.flatnonzero(inner.distinct == NOOP)[0])
    return NOOP if _is_procgen(env) else None

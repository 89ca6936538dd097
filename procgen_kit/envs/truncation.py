"""Carries the last observation of a truncated episode up through the wrappers, as `info["final_obs"]`.

Only a custom env truncates. Procgen's time limits count as endings, as in its baselines.
"""

from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv, VectorObservationWrapper, VectorWrapper

from procgen_kit.envs.wrappers import Step

FINAL = "final_obs"  # a row for each env, of which only those of the truncated ones mean anything


class Remembered(VectorWrapper):
    """Lies beneath a user's wrapper, and keeps what that was given."""

    obs: Any = None
    final: Any = None

    def step(self, actions: Any) -> Step:
        result = obs, _, _, truncated, info = self.env.step(actions)
        self.final = info.get(FINAL) if truncated.any() else None
        self.obs = None if self.final is None else np.array(obs)
        return result


class Carried(VectorWrapper):
    """Lies above a user's wrapper, and does to the final observations what that does to the others."""

    def __init__(self, env: VectorEnv, beneath: Remembered) -> None:
        super().__init__(env)
        self.beneath = beneath

    def step(self, actions: Any) -> Step:
        obs, rewards, terminated, truncated, info = self.env.step(actions)
        info = {key: value for key, value in info.items() if key != FINAL}
        if (final := self.beneath.final) is not None:
            if isinstance(self.env, VectorObservationWrapper):
                info[FINAL] = self.env.observations(final.copy())
            elif np.array_equal(obs, self.beneath.obs):
                info[FINAL] = final
        return obs, rewards, terminated, truncated, info

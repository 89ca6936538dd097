"""One level, played by a person a step at a time, and by an agent beside them if there is one."""

import base64
from collections import deque
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from procgen_kit.envs.procgen import make_envs
from procgen_kit.envs.wrappers import Step
from procgen_kit.scoring.policy import Policy

View = dict[str, Any]  # a frame, the return and the steps so far, and the outcome once there is one


class _Watched(VectorWrapper):
    """Keeps a view after each game step of the first episode, however many a wrapper makes at once."""

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        self.views = deque[View]()
        self.last: View = {"return": 0.0, "steps": 0, "outcome": None}

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        self.last["frame"] = base64.b64encode(obs[0]).decode()
        return obs, info

    def step(self, actions: Any) -> Step:
        result = obs, rewards, ended, _, _ = self.env.step(actions)
        if not self.last["outcome"]:
            game: Any = self.env.unwrapped
            # The frame that follows an end is the next episode's.
            news = {"outcome": game.outcomes[0]} if ended[0] else {"frame": base64.b64encode(obs[0]).decode()}
            self.last = (
                self.last
                | news
                | {"return": self.last["return"] + float(rewards[0]), "steps": self.last["steps"] + 1}
            )
            self.views.append(self.last)
        return result

    def next_view(self) -> View:
        return self.views.popleft() if self.views else self.last


class Session:
    def __init__(self, env_config: dict[str, Any], level: int, policy: Policy | None) -> None:
        self.level = level
        self.policy = policy
        options = {**env_config, "num_levels": 1, "start_level": level}
        self.games = [_Watched(make_envs(options, 1, 0, threads=1)) for _ in range(2 if policy else 1)]
        self.games[0].reset()
        if policy:
            self.agents_envs = policy.wrap(self.games[1])
            self.obs = self.agents_envs.reset()[0]

    def step(self, action: int) -> None:
        if not self.games[0].last["outcome"]:
            self.games[0].step(np.array([action]))
        if self.policy and not (self.games[1].views or self.games[1].last["outcome"]):
            self.obs = self.agents_envs.step(self.policy.act(self.obs))[0]

    def state(self) -> dict[str, Any]:
        return {"level": self.level, "views": [game.next_view() for game in self.games]}

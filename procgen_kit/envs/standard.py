"""The games as other libraries expect them: the step that ends an episode does not start the next."""

import secrets
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from procgen_kit.config.checking import Checker
from procgen_kit.config.games import FRAMES_PER_SECOND, EnvConfig
from procgen_kit.config.reader import Document
from procgen_kit.envs.procgen import GameSpaces, make_pool
from procgen_kit.envs.wrappers import Step
from procgen_kit.system.machine import usable_cpus

_RENDERING = {"render_modes": ["rgb_array"], "render_fps": FRAMES_PER_SECOND}


class Games(GameSpaces):
    """On EnvPool's threads. The step after an episode's end ignores its action, and gives the first frame."""

    metadata: dict[str, Any] = {**_RENDERING, "autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(self, num_envs: int = 1, render_mode: str | None = None, **env_config: Any) -> None:
        checker = Checker(Document("gymnasium.make"))
        self.config = checker.build(EnvConfig, env_config, ())
        if len(self.config.games) > 1:
            checker.error(("env_name",), "an id is of one game", "For several, use procgen_kit.make_envs.")
        if render_mode not in (None, "rgb_array"):
            checker.error(("render_mode",), f"is {render_mode!r}", "Use rgb_array.")
        checker.raise_problems()
        super().__init__(self.config.games[0], num_envs)
        self.metadata = dict(Games.metadata)
        self.render_mode = render_mode
        self._pool: Any = None
        self._frames = np.empty(0)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        if options and "reset_mask" in options:
            raise ValueError("These envs reset by themselves, and take no reset_mask.")
        if seed is not None or self._pool is None:  # a pool's seeds are fixed when it is built
            seed = secrets.randbits(63) if seed is None else seed
            self._pool = make_pool(self.config, self.num_envs, seed, usable_cpus())
        self._frames, info = self._pool.reset()
        return self._frames.copy(), self._info(info)

    def step(self, actions: Any) -> Step:
        """As in Procgen's baselines, the game's time limit is an ending like any other."""
        if self._pool is None:
            raise gymnasium.error.ResetNeeded("Call reset() before step().")
        self._frames, rewards, terminated, truncated, info = self._pool.step(self.checked(actions))
        return (
            self._frames.copy(),
            rewards,
            terminated | truncated,
            np.zeros_like(truncated),
            self._info(info),
        )

    def render(self) -> tuple[Any, ...] | None:
        return tuple(self._frames.copy()) if self.render_mode else None

    def close_extras(self, **kwargs: Any) -> None:
        self._pool = None

    def _info(self, info: dict[str, Any]) -> dict[str, Any]:
        return {"level_seed": info["level_seed"], "_level_seed": np.ones(self.num_envs, bool)}


class Game(gymnasium.Env[np.ndarray, int]):
    metadata = _RENDERING

    def __init__(self, render_mode: str | None = None, **env_config: Any) -> None:
        self._games = Games(1, render_mode, **env_config)
        self.render_mode = render_mode
        self.observation_space = self._games.single_observation_space
        self.action_space = self._games.single_action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        obs, info = self._games.reset(seed=seed)
        return obs[0], {"level_seed": int(info["level_seed"][0])}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        obs, rewards, ended, _, info = self._games.step(np.reshape(action, 1))
        return obs[0], float(rewards[0]), bool(ended[0]), False, {"level_seed": int(info["level_seed"][0])}

    def render(self) -> Any:
        frames = self._games.render()
        return frames and frames[0]

    def close(self) -> None:
        self._games.close()

"""The games, through EnvPool, behaving as the original `procgen` package does."""

import importlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from procgen_kit.config.checking import Checker
from procgen_kit.config.games import (
    CANNOT_DIE,
    FRAME_SHAPE,
    FRAMES_PER_SECOND,
    NUM_ACTIONS,
    EnvConfig,
    step_limit,
)
from procgen_kit.config.legacy import drop_legacy_keys
from procgen_kit.config.reader import Document
from procgen_kit.envs.wrappers import Step
from procgen_kit.system import qt
from procgen_kit.system.errors import Refused
from procgen_kit.system.machine import usable_cpus


def require_qt() -> None:
    if problem := qt.load():
        raise Refused(" ".join(problem))


def make_envs(
    env_config: Mapping[str, Any], num_envs: int, seed: int, *, threads: int | None = None
) -> VectorEnv:
    """Procgen envs with uint8 `[N, 64, 64, 3]` frames.

    A step that ends an episode returns the first frame of the next one. `info["level_seed"]` is
    the level that each returned frame shows. `seed`, or one given to `reset`, fixes the levels.
    Of a list of games, env `i` plays the game `i % len(games)`.
    """
    checker = Checker(Document("env_config"))
    given = drop_legacy_keys(dict(env_config), "env_config", (), checker)
    config = checker.build(EnvConfig, given, ())
    for name, value, least in (("num_envs", num_envs, 1), ("seed", seed, 0), ("threads", threads, 1)):
        is_whole = isinstance(value, int | np.integer) and value >= least
        if not is_whole and (name, value) != ("threads", None):
            checker.error((name,), f"is {value!r}", f"Pass a whole number, at least {least}.")
    checker.raise_problems()
    kind = ProcgenEnvs if len(config.games) == 1 else SeveralGames
    envs = kind(config, int(num_envs), int(seed), threads or usable_cpus())
    envs.render_mode = "rgb_array" if env_config.get("render_mode") == "rgb_array" else None
    return envs


def make_pool(config: EnvConfig, num_envs: int, seed: Any, threads: int) -> Any:
    require_qt()
    import envpool.procgen

    if "ProcgenEnvSpec" not in vars(envpool.procgen):  # it was imported before Qt's wheel was loaded
        importlib.reload(envpool.procgen)
    options = asdict(config)
    task = f"{options.pop('env_name').title()}{options.pop('distribution_mode').title()}-v0"
    # EnvPool's own seeds are seed, seed + 1, ..., so neighbouring seeds would share levels.
    seeds = np.random.SeedSequence(seed).generate_state(num_envs) >> 1
    return envpool.make_gymnasium(
        task,
        num_envs=num_envs,
        num_threads=min(threads, num_envs),
        env_seed=seeds.tolist(),
        channel_first=False,
        **options,
    )


class GameSpaces(VectorEnv[Any, Any, Any]):
    """What a wrapper can see of a game, wherever that game runs."""

    def __init__(self, game: str, num_envs: int) -> None:
        self.game = game
        self.num_envs = num_envs
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space = spaces.Box(0, 255, FRAME_SHAPE, np.uint8)
        self.single_action_space = spaces.Discrete(NUM_ACTIONS)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def checked(self, given: Any) -> np.ndarray:
        actions: np.ndarray = np.asarray(given)
        if actions.shape != (self.num_envs,) or actions.dtype.kind not in "iu":
            raise ValueError(
                f"illegal action: expected {self.num_envs} integers, "
                f"not {actions.dtype} of shape {actions.shape}"
            )
        if actions.min() < 0 or actions.max() >= NUM_ACTIONS:
            illegal = actions[(actions < 0) | (actions >= NUM_ACTIONS)][0]
            raise ValueError(f"illegal action {illegal}: actions are 0 to {NUM_ACTIONS - 1}")
        return actions


class ProcgenEnvs(GameSpaces):
    def __init__(self, config: EnvConfig, num_envs: int, seed: int, threads: int) -> None:
        super().__init__(config.games[0], num_envs)
        self.metadata |= {"render_modes": ["rgb_array"], "render_fps": FRAMES_PER_SECOND}
        self._config = config
        self._threads = threads
        self._process = os.getpid()
        self._pool = make_pool(config, num_envs, seed, threads)
        # How each env's last episode ended. The referee reads it.
        self.outcomes = np.full(num_envs, "died", object)
        self._frames: np.ndarray | None = None
        self._lengths = np.zeros(num_envs, int)  # EnvPool's own limit is not the game's in every mode

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        self._check_usable()
        if seed is not None:  # a pool's seeds are fixed when it is built
            self._pool = make_pool(self._config, self.num_envs, seed, self._threads)
        obs, info = self._pool.reset()
        self._lengths[:] = 0
        self._frames = obs
        return obs, {"level_seed": info["level_seed"]}

    def step(self, actions: Any) -> Step:
        self._check_usable()
        if self._frames is None:
            raise RuntimeError("Call reset() before step().")
        obs, rewards, terminated, truncated, info = self._pool.step(self.checked(actions))
        # The original knows one kind of end. EnvPool would reset a step late and drop an action.
        ended = terminated | truncated
        levels = info["level_seed"]
        self._lengths += 1
        if ended.any():
            is_late = self._lengths >= step_limit(self.game, self._config.distribution_mode)
            failures = np.where(is_late | (self.game in CANNOT_DIE), "timeout", "died")
            self.outcomes[ended] = np.where(info["prev_level_complete"], "completed", failures)[ended]
            self._lengths[ended] = 0
            first, started = self._pool.reset(np.flatnonzero(ended).astype(np.int32))
            obs[started["env_id"]] = first
            levels[started["env_id"]] = started["level_seed"]
        self._frames = obs
        return obs, rewards, ended, np.zeros_like(ended), {"level_seed": levels}

    def render(self) -> tuple[Any, ...]:
        """Each env's current 64 x 64 frame."""
        if self._frames is None:
            raise RuntimeError("Call reset() before render().")
        return tuple(self._frames.copy())

    def close_extras(self, **kwargs: Any) -> None:
        if os.getpid() == self._process:  # a forked child would wait for the pool's threads to end
            self._pool = None

    def _check_usable(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError(
                "These envs belong to the parent process, whose threads a fork does not copy. "
                "Call make_envs after the fork, in the process that steps them."
            )
        if self._pool is None:
            raise RuntimeError("These envs are closed. Call make_envs again.")


class SeveralGames(GameSpaces):
    """The envs are dealt to the games in turn."""

    def __init__(self, config: EnvConfig, num_envs: int, seed: int, threads: int) -> None:
        super().__init__("+".join(config.games), num_envs)
        count = len(config.games)
        self._parts = [
            ProcgenEnvs(
                replace(config, env_name=game), len(range(i, num_envs, count)), seed * count + i, threads
            )
            for i, game in enumerate(config.games[:num_envs])
        ]
        self.metadata = self._parts[0].metadata

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        count = len(self.game.split("+"))
        seeds = [seed if seed is None else seed * count + index for index in range(len(self._parts))]
        obs, infos = zip(
            *(part.reset(seed=own) for part, own in zip(self._parts, seeds, strict=True)), strict=True
        )
        return self._dealt(obs), {"level_seed": self._dealt([info["level_seed"] for info in infos])}

    def step(self, actions: Any) -> Step:
        actions = self.checked(actions)
        count = len(self._parts)
        *columns, infos = zip(
            *(part.step(actions[i::count]) for i, part in enumerate(self._parts)), strict=True
        )
        obs, rewards, terminated, truncated = map(self._dealt, columns)
        return (
            obs,
            rewards,
            terminated,
            truncated,
            {"level_seed": self._dealt([info["level_seed"] for info in infos])},
        )

    def render(self) -> tuple[Any, ...]:
        return tuple(self._dealt([np.array(part.render()) for part in self._parts]))

    def close_extras(self, **kwargs: Any) -> None:
        for part in self._parts:
            part.close()

    def _dealt(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        whole = np.empty((self.num_envs, *parts[0].shape[1:]), parts[0].dtype)
        for index, part in enumerate(parts):
            whole[index :: len(parts)] = part
        return whole

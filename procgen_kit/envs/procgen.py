"""The games, through EnvPool, behaving as the original `procgen` package does."""

import ctypes
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from procgen_kit.envs.games import FRAME_SHAPE, NUM_ACTIONS, EnvConfig
from procgen_kit.envs.wrappers import Step
from procgen_kit.errors import Refused
from procgen_kit.experiment.checking import Checker
from procgen_kit.experiment.legacy import drop_legacy_keys
from procgen_kit.experiment.reader import Document
from procgen_kit.machine import usable_cpus

QT_FIX = "sudo apt-get install libqt5gui5 (Fedora: sudo dnf install qt5-qtbase-gui)"


def has_qt() -> bool:
    try:
        ctypes.CDLL("libQt5Gui.so.5")
    except OSError:
        return False
    return True


def require_qt() -> None:
    if not has_qt():
        raise Refused(f"Procgen draws with Qt 5, which is missing. Run: {QT_FIX}")


def make_envs(
    env_config: Mapping[str, Any], num_envs: int, seed: int, *, threads: int | None = None
) -> VectorEnv:
    """Procgen envs with uint8 `[N, 64, 64, 3]` frames.

    A step that ends an episode returns the first frame of the next one. `info["level_seed"]` is
    the level that each returned frame shows. `seed` fixes the levels; `reset` takes no new one.
    """
    checker = Checker(Document("env_config"))
    given = drop_legacy_keys(dict(env_config), "env_config", (), checker)
    config = checker.build(EnvConfig, given, ())
    for name, value, least in (("num_envs", num_envs, 1), ("seed", seed, 0), ("threads", threads, 1)):
        is_whole = isinstance(value, int | np.integer) and value >= least
        if not is_whole and (name, value) != ("threads", None):
            checker.error((name,), f"is {value!r}", f"Pass a whole number, at least {least}.")
    checker.raise_problems()
    return ProcgenEnvs(config, int(num_envs), int(seed), threads or usable_cpus())


class GameSpaces(VectorEnv[Any, Any, Any]):
    """What a wrapper can see of a game, wherever that game runs."""

    def __init__(self, game: str, num_envs: int) -> None:
        self.game, self.num_envs = game, num_envs
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space = spaces.Box(0, 255, FRAME_SHAPE, np.uint8)
        self.single_action_space = spaces.Discrete(NUM_ACTIONS)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)


class ProcgenEnvs(GameSpaces):
    def __init__(self, config: EnvConfig, num_envs: int, seed: int, threads: int) -> None:
        require_qt()
        import envpool

        super().__init__(config.env_name, num_envs)
        options = asdict(config)
        task = f"{options.pop('env_name').title()}{options.pop('distribution_mode').title()}-v0"
        # EnvPool's own seeds are seed, seed + 1, ..., so neighbouring seeds would share levels.
        seeds = np.random.SeedSequence(seed).generate_state(num_envs) >> 1
        self._pool = envpool.make_gymnasium(
            task,
            num_envs=num_envs,
            num_threads=min(threads, num_envs),
            env_seed=seeds.tolist(),
            channel_first=False,
            **options,
        )
        self._started = False

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        obs, info = self._pool.reset()
        self._started = True
        return obs, {"level_seed": info["level_seed"]}

    def step(self, actions: Any) -> Step:
        actions = np.asarray(actions)
        if not self._started:
            raise RuntimeError("Call reset() before step().")
        if actions.shape != (self.num_envs,) or actions.dtype.kind not in "iu":
            raise ValueError(
                f"illegal action: expected {self.num_envs} integers, "
                f"not {actions.dtype} of shape {actions.shape}"
            )
        if actions.min() < 0 or actions.max() >= NUM_ACTIONS:
            illegal = actions[(actions < 0) | (actions >= NUM_ACTIONS)][0]
            raise ValueError(f"illegal action {illegal}: actions are 0 to {NUM_ACTIONS - 1}")
        obs, rewards, terminated, truncated, info = self._pool.step(actions)
        # The original knows one kind of end. EnvPool would reset a step late and drop an action.
        ended, levels = terminated | truncated, info["level_seed"]
        if ended.any():
            first, started = self._pool.reset(np.flatnonzero(ended).astype(np.int32))
            obs[started["env_id"]], levels[started["env_id"]] = first, started["level_seed"]
        return obs, rewards, ended, np.zeros_like(ended), {"level_seed": levels}

    def close_extras(self, **kwargs: Any) -> None:
        self._pool = None

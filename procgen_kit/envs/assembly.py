"""Puts an experiment's envs together: the game, then the kit's bookkeeping, then the wrappers."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from procgen_kit.config.names import WRAPPERS
from procgen_kit.config.schema import PROCGEN, Experiment
from procgen_kit.envs import truncation
from procgen_kit.envs.procgen import make_envs
from procgen_kit.envs.wrappers import Step
from procgen_kit.system.errors import Refused
from procgen_kit.system.project import import_target


def make_base(
    experiment: Experiment, num_envs: int, seed: int, threads: int = 1, **options: Any
) -> VectorEnv:
    """The experiment's envs without wrappers. `options` replace those of its `env_config`."""
    env_config = {**experiment.config.env_config, **options}
    if experiment.env == PROCGEN:
        return make_envs(env_config, num_envs, seed, threads=threads)
    seed %= 2**31 - num_envs
    envs = experiment.load(experiment.env)(env_config, num_envs, seed)
    if not isinstance(envs, VectorEnv) or envs.num_envs != num_envs:
        raise Refused(f"env: {experiment.env} must return a gymnasium VectorEnv of num_envs envs.")
    return _CustomEnvs(envs, seed)


def wrap(
    envs: VectorEnv,
    wrappers: list[dict[str, dict[str, Any]]],
    games: Sequence[str] = (),
    load: Callable[[str], Any] = import_target,
) -> VectorEnv:
    """`games` are those that the policy trains on, if the envs may show others."""
    if wrappers:
        envs = _BeneathWrappers(envs, games)
    for entry in wrappers:
        ((name, options),) = entry.items()
        if name not in WRAPPERS:
            envs = _wrap_in_users(load(name), envs, options, may_truncate=not games)
            continue
        try:
            envs = import_target(WRAPPERS[name])(envs, **options)
        except ValueError as error:
            raise Refused(f"config.wrappers: {name}: {error}.") from None
    observations = envs.single_observation_space
    actions = envs.single_action_space
    if not isinstance(observations, spaces.Box) or not isinstance(actions, spaces.Discrete) or actions.start:
        raise Refused(
            f"The envs have {observations} observations and {actions} actions. "
            "Add a wrapper that makes them Box, and Discrete from 0."
        )
    return envs


def _wrap_in_users(wrapper: Any, envs: VectorEnv, options: dict[str, Any], may_truncate: bool) -> VectorEnv:
    if not may_truncate:
        return cast(VectorEnv, wrapper(envs, **options))
    beneath = truncation.Remembered(envs)
    return truncation.Carried(wrapper(beneath, **options), beneath)


class _BeneathWrappers(VectorWrapper):
    is_beneath_wrappers = True

    def __init__(self, env: VectorEnv, games: Sequence[str]) -> None:
        super().__init__(env)
        # Gymnasium's observation wrappers refuse same-step resets, which need nothing from them.
        self.metadata = {**env.metadata, "autoreset_mode": AutoresetMode.DISABLED, "trained_games": games}


class _CustomEnvs(VectorWrapper):
    """Seeds a user's envs, and makes the step that ends an episode return the next one's first frame.

    Where single envs cannot be reset, the end is reported one step late instead, with the env's own
    reset. That step earns nothing and its action has no effect, so returns and values stay right.
    """

    def __init__(self, env: VectorEnv, seed: int) -> None:
        super().__init__(env)
        self.first_seed: int | None = seed
        mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.SAME_STEP))
        takes_mask = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        self.ends_late = mode == AutoresetMode.NEXT_STEP and not takes_mask
        self.resets_by_hand = mode != AutoresetMode.SAME_STEP and not self.ends_late
        self.ending = np.zeros((2, env.num_envs), bool)
        self.metadata = {**env.metadata, "ends_late": self.ends_late}

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        seed = self.first_seed if seed is None else seed
        self.first_seed = None
        self.ending[:] = False
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Any) -> Step:
        obs, rewards, terminated, truncated, info = self.env.step(actions)
        final = None
        if self.ends_late:  # the observation before this step was the episode's last
            late = self.ending
            self.ending = np.stack([terminated, truncated])
            terminated, truncated = late
        elif self.resets_by_hand and np.any(ended := terminated | truncated):
            final = np.array(obs)
            obs, _ = self.env.reset(options={"reset_mask": ended})
        elif truncated.any() and truncation.FINAL in info:
            final = np.array(obs)
            final[truncated] = np.stack(info[truncation.FINAL][truncated])
        info = {key: value for key, value in info.items() if key != truncation.FINAL}
        if final is not None:
            info[truncation.FINAL] = final
        return obs, rewards, terminated, truncated, info

"""The experiment's envs, one by one as RLlib's runners take them, with the kit's count of their steps."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

import gymnasium
import numpy as np

from procgen_kit.acting.meter import Meter, OutOfSteps
from procgen_kit.acting.sampler import Request, Sample, derive_seed
from procgen_kit.config.schema import Experiment
from procgen_kit.envs.assembly import make_base, wrap
from procgen_kit.envs.state import load_state, state_of
from procgen_kit.learning.tensors import use_threads
from procgen_kit.system.threads import Watchdog


@dataclass
class Allowance:
    """The game steps that the envs of one runner may still play."""

    steps: int = 0


class SingleEnv(gymnasium.Env[Any, Any]):
    """It has only its spaces until `start` gives it a game."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.observation_space, self.action_space = config["spaces"]
        self.allowance = Allowance()
        self.counted = 0
        self.obs: Any = None

    def start(self, experiment: Experiment, index: int, seed: int, watchdog: Watchdog) -> None:
        game = index % max(1, len(experiment.games))
        options: Any = {"env_name": experiment.games[game]} if experiment.games else {}
        base = make_base(experiment, 1, derive_seed(seed, index), **options)
        self.meter = Meter(base, watchdog, np.array([game]))
        self.envs = wrap(self.meter, experiment.config.wrappers, experiment.games)
        self.counted = 0
        self.obs = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """The kit's envs have begun the next episode already, in the step that ended the last."""
        if self.obs is None:
            self.obs = np.array(self.envs.reset()[0][0])
        return self.obs, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        before = self.meter.steps
        last = self.obs
        self.meter.limit = before + self.allowance.steps
        try:
            obs, rewards, terminated, truncated, info = self.envs.step(np.array([action]))
        except OutOfSteps:  # RLlib's last batch may ask for a few steps more than the budget has
            return last, 0.0, False, True, {}
        finally:
            self.allowance.steps -= self.meter.steps - before
        self.obs = np.array(obs[0])
        if terminated[0] or truncated[0]:
            last = info["final_obs"][0] if "final_obs" in info else last
            return last, float(rewards[0]), bool(terminated[0]), not terminated[0], {}
        return self.obs, float(rewards[0]), False, False, {}


# What the driver has each runner do.


def start(runner: Any, data: dict[str, Any], seed: int, watchdog: Watchdog | None) -> None:
    """Only a runner in the trainer's own process gets its watchdog."""
    experiment = Experiment.stored(data, "experiment")
    if watchdog is None:
        use_threads(int(experiment.config.worker_threads))
    first = max(0, runner.worker_index - 1) * runner.num_envs
    for index, env in enumerate(_envs_of(runner), first):
        env.start(experiment, index, seed, watchdog or Watchdog())
    runner._needs_initial_reset = True


def allow(runner: Any, request: Request) -> None:
    allowance = Allowance(request.allowance)
    for env in _envs_of(runner):
        env.allowance = allowance
        if env.obs is None:
            load_state(env.envs, request.wrapper_state)


def account(runner: Any) -> Sample:
    """What it has played since the last call."""
    envs = _envs_of(runner)
    sample = Sample(True, 0, wrapper_state=state_of(envs[0].envs))
    sample.unfinished_return = fmean(env.meter.running[0] for env in envs)
    for env in envs:
        sample.game_steps += env.meter.steps - env.counted
        sample.episodes += env.meter.episodes
        env.counted = env.meter.steps
        env.meter.episodes = []
    return sample


def _envs_of(runner: Any) -> list[SingleEnv]:
    return [env.unwrapped for env in runner.env.unwrapped.envs]

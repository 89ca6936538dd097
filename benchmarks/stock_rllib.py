"""RLlib's own IMPALA on the same network. Ray is started the kit's quiet way, so it calls out to nothing."""

import json
import math
import os
import sys
import time
from typing import Any

import gymnasium
import numpy as np
import torch
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule

from benchmarks.peers import make_pool
from benchmarks.plain import ACTIONS, ENVS, FRAME, UNROLL, make_model
from procgen_kit.cluster.session import RaySession
from procgen_kit.system.machine import usable_gpus


class Starpilot(gymnasium.Env):
    def __init__(self, config: Any = None) -> None:
        self.pool = make_pool(1, 1, seed=int(np.random.default_rng().integers(2**31)))
        self.observation_space = gymnasium.spaces.Box(0, 255, FRAME, np.uint8)
        self.action_space = gymnasium.spaces.Discrete(ACTIONS)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return self.pool.reset()[0][0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, rewards, terminated, truncated, _ = self.pool.step(np.array([action]))
        return obs[0], float(rewards[0]), bool(terminated[0] or truncated[0]), False, {}


class Module(TorchRLModule, ValueFunctionAPI):
    """Notes when each update begins, and how many steps it has."""

    def setup(self) -> None:
        self.model = make_model()
        self.updates: list[tuple[float, int]] = []

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return {Columns.ACTION_DIST_INPUTS: self.model(batch[Columns.OBS])["logits"]}

    def _forward_train(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        torch.set_num_threads(self.model_config["threads"])
        self.updates.append((time.perf_counter(), int(batch[Columns.LOSS_MASK].sum())))
        outputs = self.model(batch[Columns.OBS])
        return {Columns.ACTION_DIST_INPUTS: outputs["logits"], Columns.EMBEDDINGS: outputs["values"]}

    def compute_values(self, batch: dict[str, Any], embeddings: Any = None) -> Any:
        return self.model(batch[Columns.OBS])["values"] if embeddings is None else embeddings


def main(runners: int, threads: int, seconds: float, envs: int = ENVS, unroll: int = UNROLL) -> None:
    gpus = min(1, usable_gpus())
    batch = max(1, runners) * envs * unroll
    session = RaySession()
    session.start(2**29 + 16 * batch * math.prod(FRAME), runners + 1, gpus)
    config = (
        IMPALAConfig()
        .environment(Starpilot, disable_env_checking=True)
        .env_runners(
            num_env_runners=runners,
            num_envs_per_env_runner=envs,
            rollout_fragment_length=unroll,
            num_gpus_per_env_runner=0.1 * gpus,
        )
        .learners(num_learners=0, num_gpus_per_learner=gpus)
        .training(train_batch_size_per_learner=batch, lr=5e-4)
        .reporting(min_time_s_per_iteration=2)
        .rl_module(rl_module_spec=RLModuleSpec(Module, model_config={"threads": threads}))
    )
    algorithm = config.build_algo()
    updates = algorithm.learner_group._learner.module["default_policy"].updates
    while len(updates) < 4 or updates[-1][0] - updates[1][0] < seconds:
        algorithm.train()
    timed = updates[1:]
    steps = sum(count for _, count in timed[:-1])
    print(json.dumps({"steps_per_second": steps / (timed[-1][0] - timed[0][0])}), flush=True)
    session.close()
    os._exit(0)  # its learner thread never ends


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]), *map(int, sys.argv[4:]))

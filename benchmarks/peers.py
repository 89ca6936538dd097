"""What the kit is compared with, apart from stock RLlib: python -m benchmarks.peers NAME SECONDS [ENVS]"""

import json
import sys
from typing import Any

import numpy as np
import torch

from benchmarks.plain import ACTIONS, BATCH, ENVS, UNROLL, empty_batch, make_model, speed, update
from procgen_kit.config.games import EnvConfig
from procgen_kit.envs import procgen
from procgen_kit.system.machine import usable_cpus


def make_pool(num_envs: int, threads: int, seed: int = 0) -> Any:
    """EnvPool's own object, with nothing of the kit around it."""
    return procgen.make_pool(EnvConfig("starpilot", distribution_mode="easy"), num_envs, seed, threads)


def bare_loop(seconds: float) -> float:
    """No Ray and no kit: EnvPool, channels_last, a torch thread for each core, chunks of 64 frames."""
    torch.set_num_threads(usable_cpus())
    pool = make_pool(ENVS, 1)
    model = make_model()
    batch = empty_batch(ENVS)
    adam = torch.optim.Adam(model.parameters(), 5e-4)
    obs = torch.from_numpy(pool.reset()[0])

    def iterate() -> None:
        nonlocal obs
        with torch.no_grad():
            for t in range(UNROLL):
                logits = model(obs)["logits"]
                actions = logits.softmax(-1).multinomial(1)[:, 0]
                batch["obs"][:, t] = obs
                batch["logits"][:, t] = logits
                batch["actions"][:, t] = actions
                obs, rewards, terminated, truncated = map(torch.from_numpy, pool.step(actions.numpy())[:4])
                batch["rewards"][:, t] = rewards
                batch["dones"][:, t] = terminated | truncated
            batch["last_value"] = model(obs)["values"]
        update(model, adam, batch, chunk=64)

    return speed(iterate, BATCH, seconds)


def bare_envpool(seconds: float, envs: int = 64) -> float:
    pool = make_pool(envs, usable_cpus())
    rng = np.random.default_rng(0)
    pool.reset()
    return speed(lambda: pool.step(rng.integers(ACTIONS, size=envs)), envs, seconds)


if __name__ == "__main__":
    peer: Any = {each.__name__: each for each in (bare_loop, bare_envpool)}[sys.argv[1]]
    print(json.dumps({"steps_per_second": peer(float(sys.argv[2]), *map(int, sys.argv[3:]))}))

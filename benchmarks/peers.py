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
from procgen_kit.training.process import keep_freed_memory


def make_pool(num_envs: int, threads: int, seed: int = 0) -> Any:
    """EnvPool's own object, with nothing of the kit around it."""
    return procgen.make_pool(EnvConfig("starpilot", distribution_mode="easy"), num_envs, seed, threads)


def bare_loop(seconds: float) -> float:
    """No Ray and no kit: EnvPool, channels_last, a torch thread for each core, chunks of 64 frames."""
    torch.set_num_threads(usable_cpus())
    pool, model, batch = make_pool(ENVS, 1), make_model(), empty_batch(ENVS)
    adam, obs = torch.optim.Adam(model.parameters(), 5e-4), torch.from_numpy(pool.reset()[0])

    def iterate() -> None:
        nonlocal obs
        with torch.no_grad():
            for t in range(UNROLL):
                logits = model(obs)[0]
                actions = logits.softmax(-1).multinomial(1)[:, 0]
                batch["obs"][:, t], batch["logits"][:, t], batch["actions"][:, t] = obs, logits, actions
                obs, rewards, terminated, truncated = map(torch.from_numpy, pool.step(actions.numpy())[:4])
                batch["rewards"][:, t], batch["dones"][:, t] = rewards, terminated | truncated
            batch["last_value"] = model(obs)[1]
        update(model, adam, batch, chunk=64)

    return speed(iterate, BATCH, seconds)


def kernel_bound(seconds: float) -> float:
    """One core's acting and learning alone, with the kit's allocator settings, times the cores."""
    model, batch = make_model(), empty_batch(ENVS)
    keep_freed_memory()
    torch.set_num_threads(1)
    adam, frames = torch.optim.Adam(model.parameters()), batch["obs"][0, :ENVS]
    acting = speed(torch.no_grad()(lambda: model(frames)), ENVS, seconds / 4)
    learning = speed(lambda: update(model, adam, batch, chunk=64), BATCH, seconds / 2)
    return usable_cpus() / (1 / acting + 1 / learning)


def bare_envpool(seconds: float, envs: int = 64) -> float:
    pool, rng = make_pool(envs, usable_cpus()), np.random.default_rng(0)
    pool.reset()
    return speed(lambda: pool.step(rng.integers(ACTIONS, size=envs)), envs, seconds)


if __name__ == "__main__":
    peer: Any = {each.__name__: each for each in (bare_loop, kernel_bound, bare_envpool)}[sys.argv[1]]
    print(json.dumps({"steps_per_second": peer(float(sys.argv[2]), *map(int, sys.argv[3:]))}))

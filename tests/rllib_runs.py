"""Trains and resumes RLlib's algorithms on a toy, in one Ray: rllib_runs.py FOLDER"""

import json
import os
import sys
from pathlib import Path

import toys
from helpers import LAPTOP, toy
from ray.rllib.algorithms.ppo import PPO

import procgen_kit
from procgen_kit.api.launch import train
from procgen_kit.runs.checkpoint import find
from procgen_kit.runs.progress import read_rows


class Mine(PPO):
    def training_step(self):
        Path(sys.argv[1], "subclass ran").touch()
        return super().training_step()


def result_of(run, folder, **config):
    tally, steps = folder.with_suffix(".tally"), []
    for budget in (3000, 6000):
        options = {"lr_schedule": [[0, 0.1], [6000, 0.03]], "gamma": 0.3, "entropy_coeff": 0, **config}
        experiment = toy({"run": run}, steps=budget, env_config={"tally": str(tally)}, **options)
        summary = train(experiment, folder, machine=LAPTOP)
        if summary["error"]:
            return summary
        steps.append(find(folder).tensors().training["optimizer/0"].item())
    played = sum(count for _, count in toys.tallied(tally))
    score = procgen_kit.rollout(folder, episodes=20)["mean_return"]
    last_lr = read_rows(folder)[-1]["learner/lr"]
    return summary | {"played": played, "return": score, "optimizer_steps": steps, "last_lr": last_lr}


if __name__ == "__main__":
    root = Path(sys.argv[1])
    with procgen_kit.quiet_ray():
        results = {
            "PPO": result_of("__main__:Mine", root / "ppo", num_sgd_iter=1, rllib={"kl_coeff": 0.01}),
            "APPO": result_of("rllib:APPO", root / "appo"),
            "IMPALA": result_of("rllib:IMPALA", root / "impala", num_workers=1),
        }
    print(json.dumps(results), flush=True)
    os._exit(0)

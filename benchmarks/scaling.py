"""Checks that workers, Tune, parallel trials and long runs cost nothing extra."""

import argparse
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any

from benchmarks.harness import EXPERIMENT, IMPALA, kit, print_ratio, run
from procgen_kit.cluster.remote import remote
from procgen_kit.config.loader import Draft
from procgen_kit.system.machine import this_machine, usable_cpus
from procgen_kit.training.plan import make_plan
from procgen_kit.training.trainer import Trainer

Pair = tuple[float, float]
NEAR_FREE = {"custom_model": "benchmarks.near_free:Model", "custom_model_config": None}
UPDATES = 8


def auto() -> Pair:
    """`auto` / the best layout that `tune` finds, in steps/s"""
    tuned = kit("tune", "--seconds", 60, steps=8192)
    return next(r for r in tuned["results"] if r["auto"])["steps_per_second"], tuned["best"][
        "steps_per_second"
    ]


def learner() -> Pair:
    """The learner's CPU seconds for an update, with 4 runners / with 1"""

    def cpu_seconds(workers: int) -> float:
        values = {"config.num_workers": workers, "config.learner_threads": usable_cpus()}
        experiment, _ = Draft.read(EXPERIMENT).with_values(values).check()
        roomy = replace(this_machine(), cpus=max(5, usable_cpus()))  # so that nothing is scaled down
        with closing(Trainer(make_plan(experiment, roomy), remote)) as trainer:
            trainer.build()
            trainer.step()
            started = time.process_time()
            for _ in range(UPDATES):
                trainer.step()
            spent = time.process_time() - started
        return spent / UPDATES

    return cpu_seconds(4), cpu_seconds(1)


def _swept(trials: int, cpus: int, steps: int) -> float:
    result = kit("sweep", "--seeds", trials, "--episodes", 1, steps=steps, PROCGEN_KIT_CPUS=str(cpus))
    return float(sum(trial["steps_per_second"] for trial in result["trials"]))


def sweep() -> Pair:
    """One trial under `sweep` / plain `train`, in steps/s"""
    return _swept(1, usable_cpus(), 8192), kit("train", steps=8192)["steps_per_second"]


def parallel() -> Pair:
    """Two one-core trials, summed / one alone, in steps/s"""
    return _swept(2, 2, 4096), _swept(1, 1, 4096)


def plumbing() -> Pair:
    """A near-free model with batches of 8,192 / bare EnvPool on the same cores, in steps/s"""
    ours = kit("train", steps=40 * 8192, config={"model": NEAR_FREE, "train_batch_size": 8192})
    return ours["steps_per_second"], run("benchmarks.peers", "bare_envpool", 8)["steps_per_second"]


def learners() -> Pair:
    """impala.yaml with two learners on two cores / with one on one core, in steps/s"""
    two, one = (
        kit("train", steps=4096 * n, experiment=IMPALA, config={"num_learners": n}, PROCGEN_KIT_CPUS=str(n))
        for n in (2, 1)
    )
    return two["steps_per_second"], one["steps_per_second"]


def memory() -> Pair:
    """Peak memory of the process tree in a run ten times as long / in the short one, in MB"""
    config: dict[str, Any] = {
        "model": {"custom_model": "small_cnn", "custom_model_config": None},
        "num_workers": 1,
    }
    long, short = (kit("train", steps=steps, config=config)["peak_mb"] for steps in (256_000, 25_600))
    return long, short


CHECKS: dict[Callable[[], Pair], str] = {
    auto: ">= 0.9",
    learner: "<= 1.2",
    sweep: ">= 0.95",
    parallel: ">= 1.8",
    plumbing: ">= 0.70",
    learners: ">= 1.7",
    memory: "1",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=[check.__name__ for check in CHECKS])
    options = parser.parse_args()
    for check, target in CHECKS.items():
        if not options.only or check.__name__ in options.only:
            print_ratio(check.__doc__ or "", [check() for _ in range(options.rounds)], target)


if __name__ == "__main__":
    main()

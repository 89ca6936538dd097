"""The kit, stock RLlib and a bare loop take turns at the same training."""

import argparse
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

from benchmarks.harness import DEFAULT, kit, print_ratio, run
from procgen_kit.system.machine import usable_cpus

SECONDS, STEPS = 15, 8192


def stock(runners: int, threads: int) -> Any:
    return run("benchmarks.stock_rllib", runners, threads, SECONDS, isolated=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, cpus = parser.parse_args().rounds, usable_cpus()

    tried = {}
    for runners, threads in sorted({(0, cpus), (1, max(1, cpus - 1)), (1, cpus)}):
        tried[runners, threads] = speed = stock(runners, threads)["steps_per_second"]
        print(
            f"Stock RLlib, {runners} runner(s), {threads} learner thread(s): {speed:.0f} steps/s", flush=True
        )
    systems: dict[str, Callable[[], Any]] = {
        "kit": partial(kit, "train", steps=STEPS),
        "stock RLlib, at its best": partial(stock, *max(tried, key=lambda layout: tried[layout])),
        "bare loop": partial(run, "benchmarks.peers", "bare_loop", SECONDS),
        "kit, impala.yaml": partial(kit, "train", steps=STEPS, experiment=DEFAULT),
        "kit, one remote runner": partial(kit, "train", steps=STEPS, config={"num_workers": 1}),
        "kernel bound": partial(run, "benchmarks.peers", "kernel_bound", SECONDS),
    }
    results = [{name: measure() for name, measure in systems.items()} for _ in range(rounds)]
    speeds = {name: [each[name]["steps_per_second"] for each in results] for name in systems}
    for name, readings in speeds.items():
        peak = max(each[name]["peak_mb"] for each in results)
        print(
            f"{name}: {median(readings):.0f} steps/s ({min(readings):.0f} to {max(readings):.0f}), "
            f"{peak:.0f} MB"
        )
    for peer, target in (
        ("stock RLlib, at its best", ">= 1.5"),
        ("bare loop", ">= 0.9"),
        ("kernel bound", "1"),
    ):
        print_ratio(f"kit / {peer}", list(zip(speeds["kit"], speeds[peer], strict=True)), target)
    pairs = zip(speeds["kit, impala.yaml"], speeds["stock RLlib, at its best"], strict=True)
    print_ratio("kit on impala.yaml / stock RLlib on V-trace", list(pairs), "none")


if __name__ == "__main__":
    main()

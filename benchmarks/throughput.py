"""The kit, stock RLlib and a bare loop take turns at the same training."""

import argparse
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

from benchmarks.harness import IMPALA, ROOT, kit, print_ratio, run
from procgen_kit.system.machine import cpu_name, has_bfloat16, usable_cpus

SECONDS = 15
STEPS = 8192
CPU_RECIPE = ROOT / "experiments" / "cpu.yaml"
FLOAT32 = {"precision": "float32"}
STOCK = "stock RLlib, at its best"
RATIOS = (
    ("kit, auto", STOCK, ">= 3.5 with bfloat16"),
    ("kit, float32", STOCK, ">= 2"),
    ("kit, float32", "bare loop", ">= 0.9"),
    ("impala.yaml, auto", STOCK, "none"),
    ("cpu.yaml, auto", STOCK, "none"),
    ("cpu.yaml, float32", STOCK, ">= 9"),
)


def stock(runners: int, threads: int) -> Any:
    return run("benchmarks.stock_rllib", runners, threads, SECONDS, isolated=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    cpus = usable_cpus()
    print(f"{cpu_name()}, {cpus} cores. `auto` is {'bfloat16' if has_bfloat16() else 'float32'}.")

    tried = {}
    for runners, threads in sorted({(0, cpus), (1, max(1, cpus - 1)), (1, cpus)}):
        tried[runners, threads] = speed = stock(runners, threads)["steps_per_second"]
        print(
            f"Stock RLlib, {runners} runner(s), {threads} learner thread(s): {speed:.0f} steps/s", flush=True
        )
    systems: dict[str, Callable[[], Any]] = {
        "kit, auto": partial(kit, "train", steps=2 * STEPS),
        "kit, float32": partial(kit, "train", steps=STEPS, config=FLOAT32),
        STOCK: partial(stock, *max(tried, key=lambda layout: tried[layout])),
        "bare loop": partial(run, "benchmarks.peers", "bare_loop", SECONDS),
        "impala.yaml, auto": partial(kit, "train", steps=STEPS, experiment=IMPALA),
        "cpu.yaml, auto": partial(kit, "train", steps=5 * STEPS, experiment=CPU_RECIPE),
        "cpu.yaml, float32": partial(kit, "train", steps=5 * STEPS, experiment=CPU_RECIPE, config=FLOAT32),
    }
    results = [{name: measure() for name, measure in systems.items()} for _ in range(rounds)]
    speeds = {name: [each[name]["steps_per_second"] for each in results] for name in systems}
    for name, readings in speeds.items():
        peak = max(each[name]["peak_mb"] for each in results)
        print(
            f"{name}: {median(readings):.0f} steps/s ({min(readings):.0f} to {max(readings):.0f}), "
            f"{peak:.0f} MB"
        )
    for ours, peer, target in RATIOS:
        print_ratio(f"{ours} / {peer}", list(zip(speeds[ours], speeds[peer], strict=True)), target)


if __name__ == "__main__":
    main()

"""In under five minutes: the GPU tests, then the kit beside its peers, on 8 cores.

Without a GPU it rehearses every command at a small size, and its figures mean nothing.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from typing import Any

import torch

from benchmarks.harness import EXPERIMENT, ROOT, run
from procgen_kit.system.machine import usable_cpus, usable_gpus

COMPETITIVE = ROOT / "experiments" / "competitive.yaml"
CORES = 8
TEST_SECONDS = 90
# The system, its peer, and the target for their ratio.
RATIOS = {
    "kit / bare loop": ("kit", "bare loop", ">= 0.85"),
    "kit / stock RLlib, on V-trace": ("kit, V-trace", "stock RLlib", ">= 5"),
    "kit / the games alone": ("kit", "the games alone", ""),
    "gain from graphs": ("kit", "kit, no graphs", ""),
    "gain from overlap": ("kit", "kit, no overlap", ""),
    "gain from precision": ("kit", "kit, float32", ""),
    "gain from compilation": ("kit, compiled", "kit", ""),
}


def commands(on_gpu: bool, precision: str) -> dict[str, list[Any]]:
    """The most telling first, as time may run out."""
    seconds, envs, unroll, minibatch = (5, 64, 64, 512) if on_gpu else (1, 8, 8, 32)
    sizes = [f"config.rollout_fragment_length={unroll}", f"config.train_batch_size={envs * unroll}"]
    kit = ["benchmarks.steady", seconds, COMPETITIVE, "config.env_config.env_name=starpilot", *sizes]
    kit.append(f"config.sgd_minibatch_size={minibatch}")
    runners = max(1, min(4, usable_cpus() - 1))
    return {
        "kit": kit,
        "bare loop": ["benchmarks.gpu_loop", seconds, envs, unroll, minibatch, precision],
        "the games alone": ["benchmarks.peers", "bare_envpool", seconds / 2, envs],
        "kit, no graphs": [*kit, "config.cuda_graphs=false"],
        "kit, no overlap": [*kit, "config.max_policy_lag=0"],
        "kit, float32": [*kit, "config.precision=float32"],
        "kit, V-trace": ["benchmarks.steady", seconds, EXPERIMENT, *sizes],
        "stock RLlib": ["benchmarks.stock_rllib", runners, 1, seconds, envs // runners, unroll],
        "kit, compiled": [*kit, "config.torch_compile=true"],
    }


def gpu_tests(on_gpu: bool) -> str:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/learning", "-m", "gpu"]
    try:
        done = subprocess.run(
            [*command, *["--gpu"] * on_gpu], cwd=ROOT, stdout=sys.stderr, timeout=TEST_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        return f"not done in {TEST_SECONDS} s"
    return "failed" if done.returncode else "passed" if on_gpu else "passed on the stand-in"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=285, help="For everything.")
    parser.add_argument(
        "--only", nargs="+", metavar="SYSTEM", help="Such as kit 'bare loop'. It skips the tests."
    )
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    on_gpu = usable_gpus() > 0
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    tests = "skipped" if options.only else gpu_tests(on_gpu)
    precision = (
        "bfloat16"
        if on_gpu and torch.cuda.get_device_capability() >= (8, 0)
        else "float16"
        if on_gpu
        else "float32"
    )
    results: dict[str, Any] = {}
    print(f"{'system':18}{'steps/s':>10}{'host MB':>10}{'GPU MB':>10}  time")
    for name, command in commands(on_gpu, precision).items():
        if options.only and name not in options.only:
            continue
        try:
            found = results[name] = run(*command, seconds=deadline - time.monotonic())
        except SystemExit as error:
            results[name] = {"error": str(error)}
            print(f"{name:18}{error}", flush=True)
            continue
        memory = f"{found['peak_mb']:10,.0f}{found.get('gpu_mb') or 0:10,.0f}"
        shares = ", ".join(
            f"{phase} {share:.0%}" for phase, share in found.get("shares", {}).items() if share
        )
        print(f"{name:18}{found['steps_per_second']:10,.0f}{memory}  {shares}", flush=True)
    speeds = {name: found["steps_per_second"] for name, found in results.items() if "error" not in found}
    ratios = {
        name: speeds[a] / speeds[b] for name, (a, b, _) in RATIOS.items() if a in speeds and b in speeds
    }
    for name, ratio in ratios.items():
        print(f"{name}: {ratio:.2f}" + (f" (target {RATIOS[name][2]})" if RATIOS[name][2] else ""))
    if on_gpu and "kit" in speeds:
        print(f"At this speed, 8M steps take {8e6 / speeds['kit'] / 60:.1f} min (target 5 on an H100).")
    device = torch.cuda.get_device_name() if on_gpu else "none: a rehearsal"
    print(
        json.dumps(
            {"gpu": device, "cores": usable_cpus(), "tests": tests, "results": results, "ratios": ratios}
        )
    )
    sys.exit(not tests.startswith(("passed", "skipped")) or len(speeds) < len(results))


if __name__ == "__main__":
    main()

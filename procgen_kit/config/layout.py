"""Fits workers, envs, threads and GPUs to a machine. It never touches the batch or the unroll."""

import math
import shutil
from dataclasses import dataclass
from typing import Any

from procgen_kit.config.keys import Config
from procgen_kit.config.schema import LAYOUT_KEYS, Experiment
from procgen_kit.machine import Machine

MAX_AUTO_ENVS = 256
COMPILE_FROM_STEPS = 50_000_000  # in a shorter run, compiling may take longer than it saves
MAX_AUTO_WORKERS = 6  # the competition allows seven, and counts an evaluation worker


@dataclass(frozen=True)
class Layout:
    num_workers: int
    num_envs_per_worker: int
    num_gpus: float
    num_gpus_per_worker: float
    learner_threads: int
    worker_threads: int
    env_threads: int
    envs: tuple[int, ...]  # of each runner, or of the learner's own process
    overlapped: bool  # the next batch is played during an update

    @property
    def keys(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in LAYOUT_KEYS}

    def __str__(self) -> str:
        runners = f"{self.num_workers} worker(s)" if self.num_workers else "no workers"
        learner = "the GPU" if self.num_gpus else f"{self.learner_threads} thread(s)"
        return f"{sum(self.envs)} envs, {runners}, learner on {learner}"


def choose_layout(config: Config, machine: Machine) -> tuple[Layout, list[str]]:
    """The layout to use, and notices wherever it is not the one asked for."""
    unrolls = config.train_batch_size // config.rollout_fragment_length
    remote, lagging = machine.cluster_cpus is not None, config.max_policy_lag > 0
    lowered: list[str] = []

    def capped(key: str, automatic: float, most: float) -> float:
        asked = getattr(config, key)
        if asked != "auto" and asked > most + 1e-9:
            lowered.append(f"{key} from {asked:g} to {most:g}")
        return float(min(automatic if asked == "auto" else asked, most))

    on_gpu = machine.gpus > 0 and config.num_gpus != 0
    all_envs = _largest_divisor(unrolls, MAX_AUTO_ENVS)
    most_workers = machine.cpus - 1 if machine.cluster_cpus is None else machine.cluster_cpus
    workers = int(capped("num_workers", _auto_workers(config, machine, on_gpu, all_envs), most_workers))

    notices = []
    if config.num_envs_per_worker == "auto":
        envs = all_envs
    else:
        # Fewer workers take over the envs of the others, so the batch keeps its variety.
        asked = (
            max(1, workers if config.num_workers == "auto" else config.num_workers)
            * config.num_envs_per_worker
        )
        share = max(1, workers)
        envs = _largest_divisor(unrolls, math.ceil(asked / share) * share)
        if envs != asked:
            notices.append(
                f"Using {envs} env(s) in all, not {asked}: the {unrolls} unroll(s) of a batch must "
                "divide evenly among the envs."
            )
    if workers > envs:
        notices.append(f"Using {envs} workers, not {workers}: each needs at least one env.")
        workers = envs

    # The learner takes one GPU at most. Runners on this machine share what it leaves.
    sharing = workers if not remote and config.num_gpus_per_worker != 0 else 0
    own = min(1, machine.gpus)
    gpus = capped("num_gpus", own / 2 if sharing and machine.gpus <= 1 else own, own)
    spare = machine.cluster_gpus if remote else machine.gpus - gpus
    each = math.floor(100 * min(1, spare / workers) + 1e-9) / 100 if workers else 0
    worker_gpus = capped("num_gpus_per_worker", each if on_gpu or remote else 0, each)

    # A learner on the CPU gets every core even beside runners: its lanes sleep rather than spin, so
    # the kernel gives a runner exactly the time that it needs. Without overlap, the sides take turns.
    learner_threads = int(capped("learner_threads", 1 if gpus else machine.cpus, machine.cpus))
    free = max(1, (machine.cpus - (1 if gpus else 0)) // max(1, workers))
    needs_cores = not remote and not worker_gpus and (gpus > 0 or not lagging)
    worker_threads = int(capped("worker_threads", free if needs_cores else 1, machine.cpus))
    # EnvPool's threads sleep too, so they may have the cores of their side that no lane takes.
    lanes = worker_threads if workers else learner_threads
    env_threads = int(capped("env_threads", 1 if remote else max(1, free // lanes), machine.cpus))

    if lowered:
        has = f"{machine.cpus} usable CPU(s) and {machine.gpus:g} GPU(s)"
        has += f" and the cluster {machine.cluster_cpus} free CPU(s)" if remote else ""
        notices.insert(
            0,
            f"This machine has {has}, so these are scaled down: {', '.join(lowered)}. "
            "The batch size and the unroll length stay as they are.",
        )
    shares = split(envs, max(1, workers))
    threads, overlapped = (learner_threads, worker_threads, env_threads), bool(workers or gpus)
    return Layout(workers, shares[0], gpus, worker_gpus, *threads, shares, overlapped and lagging), notices


def choose_device_keys(experiment: Experiment, machine: Machine, on_gpu: bool) -> dict[str, Any]:
    """`precision`, `cuda_graphs` and `torch_compile`, with no `auto` left."""
    config, capability = experiment.config, machine.gpu_capability if on_gpu else (0, 0)
    # A P100 (6.0) has no tensor cores, a V100 (7.0) none for bfloat16, and a CPU is slower in 16 bits.
    native = "bfloat16" if capability >= (8, 0) else "float16" if capability >= (7, 0) else "float32"
    pays = experiment.stop.timesteps_total >= COMPILE_FROM_STEPS and not config.deterministic
    compiles = pays and capability >= (8, 0) and shutil.which("cc") is not None
    return {
        "precision": native if config.precision == "auto" else config.precision,
        "cuda_graphs": on_gpu and config.cuda_graphs is not False,
        "torch_compile": compiles if config.torch_compile == "auto" else config.torch_compile,
    }


def split(total: int, parts: int) -> tuple[int, ...]:
    """Shares that differ by one at most, the largest first."""
    return tuple(total // parts + (index < total % parts) for index in range(parts))


def _auto_workers(config: Config, machine: Machine, on_gpu: bool, envs: int) -> int:
    if machine.cluster_cpus is not None:
        return max(1, envs // 8)
    if on_gpu or config.max_policy_lag == 0 or machine.cpus <= 4:
        return 0  # the learner's process can use every core, and on a GPU it overlaps by itself
    # Acting is about a third of the cost of one pass of learning.
    return max(1, min(round(machine.cpus / (1 + 3 * config.num_sgd_iter)), envs // 4, MAX_AUTO_WORKERS))


def _largest_divisor(number: int, most: int) -> int:
    return next(n for n in range(min(number, most), 0, -1) if number % n == 0)

"""Fits workers, envs, threads and GPUs to a machine. It never touches the batch or the unroll."""

import math
import shutil
from dataclasses import dataclass, replace
from typing import Any

from procgen_kit.config.keys import Config
from procgen_kit.config.schema import LAYOUT_KEYS, Experiment
from procgen_kit.system.machine import Machine, Node

MAX_AUTO_ENVS = 256
COMPILE_FROM_STEPS = 50_000_000  # in a shorter run, compiling may take longer than it saves
MAX_AUTO_WORKERS = 6  # the competition allows seven, and counts an evaluation worker


@dataclass(frozen=True)
class Layout:
    num_learners: int
    num_workers: int
    num_envs_per_worker: int
    num_gpus: float
    num_gpus_per_worker: float
    learner_threads: int
    worker_threads: int
    env_threads: int
    envs: tuple[int, ...]  # of each runner, or else of each learner
    overlapped: bool  # the next batch is played during an update

    @property
    def keys(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in LAYOUT_KEYS}

    def __str__(self) -> str:
        runners = f"{self.num_workers} worker(s)" if self.num_workers else "no workers"
        gpu = "the GPU" if self.num_learners == 1 else "a GPU"
        learner = gpu if self.num_gpus else f"{self.learner_threads} thread(s)"
        if self.num_learners > 1:
            return f"{sum(self.envs)} envs, {self.num_learners} learners, each on {learner}"
        return f"{sum(self.envs)} envs, {runners}, learner on {learner}"


def choose_layout(config: Config, machine: Machine) -> tuple[Layout, list[str]]:
    """The layout to use, and notices wherever it is not the one asked for."""
    if config.num_learners > 1:
        return _several_learners(config, machine)
    unrolls = config.train_batch_size // config.rollout_fragment_length
    remote = machine.cluster is not None
    lagging = config.max_policy_lag > 0
    cluster_cpus = sum(node.cpus for node in machine.cluster or ())
    lowered: list[str] = []

    def capped(key: str, automatic: float, most: float) -> float:
        asked = getattr(config, key)
        if asked != "auto" and asked > most + 1e-9:
            lowered.append(f"{key} from {asked:g} to {most:g}")
        return float(min(automatic if asked == "auto" else asked, most))

    on_gpu = machine.gpus > 0 and config.num_gpus != 0
    all_envs = _largest_divisor(unrolls, MAX_AUTO_ENVS)
    most_workers = cluster_cpus if remote else machine.cpus - 1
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
    each = math.floor(100 * _largest_gpu_share(machine, workers, gpus) + 1e-9) / 100 if workers else 0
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
        has += f" and the cluster {cluster_cpus} free CPU(s)" if remote else ""
        notices.insert(
            0,
            f"This machine has {has}, so these are scaled down: {', '.join(lowered)}. "
            "The batch size and the unroll length stay as they are.",
        )
    shares = split(envs, max(1, workers))
    threads = (learner_threads, worker_threads, env_threads)
    overlapped = bool(workers or gpus)
    return Layout(1, workers, shares[0], gpus, worker_gpus, *threads, shares, overlapped and lagging), notices


def choose_device_keys(experiment: Experiment, machine: Machine, on_gpu: bool) -> dict[str, Any]:
    """The keys that say how a device does the work, with no `auto` left."""
    config = experiment.config
    capability = machine.gpu_capability if on_gpu else (0, 0)
    # A P100 (6.0) has no tensor cores, and a V100 (7.0) none for bfloat16.
    has_bfloat16 = capability >= (8, 0) if on_gpu else machine.cpu_bfloat16
    native = "bfloat16" if has_bfloat16 else "float16" if capability >= (7, 0) else "float32"
    pays = experiment.stop.timesteps_total >= COMPILE_FROM_STEPS and not config.deterministic
    compiles = pays and capability >= (8, 0) and shutil.which("cc") is not None
    return {
        "precision": native if config.precision == "auto" else config.precision,
        "chunk_size": config.fixed_chunk_size,  # None leaves it to the size of the model
        "cuda_graphs": on_gpu and config.cuda_graphs is not False,
        "torch_compile": compiles if config.torch_compile == "auto" else config.torch_compile,
    }


def split(total: int, parts: int) -> tuple[int, ...]:
    """Shares that differ by one at most, the largest first."""
    return tuple(total // parts + (index < total % parts) for index in range(parts))


def _largest_gpu_share(machine: Machine, workers: int, learners_share: float) -> float:
    """A share lies on one device, so three of 0.66 do not fit two GPUs. It also needs a CPU there."""
    if machine.cluster is None and machine.gpus < 2:
        return (min(1, machine.gpus) - learners_share) / workers
    nodes = machine.cluster or (Node(workers, int(machine.gpus) - 1),)  # the first GPU is the learner's
    fitting = (
        n for n in range(1, workers + 1) if sum(min(cpus, n * gpus) for cpus, gpus in nodes) >= workers
    )
    return 1 / next(fitting, math.inf)


def _several_learners(config: Config, machine: Machine) -> tuple[Layout, list[str]]:
    """Each has a whole GPU if there are any, as NCCL needs, and an equal share of the cores and envs."""
    nodes = machine.cluster or (Node(machine.cpus, int(machine.gpus)),)
    on_gpus = config.num_gpus != 0 and (
        any(node.gpus for node in nodes) or (machine.gpus > 0 and not machine.cluster)
    )

    def room(cores: int) -> int:
        return sum(min(node.cpus // cores, node.gpus) if on_gpus else node.cpus // cores for node in nodes)

    count = config.most_learners(min(config.num_learners, room(1)))
    notices = []
    if count < config.num_learners:
        notices.append(
            f"There is room for {count} learner(s), not {config.num_learners}. The batch stays as it is."
        )
    if count == 1:
        layout, more = choose_layout(replace(config, num_learners=1, num_workers=0), machine)
        return layout, notices + more
    cores = max(n for n in range(1, max(node.cpus for node in nodes) + 1) if room(n) >= count)
    most_envs = MAX_AUTO_ENVS // count if config.num_envs_per_worker == "auto" else config.num_envs_per_worker
    envs = _largest_divisor(
        config.train_batch_size // config.rollout_fragment_length // count, max(1, most_envs)
    )
    learner_threads, env_threads = (
        automatic if asked == "auto" else min(asked, cores)
        for asked, automatic in (
            (config.learner_threads, 1 if on_gpus else cores),
            (config.env_threads, max(1, cores - 1) if on_gpus else 1),
        )
    )
    overlapped = on_gpus and config.max_policy_lag > 0
    return Layout(
        count, 0, envs, int(on_gpus), 0, learner_threads, 1, env_threads, (envs,) * count, overlapped
    ), notices


def _auto_workers(config: Config, machine: Machine, on_gpu: bool, envs: int) -> int:
    if machine.cluster is not None:
        return max(1, envs // 8)
    if on_gpu or config.max_policy_lag == 0 or machine.cpus <= 4:
        return 0  # the learner's process can use every core, and on a GPU it overlaps by itself
    # Acting is about a third of the cost of one pass of learning.
    return max(1, min(round(machine.cpus / (1 + 3 * config.num_sgd_iter)), envs // 4, MAX_AUTO_WORKERS))


def _largest_divisor(number: int, most: int) -> int:
    return next(n for n in range(min(number, most), 0, -1) if number % n == 0)

"""Checks the machine. Every finding that is not `ok` has its fix."""

import os
import platform
import shutil
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

import psutil

from procgen_kit.system import machine, project
from procgen_kit.system.files import read_text
from procgen_kit.system.machine import gigabytes
from procgen_kit.system.pins import mismatches, parse_pins

GIB = 2**30
DRIVERS = {"12": 525, "13": 580}  # the least NVIDIA driver for each major version of CUDA


@dataclass
class Finding:
    check: str
    status: Literal["ok", "warning", "error"]
    message: str
    fix: str = ""


def python() -> Finding:
    message = f"Python {platform.python_version()}."
    if (3, 11) <= sys.version_info[:2] <= (3, 14):
        return Finding("python", "ok", message)
    return Finding(
        "python",
        "warning",
        f"{message} The pins are for 3.11 to 3.14.",
        "Start through ./run.sh, which finds one.",
    )


def pins() -> Finding:
    path = project.find_file(project.code_roots()[0] / "requirements.txt")
    if project.submission_root() is None or not path.exists():
        path = project.starter() / "requirements.txt"
    if not path.exists():
        return Finding("pins", "ok", "There is no requirements.txt to compare with.")
    wanted = parse_pins(read_text(path))
    installed = {}
    for name in wanted.versions:
        try:
            installed[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    if wrong := mismatches(wanted, installed):
        listed = "; ".join(wrong[:5]) + (f"; and {len(wrong) - 5} more" if len(wrong) > 5 else "")
        return Finding("pins", "warning", f"{listed}.", f"Run: {sys.executable} -m pip install -r {path}")
    return Finding("pins", "ok", f"All {len(wanted.versions)} pinned packages are installed.")


def cpus() -> Finding:
    usable = machine.usable_cpus()
    quota = machine.cpu_quota()
    message = (
        f"{usable} usable of {os.cpu_count()} (affinity {len(os.sched_getaffinity(0))}, "
        f"cgroup quota {'none' if quota == float('inf') else f'{quota:g}'})."
    )
    if usable > 1:
        return Finding("cpus", "ok", message)
    return Finding(
        "cpus", "warning", message, "Allow more cores (docker --cpus, taskset, your job's request)."
    )


def openmp() -> Finding:
    binds = {
        name: os.environ.get(name, "")
        for name in ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
    }
    harmless = ("", "false", "none", "disabled")
    if names := [name for name, value in binds.items() if value.lower() not in harmless]:
        message = f"{', '.join(names)} makes OpenMP pin every worker to the same core."
        return Finding("openmp", "warning", message, f"Run: unset {' '.join(names)}")
    return Finding("openmp", "ok", "No variable pins threads to a core.")


def shared_memory(needed: int = GIB) -> Finding:
    free = shutil.disk_usage("/dev/shm").free if Path("/dev/shm").is_dir() else 0
    message = f"/dev/shm has {gigabytes(free)} free."
    if free >= needed:
        return Finding("shm", "ok", message)
    fix = f"Enlarge it (docker run --shm-size={needed // GIB + 1}g), or set num_workers: 0."
    return Finding("shm", "warning", f"{message} Workers' batches will go through the disk.", fix)


def memory() -> Finding:
    free = min(machine.usable_memory(), psutil.virtual_memory().available)
    if free >= 2 * GIB:
        return Finding("memory", "ok", f"{gigabytes(free)} available.")
    return Finding(
        "memory",
        "warning",
        f"Only {gigabytes(free)} available.",
        "Close programs, or raise the limit to 2 GiB.",
    )


def disk(path: Path | None = None, needed: int = GIB) -> Finding:
    path = (path or project.outputs()).resolve()
    free = shutil.disk_usage(next(folder for folder in (path, *path.parents) if folder.exists())).free
    message = f"{gigabytes(free)} free for {path}."
    if free >= needed:
        return Finding("disk", "ok", message)
    return Finding(
        "disk", "warning", f"Only {message}", f"Free {gigabytes(needed)}, or use --output on another disk."
    )


def gpu() -> Finding:
    import torch

    older = "The P100, the V100 and older drivers need torch's CUDA 12.6 build (docs/install.md)."
    if torch.cuda.is_available():
        if mismatch := machine.gpu_mismatch():
            return Finding("gpu", "warning", f"{mismatch}, so training uses the CPU.", older)
        return Finding("gpu", "ok", f"{torch.cuda.device_count()} x {torch.cuda.get_device_name(0)}.")
    present, driver = machine.nvidia_hardware()
    if not present or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return Finding("gpu", "ok", "None: training uses the CPU.")
    needed = DRIVERS.get((torch.version.cuda or "").partition(".")[0], 0)
    if torch.version.cuda is None:
        cause = f"torch {torch.__version__} is a build without CUDA"
        fix = f"Install the default build, which needs driver {DRIVERS['13']} or later. {older}"
    elif driver is None:
        cause = "no NVIDIA driver is loaded"
        fix = f"Install driver {needed} or later."
    elif driver < needed:
        cause = f"its driver is {driver}, and torch's CUDA {torch.version.cuda} needs {needed} or later"
        fix = f"Update the driver. {older}"
    else:
        cause = "this process has no access to it"
        fix = "Check CUDA_VISIBLE_DEVICES, and ask for it: docker run --gpus all, or sbatch --gpus 1."
    return Finding("gpu", "warning", f"There is an NVIDIA GPU, but {cause}. So training uses the CPU.", fix)

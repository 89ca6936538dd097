"""What this process can really use: container limits count, not only the hardware."""

import os
import platform
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from procgen_kit.system.errors import Refused


class Node(NamedTuple):
    """What one node of a cluster has free."""

    cpus: int
    gpus: int


@dataclass(frozen=True)
class Machine:
    cpus: int
    memory: int
    gpus: float = 0
    cluster: tuple[Node, ...] | None = None  # an existing Ray cluster. None: all work stays on this machine.
    gpu_capability: tuple[int, int] = (0, 0)  # CUDA's, of the first GPU
    cpu_bfloat16: bool = False


def this_machine() -> Machine:
    import torch

    gpus = usable_gpus()
    capability = torch.cuda.get_device_capability(0) if gpus else (0, 0)
    return Machine(
        usable_cpus(), usable_memory(), gpus, gpu_capability=capability, cpu_bfloat16=has_bfloat16()
    )


def has_bfloat16() -> bool:
    """Whether this CPU computes in bfloat16 itself. Others emulate it, more slowly than float32."""
    import torch

    is_native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return bool(
        is_native and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def cpu_name() -> str:
    found = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return (found[1] if found else platform.machine()) + (", with native bfloat16" if has_bfloat16() else "")


def usable_cpus() -> int:
    if given := os.environ.get("PROCGEN_KIT_CPUS"):
        if not given.isdecimal() or int(given) < 1:
            raise Refused(f"PROCGEN_KIT_CPUS is {given!r}. Set it to a whole number, or unset it.")
        return int(given)
    return max(
        1, int(min(len(os.sched_getaffinity(0)), cpu_quota(), *_from_slurm("CPUS_PER_TASK", "CPUS_ON_NODE")))
    )


def cpu_quota(system: Path = Path("/")) -> float:
    """The tightest CPU quota of this process's cgroup and its parents, in cores."""
    quota = float("inf")
    for folder in _cgroups("cpu", system):
        words = _words(folder / "cpu.max") or (
            _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        )
        if len(words) == 2 and words[0].isdecimal():
            quota = min(quota, int(words[0]) / int(words[1]))
    return quota


def usable_memory(system: Path = Path("/")) -> int:
    limits = [
        int(word)
        for folder in _cgroups("memory", system)
        for word in _words(folder / "memory.max") + _words(folder / "memory.limit_in_bytes")
        if word.isdecimal()
    ]
    return min(
        [
            psutil.virtual_memory().total,
            *limits,
            *(megabytes * 2**20 for megabytes in _from_slurm("MEM_PER_NODE")),
        ]
    )


def usable_gpus() -> int:
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() and not gpu_mismatch() else 0


def gpu_mismatch() -> str | None:
    """Says so if this torch build has no kernels for the first GPU."""
    import torch

    major, minor = torch.cuda.get_device_capability(0)
    for arch in torch.cuda.get_arch_list():
        kind, _, number = arch.rstrip("af").partition("_")
        if not number.isdecimal():  # ROCm names its architectures otherwise
            return None
        built = divmod(int(number), 10)
        if built <= (major, minor) and (kind == "compute" or built[0] == major):
            return None
    name = torch.cuda.get_device_name(0)
    return f"torch {torch.__version__} has no kernels for the {name} (sm_{major}{minor})"


def nvidia_hardware(system: Path = Path("/")) -> tuple[bool, int | None]:
    """Whether the machine has an NVIDIA GPU, whatever torch sees, and the major version of its driver."""
    versions = re.findall(r"\b(\d{3})\.\d+", " ".join(_words(system / "proc/driver/nvidia/version")))
    on_bus = any(
        _words(device / "vendor") == ["0x10de"] and "".join(_words(device / "class")).startswith("0x03")
        for device in system.glob("sys/bus/pci/devices/*")
    )
    in_wsl = (system / "usr/lib/wsl/lib/libcuda.so.1").exists()
    return on_bus or in_wsl or (system / "dev/nvidiactl").exists(), int(versions[0]) if versions else None


def gigabytes(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB"


def _from_slurm(*names: str) -> list[int]:
    """Not every SLURM confines a job to what it was given."""
    given = (os.environ.get(f"SLURM_{name}", "") for name in names)
    return [int(value) for value in given if value.isdecimal() and int(value)]


def _cgroups(controller: str, system: Path) -> Iterator[Path]:
    mount = system / "sys/fs/cgroup"
    for entry in _words(system / "proc/self/cgroup"):
        controllers, _, path = entry.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            base = mount / controller if controllers else mount
            yield from (base / part for part in (own, *own.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []

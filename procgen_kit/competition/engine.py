"""What a Docker engine can give to evaluations: a GPU, and room for several side by side."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import docker
from docker.types import DeviceRequest

from procgen_kit.competition.rounds import Round
from procgen_kit.system.errors import Refused
from procgen_kit.system.machine import gigabytes, usable_cpus, usable_memory

USABLE_MEMORY = 0.9  # of the machine's; the rest is for the engine and the evaluator


@dataclass
class Slot:
    """The part of the machine that one evaluation has to itself. By default, any of it."""

    cores: list[int] | None = None
    gpu: int | None = None


def host_gpus() -> int:
    return len(list(Path("/dev").glob("nvidia[0-9]*")))


def has_gpu(client: Any, round_: Round | None) -> bool:
    """Whether the round's containers get a GPU. One that the engine cannot hand on is refused."""
    if not (round_ and round_.gpu and host_gpus()):
        return False
    if problem := _gpu_problem(client):
        raise Refused(
            f"This machine has a GPU, but its Docker engine cannot give it to a container ({problem}). "
            "Install NVIDIA's Container Toolkit, run `sudo nvidia-ctk runtime configure --runtime=docker`, "
            "and restart Docker. Or set `gpu: false` in the round."
        )
    return True


def slots_for(jobs: int, round_: Round) -> list[Slot]:
    """One job makes do with a smaller machine. Several must each get all that the round promises."""
    if jobs == 1:
        return [Slot()]
    cores = sorted(os.sched_getaffinity(0))[: usable_cpus()]
    gpus = host_gpus() if round_.gpu else 0
    memory = USABLE_MEMORY * usable_memory()
    room = {
        f"{len(cores)} core(s), and each job takes {round_.cpus} (`cpus`)": len(cores) // round_.cpus,
        f"{gigabytes(memory)} to give, and each job takes {round_.memory_gb:g} (`memory_gb`)": int(
            memory / 2**30 // round_.memory_gb
        ),
        **({f"{gpus} GPU(s), and each job takes one (`gpu`)": gpus} if gpus else {}),
    }
    if short := [what for what, most in room.items() if most < jobs]:
        raise Refused(
            f"--jobs {jobs}: this machine has {'; and '.join(short)}. Use --jobs "
            f"{max(1, min(room.values()))}, or a round that asks for less."
        )
    size = round_.cpus
    return [Slot(cores[job * size : (job + 1) * size], job if gpus else None) for job in range(jobs)]


def _gpu_problem(client: Any) -> str | None:
    """Starts an empty container with a GPU. If all that it lacks is a program, the GPU was there."""
    tag = f"procgen-kit-empty:{os.getpid()}"
    client.api.import_image_from_data(bytes(1024), *tag.split(":"))
    requests = [DeviceRequest(count=1, capabilities=[["gpu"]])]
    container = client.containers.create(tag, ["/no-program"], network_mode="none", device_requests=requests)
    try:
        container.start()
    except docker.errors.APIError as error:
        said = str(error.explanation)
        return (
            said if "device driver" in said or "GPU vendor" in said or "driver not loaded" in said else None
        )
    finally:
        container.remove(force=True)
        client.images.remove(tag)
    return None

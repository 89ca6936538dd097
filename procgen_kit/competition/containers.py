"""Runs a submission's code in a locked-down container, and says why it ended."""

import codecs
import os
import re
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import docker
from docker.types import DeviceRequest, LogConfig, Mount, Ulimit

from procgen_kit.competition.engine import Slot
from procgen_kit.system.errors import Failed

OWNER_LABEL = "procgen-kit.owner"
IMAGE_USER = 1001
MAX_LOG_CHARACTERS = 1_000_000
MAX_PROCESSES = 2048  # threads count too, and Ray has many
MAX_FILES_WRITTEN = 100_000
CAUSE_LINES = 8
_TAIL_CHARACTERS = 20_000


@dataclass(frozen=True)
class Limits:
    seconds: float
    cpus: int = 1
    memory: int = 2**30
    disk: int = 2**30
    gpu: bool = False
    slot: Slot = field(default_factory=Slot)


def folder_owner() -> tuple[int, int]:
    """Who owns what containers write: never root, and otherwise the caller, who can then delete it."""
    return (os.getuid(), os.getgid()) if os.getuid() else (IMAGE_USER, IMAGE_USER)


def container_user(client: Any) -> tuple[int, int]:
    """The same user, as a container sees it. A rootless engine shows its own user as 0."""
    return (0, 0) if "name=rootless" in (client.info().get("SecurityOptions") or []) else folder_owner()


def remove_leftovers(client: Any, owner: str) -> None:
    """Removes the containers of an evaluation whose process was killed."""
    for container in client.containers.list(
        all=True, filters={"label": f"{OWNER_LABEL}={owner}"}, ignore_removed=True
    ):
        remove(container)


class Sandbox:
    """A running container, which is removed when the `with` block ends."""

    def __init__(
        self,
        client: Any,
        image: str,
        command: list[str],
        limits: Limits,
        owner: str,
        log: Callable[[str], None],
        environment: Mapping[str, str] | None = None,
        writable: Mapping[str, Path] | None = None,
        readable: Mapping[str, Path] | None = None,
    ) -> None:
        self.limits = limits
        self.log = log
        self.written = list((writable or {}).values())
        self.tail = ""
        mounts = [
            Mount(target, str(source.resolve()), "bind", read_only=read_only)
            for folders, read_only in ((writable, False), (readable, True))
            for target, source in (folders or {}).items()
        ]
        # An image's VOLUME would be a writable folder that no limit covers.
        volumes = client.images.get(image).attrs["Config"].get("Volumes") or {}
        scratch = {path: "size=64m" for path in volumes if path not in {mount["Target"] for mount in mounts}}
        gpu = {"count": 1} if limits.slot.gpu is None else {"device_ids": [str(limits.slot.gpu)]}
        self.container: Any = None
        self._create = partial(
            client.containers.create,
            image,
            entrypoint=command,
            working_dir="/home/aicrowd",
            user="{}:{}".format(*container_user(client)),
            userns_mode="host",  # or an engine that remaps ids could not write the folders
            environment={"HOME": "/tmp", "USER": "aicrowd", "PYTHONUNBUFFERED": "1", **(environment or {})},
            labels={OWNER_LABEL: owner},
            init=True,
            healthcheck={"test": ["NONE"]},
            network_mode="none",
            hostname="localhost",
            cap_drop=["ALL"],
            security_opt=["no-new-privileges"],
            read_only=True,
            mounts=mounts,
            tmpfs={**scratch, "/tmp": f"exec,mode=1777,size={limits.memory // 2}"},
            shm_size=limits.memory // 2,
            nano_cpus=limits.cpus * 10**9,
            cpuset_cpus=",".join(map(str, limits.slot.cores or [])) or None,
            mem_limit=limits.memory,
            memswap_limit=limits.memory,
            pids_limit=MAX_PROCESSES,
            ulimits=[Ulimit(name="core", soft=0, hard=0)],
            log_config=LogConfig(type="none"),
            device_requests=[DeviceRequest(capabilities=[["gpu"]], **gpu)] if limits.gpu else [],
        )

    def __enter__(self) -> "Sandbox":
        try:
            # The engine finishes a request that we abandon, and we would never learn the container's id.
            with signals_held():
                self.container = self._create()
            output = self.container.attach(stream=True)
            self.container.start()
            self.deadline = time.monotonic() + self.limits.seconds
            self.reader = threading.Thread(target=self._copy_log, args=(output,), daemon=True)
            self.reader.start()
            return self
        except BaseException as error:
            if self.container is None:
                raise
            remove(self.container)
            if isinstance(error, docker.errors.APIError):
                raise Failed(f"The container did not start: {error.explanation}") from None
            raise

    def __exit__(self, *_: object) -> None:
        remove(self.container)
        self.reader.join(10)

    def running(self) -> bool:
        """Raises `Failed` if it has broken a limit or ended badly."""
        self.container.reload()
        state = self.container.attrs["State"]
        if sum(map(_size, self.written)) > self.limits.disk:
            raise Failed(f"It wrote more than the limit of {self.limits.disk / 2**30:g} GiB.")
        if state["Running"]:
            if time.monotonic() > self.deadline:
                raise Failed(f"It ran past the time limit of {self.limits.seconds:g} s.")
            return True
        self.reader.join(10)
        if state["ExitCode"] and (state["OOMKilled"] or state["ExitCode"] == 137):
            how = (
                "ran out of memory"
                if state["OOMKilled"]
                else "was killed, most likely for running out of memory"
            )
            raise Failed(f"It {how}. The limit is {self.limits.memory / 2**30:.3g} GiB.")
        if state["ExitCode"]:
            raise Failed(f"It ended with exit status {state['ExitCode']}:\n{_cause(self.tail)}")
        return False

    def wait(self) -> None:
        while self.running():
            self.reader.join(1) if self.reader.is_alive() else time.sleep(0.1)

    def _copy_log(self, output: Any) -> None:
        """Passes on the start and the end of an overlong log."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        total = 0
        with suppress(OSError, ValueError):
            for block in output:
                text = decoder.decode(block)
                self.tail = (self.tail + text)[-_TAIL_CHARACTERS:]
                if total < MAX_LOG_CHARACTERS:
                    self.log(text[: MAX_LOG_CHARACTERS - total])
                total += len(text)
        if (cut := total - MAX_LOG_CHARACTERS) > 0:
            self.log(f"\n[The log is too long. It ends:]\n{self.tail[-cut:]}")


def _cause(log: str) -> str:
    """The kit's own account of a failure, without its advice on what to run next, or else the log's end."""
    if reports := re.findall(r"(?ms)^Training failed\. (.*?)(?:^The checkpoint |^Nothing was saved|\Z)", log):
        first, *rest = reports[-1].strip().splitlines()
        return "\n".join([first, *rest[-(CAUSE_LINES - 1) :]])[:2000]
    return "\n".join(log.strip().splitlines()[-CAUSE_LINES:])[-2000:]


def remove(container: Any) -> None:
    with signals_held(), suppress(docker.errors.NotFound):
        container.remove(force=True, v=True)


@contextmanager
def signals_held() -> Iterator[None]:
    """Delivers Ctrl-C and its like only when the block has ended. They never reach other threads."""
    held: list[int] = []
    in_main = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP] if in_main else []
    previous = {number: signal.signal(number, lambda got, _: held.append(got)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        for got in held:
            signal.raise_signal(got)


def _size(folder: Path) -> float:
    total = 0
    count = 0
    try:
        for parent, folders, files in os.walk(folder):
            count += len(folders) + len(files)
            if count > MAX_FILES_WRITTEN:
                return float("inf")
            for name in files:
                with suppress(OSError):
                    total += os.lstat(os.path.join(parent, name)).st_blocks * 512
    except RecursionError:
        return float("inf")
    return total

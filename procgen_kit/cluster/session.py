"""Starts or joins Ray quietly. All use of Ray's private API for that is here.

A new Ray cluster's API server asks cloud metadata addresses where it runs, even with the dashboard
and usage statistics off, and nothing public turns it off. tests/cluster/test_network.py guards it.
"""

import atexit
import logging
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray._private import node, ray_constants, state, utils, worker
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from procgen_kit.system import project
from procgen_kit.system.errors import Failed, Refused
from procgen_kit.system.machine import Machine, Node, this_machine

_MAX_SOCKET_FOLDER = 30  # Ray adds about 70 bytes, and a socket's path may have 107


def stay_on_loopback() -> None:
    """Even asking Ray for this node's address would otherwise aim a socket at a public one."""
    if not ray.is_initialized():
        os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
        ray_constants.ENABLE_RAY_CLUSTER = False


def without_outside_calls() -> AbstractContextManager[None]:
    """A node that starts within this has no API server, no autoscaler and no log monitor."""
    unused = dict.fromkeys(("start_api_server", "start_monitor", "start_log_monitor"), _do_nothing)
    return _replaced(node.Node, **unused)


class RaySession(ExitStack):
    """Ends what it has started or joined. A Ray that was running before is left alone."""

    def __init__(self, log_file: Path | None = None) -> None:
        super().__init__()
        self.log_file = log_file
        self.owns_node = False
        if log_file:
            handler = logging.FileHandler(log_file, delay=True, encoding="utf-8")
            self.callback(handler.close)
            for name in ("ray", "ray.rllib", "ray.tune", "ray.train"):
                self.enter_context(_replaced(logging.getLogger(name), handlers=[handler], propagate=False))

    def start(self, store_bytes: int | None, cpus: int = 1, gpus: int = 0) -> None:
        """A private, loopback-only Ray, unless this process has one already."""
        if ray.is_initialized():
            return
        stay_on_loopback()
        if "RAY_AUTH_TOKEN_PATH" not in os.environ and not Path("~/.ray/auth_token").expanduser().exists():
            os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # or Ray writes one to the home
        short = tempfile.gettempdir() if len(tempfile.gettempdir()) < _MAX_SOCKET_FOLDER - 12 else "/tmp"
        folder = Path(tempfile.mkdtemp(prefix="ray", dir=short))
        reaper = [
            sys.executable,
            "-I",
            str(Path(__file__).with_name("reaper.py")),
            str(folder),
            str(os.getpid()),
        ]
        self.callback(subprocess.Popen(reaper, stdin=subprocess.PIPE, start_new_session=True).communicate)
        if self.log_file:
            self.callback(_keep_worker_logs, folder, self.log_file)
        with without_outside_calls():
            self._init(
                address="local",
                num_cpus=cpus,
                num_gpus=gpus,
                include_dashboard=False,
                object_store_memory=store_bytes,
                _temp_dir=str(folder),
            )
        self.owns_node = True

    def join(self, address: str, machine: Machine) -> Machine:
        """Connects to a running cluster, and ships the kit and the user's Python files to its nodes."""
        if address.startswith("ray://"):
            raise Refused(
                "--ray-address: Ray Client is not supported. Run on a cluster node, with HOST:PORT."
            )
        _check_reachable(address)
        code = Path(self.enter_context(tempfile.TemporaryDirectory()))
        for root in reversed(project.code_roots()):
            _copy_python(root, code)
        _copy_python(project.PACKAGE, code / project.PACKAGE.name)
        runtime_env = {"working_dir": str(code), "env_vars": {"PROCGEN_KIT_PROJECT": "."}}
        try:
            self._init(address=address, runtime_env=runtime_env)
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise Refused(f"--ray-address {address}: {error}\nRun this on a node of that cluster.") from None
        free = state.available_resources_per_node().values()
        return replace(machine, cluster=tuple(Node(int(n.get("CPU", 0)), int(n.get("GPU", 0))) for n in free))

    def _init(self, **options: Any) -> None:
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_DISABLE_IMPORT_WARNING="1")
        # Ray would kill runners when the host is short of memory, whoever is using it.
        os.environ.setdefault("RAY_memory_monitor_refresh_ms", "0")
        atexit.register(self.close)
        self.callback(atexit.unregister, self.close)
        # Ray would print the errors of actors that we replace, and take over our handler for SIGTERM.
        self.enter_context(_replaced(worker, print_to_stdstream=_log_message))
        self.callback(ray.shutdown)
        with warnings.catch_warnings(action="ignore"), _replaced(utils, set_sigterm_handler=_do_nothing):
            ray.init(log_to_driver=False, configure_logging=False, **options)


def on_this_node() -> dict[str, Any]:
    """An actor's options where the layout has shared this machine out. Asking Ray for nothing cannot wait."""
    here = ray.get_runtime_context().get_node_id()
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(here, soft=False)}


def visible_gpus(machine: Machine) -> list[str]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",") if visible else [str(index) for index in range(int(machine.gpus) or 1)]


def check_node() -> None:
    """Names the true cause of what would look like a runner's fault."""
    here = worker.global_worker.node
    for name, process in here.dead_processes() if here else ():
        if name in (ray_constants.PROCESS_TYPE_RAYLET, ray_constants.PROCESS_TYPE_GCS_SERVER):
            raise Failed(
                f"Ray's node process ({name}) died with the status {process.returncode}. The kernel may have "
                "killed it for lack of memory. See ray.log in the run's folder, or set num_workers: 0."
            )


@contextmanager
def _replaced(owner: Any, **values: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for name, value in values.items():
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def _do_nothing(*_: Any, **__: Any) -> None:
    pass


def _log_message(data: dict[str, Any], *_: Any, **__: Any) -> None:
    logging.getLogger("ray").warning("\n".join(data.get("lines", [])))


def _check_reachable(address: str) -> None:
    """Ray itself would retry for many minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, ValueError, OverflowError) as error:
        raise Refused(
            f"--ray-address {address}: no Ray cluster answers there ({error}). "
            "Give the HOST:PORT that `ray start --head` printed."
        ) from None


def _copy_python(source: Path, target: Path) -> None:
    for parent, folders, files in os.walk(source):
        here = Path(parent)
        folders[:] = [
            name
            for name in folders
            if name.isidentifier() and name != "outputs" and not (here / name / "pyvenv.cfg").exists()
        ]
        whole = here.relative_to(source).parts[:1] in (("agents",), ("models",))
        for name in files:
            if name.endswith(".py") or (whole and not name.endswith(".pyc")):
                (target / here.relative_to(source)).mkdir(parents=True, exist_ok=True)
                shutil.copyfile(here / name, target / here.relative_to(source) / name)


def _keep_worker_logs(folder: Path, log_file: Path) -> None:
    """Adds what workers printed to the Ray log, before Ray's own folder goes."""
    logs = folder / "session_latest" / "logs"
    try:
        with log_file.open("a", encoding="utf-8") as out:
            for file in sorted({*logs.glob("worker-*"), *logs.glob("*.err")}):
                if text := file.read_text(errors="replace")[-100_000:]:
                    out.write(f"--- {file.name}\n{text}")
    except OSError:  # a full disk must not hide the error that ended the run
        pass


@contextmanager
def quiet_ray() -> Iterator[None]:
    """A Ray for your own Tuner, on this machine, that listens on loopback and calls no outside address."""
    with RaySession() as session:
        machine = this_machine()
        session.start(None, machine.cpus, int(machine.gpus))
        yield

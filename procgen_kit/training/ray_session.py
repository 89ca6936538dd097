"""Starts or joins Ray quietly. All use of Ray's private API for that is here.

A new Ray cluster's API server asks cloud metadata addresses where it runs, even with the dashboard
and usage statistics off, and nothing public turns it off. tests/test_network.py guards this module.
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
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray._private import node, ray_constants

from procgen_kit import project
from procgen_kit.errors import Refused

_MAX_SOCKET_FOLDER = 30  # Ray adds about 70 bytes, and a socket's path may have 107
_session = ExitStack()
_log_file: Path | None = None
atexit.register(_session.close)


def stay_on_loopback() -> None:
    """Even asking Ray for this node's address would otherwise aim a socket at a public one."""
    if not ray.is_initialized():
        os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
        ray_constants.ENABLE_RAY_CLUSTER = False


def start_local_ray(store_bytes: int | None, cpus: int = 1, gpus: int = 0) -> None:
    """A private, loopback-only Ray, unless this process has one already."""
    if ray.is_initialized():
        return
    stay_on_loopback()
    if "RAY_AUTH_TOKEN_PATH" not in os.environ and not Path("~/.ray/auth_token").expanduser().exists():
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # or Ray writes one to the home
    short = tempfile.gettempdir() if len(tempfile.gettempdir()) < _MAX_SOCKET_FOLDER - 12 else "/tmp"
    folder = Path(tempfile.mkdtemp(prefix="ray", dir=short))
    reaper = [sys.executable, "-I", str(Path(__file__).with_name("reaper.py")), str(folder), str(os.getpid())]
    process = subprocess.Popen(reaper, stdin=subprocess.PIPE, start_new_session=True)
    _session.callback(process.communicate)
    _session.callback(_keep_worker_logs, folder)
    unused = dict.fromkeys(("start_api_server", "start_monitor", "start_log_monitor"), mock.DEFAULT)
    with mock.patch.multiple(node.Node, **unused):
        _init(
            address="local",
            num_cpus=cpus,
            num_gpus=gpus,
            include_dashboard=False,
            object_store_memory=store_bytes,
            _temp_dir=str(folder),
        )


def join_cluster(address: str) -> None:
    """Connects to a running cluster, and ships the kit and the user's Python files to its nodes."""
    if address.startswith("ray://"):
        raise Refused("--ray-address: Ray Client is not supported. Run on a cluster node, with HOST:PORT.")
    _check_reachable(address)
    code = Path(_session.enter_context(tempfile.TemporaryDirectory()))
    for root in reversed(project.code_roots()):
        _copy_python(root, code)
    _copy_python(project.PACKAGE, code / project.PACKAGE.name)
    runtime_env = {"working_dir": str(code), "env_vars": {"PROCGEN_KIT_PROJECT": "."}}
    try:
        _init(address=address, runtime_env=runtime_env)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise Refused(f"--ray-address {address}: {error}\nRun this on a node of that cluster.") from None


@contextmanager
def ray_scope() -> Iterator[None]:
    """Stops the Ray that the kit starts within it. A Ray that was running before is left alone."""
    ours = not ray.is_initialized()
    try:
        yield
    finally:
        if ours:
            _session.close()


def log_ray_to(path: Path) -> None:
    global _log_file
    _log_file = path
    handler = logging.FileHandler(path, delay=True, encoding="utf-8")
    for name in ("ray", "ray.rllib", "ray.tune", "ray.train"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False


def _init(**options: Any) -> None:
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_DISABLE_IMPORT_WARNING="1")
    # Ray would kill runners when the host is short of memory, whoever is using it.
    os.environ.setdefault("RAY_memory_monitor_refresh_ms", "0")
    _session.callback(ray.shutdown)
    # Ray would replace our handler for SIGTERM, and print the errors of actors that we replace.
    with warnings.catch_warnings(), mock.patch("ray._private.utils.set_sigterm_handler"):
        warnings.simplefilter("ignore")
        ray.init(log_to_driver=False, configure_logging=False, **options)
    _session.enter_context(mock.patch("ray._private.worker.print_to_stdstream", _log_message))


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


def _keep_worker_logs(folder: Path) -> None:
    """Adds what workers printed to the Ray log, before Ray's own folder goes."""
    logs = folder / "session_latest" / "logs"
    try:
        with open(_log_file or os.devnull, "a", encoding="utf-8") as out:
            for file in sorted({*logs.glob("worker-*"), *logs.glob("*.err")}):
                if text := file.read_text(errors="replace")[-100_000:]:
                    out.write(f"--- {file.name}\n{text}")
    except OSError:  # a full disk must not hide the error that ended the run
        pass

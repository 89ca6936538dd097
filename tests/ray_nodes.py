"""A real Ray cluster on one machine. It needs a network of its own, for the nodes' addresses."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
from helpers import QUICK_START, ROOT, wait_for

HEAD, SECOND = "10.99.0.1", "10.99.0.2"  # both on this network's loopback device
ADDRESS = f"{HEAD}:6390"
ENV = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
ENV.update(PYTHONPATH=str(QUICK_START), RAY_AUTH_MODE="token", RAY_AUTH_TOKEN="a" * 64)
ENV["RAY_health_check_period_ms"] = "300"  # or it takes Ray 15 s to believe in a node's death


def node(ip, scratch, *options):
    subprocess.run(["ip", "address", "replace", f"{ip}/32", "dev", "lo"], check=True)
    command = [sys.executable, "-m", "procgen_kit.cluster.node", "--block", "--num-cpus=1", *options]
    command += [f"--node-ip-address={ip}", "--object-store-memory=200000000"]
    log = Path(tempfile.mkstemp(dir=scratch)[1])
    process = psutil.Popen(
        command, cwd=ROOT, env={**ENV, "PYTHONUNBUFFERED": "1"}, stdout=log.open("w"), stderr=sys.stderr
    )
    wait_for(lambda: "Ray runtime started" in log.read_text() or process.poll() is not None)
    assert process.poll() is None
    return process


def second_node(scratch):
    return node(SECOND, scratch, f"--address={ADDRESS}")


@contextmanager
def head_node(scratch):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        quiet = ["--include-dashboard=false", "--disable-usage-stats"]
        head = node(HEAD, scratch, "--head", "--port=6390", f"--temp-dir={folder}", *quiet)
        yield
        head.terminate()
        head.wait()

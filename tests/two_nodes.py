"""Starts a two-node Ray cluster, and kills its second node under a run and under a sweep.

It must run in a network of its own: a stock Ray cluster calls cloud metadata addresses.
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
from helpers import KIT, wait_for
from toys import tallied

repository, scratch = map(Path, sys.argv[1:])
HEAD, SECOND = "10.99.0.1", "10.99.0.2"  # both on this network's loopback device
ADDRESS = f"{HEAD}:6390"
env = {key: value for key, value in os.environ.items() if not key.startswith(("PYTHONPATH", "RAY_"))}
env.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN="a" * 64)


def node(ip, *options):
    subprocess.run(["ip", "address", "replace", f"{ip}/32", "dev", "lo"], check=True)
    command = [Path(sys.executable).with_name("ray"), "start", "--block", "--num-cpus=1", *options]
    command += [f"--node-ip-address={ip}", "--object-store-memory=200000000"]
    log = Path(tempfile.mkstemp(dir=scratch)[1])
    process = psutil.Popen(
        command, env={**env, "PYTHONUNBUFFERED": "1"}, stdout=log.open("w"), stderr=sys.stderr
    )
    wait_for(lambda: "Ray runtime started" in log.read_text() or process.poll() is not None)
    assert process.poll() is None
    return process


def with_second_node_killed(name, *arguments):
    second = node(SECOND, f"--address={ADDRESS}")
    command = [
        *KIT,
        *arguments,
        f"{name}.yaml",
        "--ray-address",
        ADDRESS,
        "--output",
        scratch / name,
        "--json",
    ]
    driver = subprocess.Popen(command, cwd=repository, env=env, stdout=subprocess.PIPE)

    def steps_on_second_node():
        assert driver.poll() is None, "it ended before the second node had played"
        there = {process.pid for process in second.children(recursive=True)}
        return sum(process in there for process, _ in tallied(scratch / f"{name}.tally"))

    wait_for(lambda: steps_on_second_node() > 50)
    for process in [second, *second.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    return json.loads(driver.communicate()[0])


with tempfile.TemporaryDirectory(dir="/tmp") as ray_folder:
    head = node(
        HEAD,
        "--head",
        "--port=6390",
        "--include-dashboard=false",
        "--disable-usage-stats",
        f"--temp-dir={ray_folder}",
    )
    trained = with_second_node_killed("run", "train", "--set", "config.num_workers=2")
    swept = with_second_node_killed("sweep", "sweep", "--seeds", "2", "--episodes", "2")
    head.terminate()
    head.wait()
print(json.dumps([trained, swept]))

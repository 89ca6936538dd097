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
ADDRESS = "127.0.0.1:6390"
env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
env.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_AUTH_MODE="token", RAY_AUTH_TOKEN="a" * 64)


def node(*options):
    command = [Path(sys.executable).with_name("ray"), "start", "--block", "--num-cpus=1", *options]
    command += ["--object-store-memory=200000000"]
    log = Path(tempfile.mkstemp(dir=scratch)[1])
    process = psutil.Popen(
        command, env={**env, "PYTHONUNBUFFERED": "1"}, stdout=log.open("w"), stderr=sys.stderr
    )
    wait_for(lambda: "Ray runtime started" in log.read_text())
    return process


def with_second_node_killed(name, *arguments):
    second = node(f"--address={ADDRESS}")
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

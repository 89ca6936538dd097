"""Starts a two-node Ray cluster, and kills its second node under a run and under a sweep.

It must run in a network of its own: a stock Ray cluster calls cloud metadata addresses.
"""

import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
from helpers import KIT, wait_for
from ray_nodes import ADDRESS, ENV, head_node, second_node
from toys import tallied

repository, scratch = map(Path, sys.argv[1:])


def with_second_node_killed(name, *arguments):
    second = second_node(scratch)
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
    driver = subprocess.Popen(command, cwd=repository, env=ENV, stdout=subprocess.PIPE)

    def steps_on_second_node():
        assert driver.poll() is None, "it ended before the second node had played"
        there = {process.pid for process in second.children(recursive=True)}
        return sum(process in there for process, _ in tallied(scratch / f"{name}.tally"))

    wait_for(lambda: steps_on_second_node() > 50)
    for process in [second, *second.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    return json.loads(driver.communicate()[0])


with head_node(scratch):
    trained = with_second_node_killed("run", "train", "--set", "config.num_workers=2")
    swept = with_second_node_killed("sweep", "sweep", "--seeds", "2", "--episodes", "2")
print(json.dumps([trained, swept]))

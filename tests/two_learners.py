"""Trains with a learner on each of two Ray nodes, and prints the runs' summaries."""

import json
import os
import sys
from pathlib import Path

import ray_nodes
from helpers import LAPTOP, ROOT, toy, wait_for

scratch, summaries = Path(sys.argv[1]), {}
ray_nodes.ENV["PYTHONPATH"] += os.pathsep + str(ROOT / "tests")
os.environ.update(ray_nodes.ENV)

import ray  # noqa: E402 (it reads the token when it is imported)

from procgen_kit.api import launch  # noqa: E402
from procgen_kit.cluster.session import RaySession  # noqa: E402

with ray_nodes.head_node(scratch):
    second = ray_nodes.second_node(scratch)
    with RaySession() as session:
        machine = session.join(ray_nodes.ADDRESS, LAPTOP)

        def train(name, learners=2, **options):
            wait_for(lambda: ray.available_resources().get("CPU") == 2)
            experiment = toy(num_learners=learners, **options)
            summaries[name] = launch.train(experiment, scratch / name, machine=machine)

        fixed = {"top": {"run": "toys:Fixed"}, "clip_param": 0.2, "num_sgd_iter": 2, "lr": 0.05}
        train("fixed", steps=256, log=str(scratch / "fixed.log"), **fixed)
        train("resumed", 1, steps=192, normalize_rewards=True)
        train("resumed", steps=384, normalize_rewards=True)
        for how in ("crash", "raise", "nan"):
            train(how, top={"run": "toys:Lonely", "checkpoint_freq": 1}, how=how)
    second.terminate()
print(json.dumps(summaries))

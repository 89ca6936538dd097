"""The kit's speed once it has warmed up: python -m benchmarks.steady SECONDS EXPERIMENT [KEY=VALUE]..."""

import json
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch

from procgen_kit.config.loader import Draft, parse_overrides
from procgen_kit.config.schema import Stop
from procgen_kit.system.machine import this_machine
from procgen_kit.training.advice import PHASES
from procgen_kit.training.plan import make_plan
from procgen_kit.training.replica import Replica
from procgen_kit.training.trainer import Trainer


def main(seconds: float, path: Path, assignments: list[str]) -> None:
    experiment, _ = Draft.read(path).with_values(parse_overrides(assignments)).check()
    plan = make_plan(experiment, this_machine())
    plan.experiment.stop = Stop(2**62)
    with closing(Trainer(plan)) as trainer:
        trainer.build()
        # Until the optimiser has made five steps, after which its graphs are recorded.
        while trainer.counters.updates < 2 or (
            plan.experiment.config.cuda_graphs and trainer.replica.optimizer_steps < 5
        ):
            trainer.step()
        start = replace(trainer.counters)
        now = trainer.counters
        while now.train_seconds - start.train_seconds < seconds:
            trainer.step()
        assert isinstance(trainer.replica, Replica)
        graphs = list(trainer.replica.network.compute.graphs.entries.values())
    spent = now.train_seconds - start.train_seconds
    result = {
        "steps_per_second": (now.trained_steps - start.trained_steps) / spent,
        "shares": {
            p: round((getattr(now, f"{p}_seconds") - getattr(start, f"{p}_seconds")) / spent, 2)
            for p in PHASES
        },
        "graphs": sum(entry.captured is not None for entry in graphs),
        "graphs_refused": sum(entry.refused for entry in graphs),
        "precision": plan.experiment.config.precision,
        "gpu_mb": torch.cuda.max_memory_reserved() / 1e6 if plan.layout.num_gpus else None,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(float(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])

"""Trains a few updates on the GPU with and without CUDA graphs, for `doctor`."""

import time
from contextlib import closing

import torch

import procgen_kit
from procgen_kit.config.loader import Draft
from procgen_kit.system import project
from procgen_kit.system.checks import Finding
from procgen_kit.system.errors import describe
from procgen_kit.system.machine import Machine, nvidia_hardware
from procgen_kit.training.plan import make_plan
from procgen_kit.training.replica import Replica
from procgen_kit.training.trainer import Trainer

WARM_UPDATES = 4
TIMED_UPDATES = 4
TOLERANCE = 0.05  # of the way that the weights have moved
# The default recipe, with a smaller batch.
OVERRIDES = {
    "config.env_config.env_name": "starpilot",
    "config.num_workers": 0,
    "config.deterministic": True,
    "config.train_batch_size": 1024,
}


def compare_graphs(machine: Machine) -> Finding:
    """Its message has all that a bug report needs."""
    versions = f"procgen-kit {procgen_kit.__version__}, torch {torch.__version__}, CUDA {torch.version.cuda}"
    card = f"{torch.cuda.get_device_name(0)}, capability {machine.gpu_capability}"
    setting = f"{versions}, driver {nvidia_hardware()[1]}, {card}"
    fix = "Train with --set config.cuda_graphs=false, and report this finding as a bug."
    try:
        (eager, slow, _), (graphed, fast, notice) = (_train(machine, graphs) for graphs in (False, True))
    except Exception as error:
        return Finding("graphs", "error", f"{setting}: training failed. {describe(error)}", fix)
    gap = float((graphed - eager).norm() / eager.norm())
    agree = gap <= TOLERANCE
    message = (
        f"{setting}: {WARM_UPDATES + TIMED_UPDATES} updates with and without CUDA graphs "
        f"{'agree' if agree else 'DIFFER'} (the weights' changes lie {gap:.2%} apart), "
        f"at {fast:,.0f} and {slow:,.0f} steps/s. {notice or ''}"
    ).strip()
    if agree and not notice:
        return Finding("graphs", "ok", message)
    return Finding("graphs", "warning" if agree else "error", message, fix)


def _train(machine: Machine, graphs: bool) -> tuple[torch.Tensor, float, str | None]:
    """How the weights changed, the steps a second, and why no graph was used, if so."""
    draft = Draft.read(project.starter() / project.DEFAULT_EXPERIMENT)
    experiment, _ = draft.with_values(OVERRIDES | {"config.cuda_graphs": graphs}).check()
    with closing(Trainer(make_plan(experiment, machine))) as trainer:
        trainer.build()

        def weights_after(updates: int) -> torch.Tensor:
            for _ in range(updates):
                trainer.step()
            return torch.cat([tensor.cpu().flatten() for tensor in trainer.replica.tensors()[0].values()])

        first = weights_after(0)
        weights_after(WARM_UPDATES)
        started = time.perf_counter()
        change = weights_after(TIMED_UPDATES) - first
        speed = TIMED_UPDATES * experiment.batch_game_steps / (time.perf_counter() - started)
        assert isinstance(trainer.replica, Replica)
        return change, speed, trainer.replica.network.compute.graphs.notice

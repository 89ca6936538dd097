"""Starts a run. Ray is imported only for a layout with workers or several learners, or for a cluster."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from procgen_kit.config.schema import Experiment
from procgen_kit.runs import resuming
from procgen_kit.system.machine import Machine, this_machine
from procgen_kit.training.plan import Plan, make_plan
from procgen_kit.training.run import Hooks, run


def train(
    experiment: Experiment,
    output: Path | None = None,
    *,
    fresh: bool = False,
    ray_address: str | None = None,
    machine: Machine | None = None,
    **hooks: Any,
) -> dict[str, Any]:
    if not (output or fresh):
        output = resuming.unfinished_run(experiment)
    if output and not fresh:
        experiment = resuming.as_begun(experiment, output)
    with planned(experiment, machine, ray_address) as plan:
        if plan.needs_ray:
            from procgen_kit.cluster.remote import remote

            hooks["remote"] = remote
        return run(experiment, plan, output, fresh, Hooks(**hooks))


@contextmanager
def planned(experiment: Experiment, machine: Machine | None, ray_address: str | None) -> Iterator[Plan]:
    machine = machine or this_machine()
    with ExitStack() as stack:
        if ray_address:
            from procgen_kit.cluster.session import RaySession

            machine = stack.enter_context(RaySession()).join(ray_address, machine)
        yield make_plan(experiment, machine)

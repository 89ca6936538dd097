"""Measures worker layouts with the user's own model, on this machine."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any

from procgen_kit.config import layout as layouts
from procgen_kit.config.schema import LAYOUT_KEYS, Experiment, Stop
from procgen_kit.system.errors import Failed
from procgen_kit.system.machine import Machine, this_machine
from procgen_kit.system.threads import Cancelled
from procgen_kit.training.plan import Plan, make_plan
from procgen_kit.training.trainer import Remote, Trainer

COMPETITION_SECONDS = 7200
MIN_SECONDS_EACH = 2.0


def candidates(experiment: Experiment, machine: Machine) -> list[layouts.Layout]:
    """What `auto` picks, then the other layouts, nearest first: time may run out before the last."""
    free = {key: "auto" for key in LAYOUT_KEYS if key != "num_gpus"} | {"num_learners": 1}
    config = experiment.with_config(**free).config
    automatic, _ = layouts.choose_layout(config, machine)
    most = sum(automatic.envs)
    found = {}
    for workers in (count for count in (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32) if count < machine.cpus):
        for total in (most, most // 2, most // 4):
            envs = max(1, math.ceil(total / max(1, workers)))
            layout, _ = layouts.choose_layout(
                replace(config, num_workers=workers, num_envs_per_worker=envs), machine
            )
            found[layout] = (-sum(layout.envs), abs(layout.num_workers - automatic.num_workers))
    return [automatic, *sorted(found.keys() - {automatic}, key=lambda layout: found[layout])]


def measure(plan: Plan, seconds: float, deadline: float, remote: Remote | None) -> float | None:
    """Trained steps/s after one update to warm up. None if the deadline leaves no whole update."""
    plan.experiment.stop = Stop(2**62)
    plan.experiment.config.evaluation_interval = None
    marks: list[tuple[float, int]] = []
    with closing(Trainer(plan, remote)) as trainer, suppress(Cancelled):
        trainer.watchdog.cancel(deadline - time.monotonic())
        trainer.build()
        trainer.start_acting()
        marks.append((time.monotonic(), 0))
        while len(marks) < 3 or marks[-1][0] - marks[0][0] < seconds:
            trainer.step()
            if trainer.finished:
                break
            marks.append((time.monotonic(), trainer.counters.trained_steps))
    if len(marks) < 2:
        return None
    start, before = marks[1 if len(marks) > 2 else 0]
    end, after = marks[-1]
    return (after - before) / (end - start)


def tune(
    experiment: Experiment, seconds: float, on_result: Callable[[dict[str, Any]], None]
) -> dict[str, Any]:
    deadline = time.monotonic() + seconds
    machine = this_machine()
    todo = candidates(experiment, machine)
    results: list[dict[str, Any]] = []
    overhead = {False: 1.0, True: 10.0}  # seconds to start without and with workers, until timed
    with ExitStack() as stack:
        for index, layout in enumerate(todo):
            started = time.monotonic()
            remote = layout.num_workers > 0
            left = deadline - started
            if results and left < overhead[remote] + MIN_SECONDS_EACH:
                continue
            spare = left - sum(overhead[later.num_workers > 0] for later in todo[index:])
            share = max(MIN_SECONDS_EACH, spare / (len(todo) - index))
            plan = make_plan(experiment.with_config(**layout.keys), machine)
            speed = measure(plan, share, deadline, _with_ray(stack, plan) if remote else None)
            overhead[remote] = max(0.0, time.monotonic() - started - share)
            if speed:
                results.append(
                    {
                        **layout.keys,
                        "total_envs": sum(layout.envs),
                        "steps_per_second": speed,
                        "auto": index == 0,
                    }
                )
                on_result(results[-1])
    if not results:
        raise Failed(f"Not one update ended within {seconds:g} s. Raise --seconds.")
    best = max(results, key=lambda result: result["steps_per_second"])
    needed = experiment.stop.timesteps_total / best["steps_per_second"]
    limit = experiment.stop.time_total_s or COMPETITION_SECONDS
    return {
        "results": results,
        "best": best,
        "not_measured": len(todo) - len(results),
        "budget_steps": experiment.stop.timesteps_total,
        "budget_seconds": needed,
        "time_limit_s": limit,
        "fits_time_limit": needed <= limit,
    }


def _with_ray(stack: ExitStack, plan: Plan) -> Remote:
    """Ray starts once, for the first layout that needs it."""
    from procgen_kit.cluster.remote import remote
    from procgen_kit.cluster.session import RaySession

    stack.enter_context(RaySession()).start(plan.store_bytes)
    return remote

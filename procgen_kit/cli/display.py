"""Shows a training run while it goes, and its results when it ends."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.progress import BarColumn, Progress, TextColumn

from procgen_kit.cli.output import err, interval, out, print_table
from procgen_kit.config.schema import Stop
from procgen_kit.training.advice import duration

LOG_LINE_SECONDS = 15


@contextmanager
def live_progress(stop: Stop) -> Iterator[Callable[[dict[str, float]], None]]:
    """A bar in a terminal; in a log, a line every few seconds."""
    bar = Progress(BarColumn(16), TextColumn("{task.description}"), console=err, refresh_per_second=1)
    task = bar.add_task("", total=1)
    printed, tested = -math.inf, ""

    def show(row: dict[str, float]) -> None:
        nonlocal printed, tested
        speed = row["trained_steps"] / max(row["train_seconds"], 1e-9)
        left = (stop.timesteps_total - row["env_steps"]) / max(speed, 1e-9)
        left = max(0, min(left, (stop.time_total_s or math.inf) - row["train_seconds"]))
        mean = "-" if math.isnan(row["mean_return"]) else f"{row['mean_return']:.2f}"
        text = f"{row['env_steps']:,.0f} steps  {row['steps_per_second']:,.0f}/s  return {mean}"
        tested = tested if math.isnan(row["test_return"]) else f"  test {row['test_return']:.2f}"
        text += tested
        text += f"  {duration(left)} left" if speed else ""
        if err.is_terminal:
            bar.update(task, description=text, completed=row["train_seconds"] / (row["train_seconds"] + left))
            bar.start()
        elif time.monotonic() - printed >= LOG_LINE_SECONDS:
            printed = time.monotonic()
            err.print(text)

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()


def print_summary(summary: dict[str, Any]) -> None:
    endings = {
        "steps": "Finished: the step budget is spent.",
        "time": "Finished: the time limit is reached.",
        "interrupted": "Interrupted and saved. Repeat the command to go on.",
    }
    if summary["stop_reason"] == "failed":
        err.print(f"Training failed. {summary['error']}", style="red")
        if summary["checkpoint"]:
            err.print(
                f"The checkpoint {summary['checkpoint']} is intact. Repeat the command to go on from it."
            )
        else:
            err.print("Nothing was saved. Mend the cause, then start again with --fresh.")
        return
    ending = endings[summary["stop_reason"]]
    if not summary["trained_steps"]:
        ending = "It stopped before its first update, so the weights have learnt nothing."
    out.print(ending, style="bold")
    out.print(
        f"{summary['trained_steps']:,} trained steps in {duration(summary['train_seconds'])}, "
        f"{summary['steps_per_second']:,.0f} steps/s. Run: {summary['run']}"
    )
    if summary["trained_steps"]:
        total = summary["train_seconds"]
        out.print(
            "Time: "
            + ", ".join(
                f"{name} {seconds / total:.0%}" for name, seconds in summary["time_split"].items() if seconds
            )
            + "."
        )
        out.print(f"Bottleneck: {summary['bottleneck']}. {summary['advice']}")


def print_score(result: dict[str, Any]) -> None:
    parts = {result["on"]: result}
    if "on_training_levels" in result:
        parts["training levels"] = result["on_training_levels"]
    if conditions := result["conditions"]:
        out.print(f"With {', '.join(f'{k}={v}' for k, v in conditions.items())}. This score is not stored.")
    rows = [
        [part["game"], name, str(part["episodes"]), interval(part), number(part["normalized_score"], 3)]
        for name, part in parts.items()
    ]
    print_table(["game", "on", "episodes", "mean return", "normalised"], rows)


def number(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:,.{digits}f}"

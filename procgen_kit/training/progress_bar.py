"""Shows a run while it goes: a bar in a terminal or a notebook, and in a log a line every few seconds."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from procgen_kit.config.schema import Stop
from procgen_kit.runs.progress import Row
from procgen_kit.training.advice import duration

LOG_LINE_SECONDS = 15


@contextmanager
def live_progress(stop: Stop, console: Console) -> Iterator[Callable[[Row], None]]:
    bar = Progress(BarColumn(16), TextColumn("{task.description}"), console=console, refresh_per_second=1)
    task = bar.add_task("", total=1)
    cell = (
        import_module("IPython.display").display({}, raw=True, display_id=True)
        if console.is_jupyter
        else None
    )
    printed, tested = -math.inf, ""

    def show(row: Row) -> None:
        nonlocal printed, tested
        speed = row["trained_steps"] / max(row["train_seconds"], 1e-9)
        left = (stop.timesteps_total - row["env_steps"]) / max(speed, 1e-9)
        left = max(0, min(left, (stop.time_total_s or math.inf) - row["train_seconds"]))
        mean = "-" if math.isnan(row["mean_return"]) else f"{row['mean_return']:.2f}"
        tested = tested if math.isnan(row["test_return"]) else f"  test {row['test_return']:.2f}"
        text = f"{row['env_steps']:,.0f} steps  {row['steps_per_second']:,.0f}/s  return {mean}{tested}"
        text += f"  {duration(left)} left" if speed else ""
        done = row["train_seconds"] / (row["train_seconds"] + left)
        if cell:
            cell.update(
                {"text/plain": text, "text/html": f'<progress value="{done:.3f}"></progress> {text}'},
                raw=True,
            )
        elif console.is_terminal:
            bar.update(task, description=text, completed=done)
            bar.start()
        elif time.monotonic() - printed >= LOG_LINE_SECONDS or not math.isnan(row["test_return"]):
            printed = time.monotonic()
            console.print(text)

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()

"""Shows a run while it goes: a bar in a terminal or a notebook, and in a log a line every few seconds."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from procgen_kit.config.schema import Stop
from procgen_kit.runs.progress import Row
from procgen_kit.training.advice import duration

LOG_LINE_SECONDS = 15
SPEED_SECONDS = 120  # the time left goes by the speed of so many, and never by that before a resume


@contextmanager
def live_progress(stop: Stop, console: Console) -> Iterator[Callable[[Row], None]]:
    bar = Progress(BarColumn(16), TextColumn("{task.description}"), console=console, refresh_per_second=1)
    task = bar.add_task("", total=1)
    cell = (
        import_module("IPython.display").display({}, raw=True, display_id=True)
        if console.is_jupyter
        else None
    )
    printed = -math.inf
    tested = ""
    recent = deque[Row]()

    def show(row: Row) -> None:
        nonlocal printed, tested
        recent.append(row)
        while len(recent) > 2 and row["train_seconds"] - recent[1]["train_seconds"] > SPEED_SECONDS:
            recent.popleft()
        steps, seconds = (row[key] - recent[0][key] for key in ("trained_steps", "train_seconds"))
        speed = steps / seconds if seconds else row["steps_per_second"]
        left = (stop.timesteps_total - row["env_steps"]) / max(speed, 1e-9)
        left = max(0, min(left, (stop.time_total_s or math.inf) - row["train_seconds"]))
        mean = "-" if math.isnan(row["mean_return"]) else f"{row['mean_return']:.2f}"
        tested = tested if math.isnan(row["test_return"]) else f"  test {row['test_return']:.2f}"
        text = f"{row['env_steps']:,.0f} steps  {row['steps_per_second']:,.0f}/s  return {mean}{tested}"
        text += (
            f"  score {row['normalized_score']:.3f}"
            if math.isfinite(row.get("normalized_score", math.nan))
            else ""
        )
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

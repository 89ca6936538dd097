"""Says where a run's time goes, and warns when its speed is not enough."""

from collections import deque
from statistics import median
from typing import Any

from procgen_kit.config.schema import Stop
from procgen_kit.runs.progress import Counters

PHASES = ("env", "inference", "transfer", "learning", "waiting", "evaluation")


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def bottleneck(seconds: dict[str, float], overlapped: bool) -> str:
    """The longest phase. Where acting runs beside learning, it counts only if the learner waits for it."""
    sides = {
        "learner": max(seconds["learning"], seconds["transfer"]),
        **{phase: seconds.get(phase, 0) for phase in ("env", "inference", "evaluation")},
    }
    if overlapped:
        starved = seconds["waiting"] > 0.25 * (seconds["learning"] + seconds["transfer"])
        sides |= {"learner": 0} if starved else {"env": 0, "inference": 0}
    return max(sides, key=lambda side: sides[side])


def profile(counters: Counters, overlapped: bool, on_gpu: bool) -> dict[str, Any]:
    seconds = {phase: round(getattr(counters, f"{phase}_seconds"), 3) for phase in PHASES}
    side = bottleneck(seconds, overlapped)
    advice = {
        "learner": "More workers will not help. Use a GPU, a smaller model, or fewer passes (num_sgd_iter).",
        "env": "Give the games more cores (num_workers, env_threads), or lighten the wrappers.",
        "inference": "Act on more envs at once, on more workers, or on a GPU (num_gpus_per_worker).",
        "evaluation": "Raise evaluation_interval, or lower evaluation_num_episodes.",
    }[side]
    if side == "learner" and seconds["transfer"] > seconds["learning"]:
        advice = (
            "Moving batches costs more than learning from them: stack fewer frames, or try num_workers: 0."
        )
    elif side == "learner" and on_gpu:
        advice = "More workers will not help. Try torch_compile: true, a larger minibatch, or fewer passes."
    elif side in ("env", "inference"):
        beside = "Env and inference run beside learning, and together keep it waiting. " if overlapped else ""
        advice = f"{beside}{advice} `tune` finds the best."
    return {"time_split": seconds, "bottleneck": side, "advice": advice}


class SpeedWatch:
    """Judges speed over windows long enough to hold a few updates, and warns once for each event."""

    WINDOW_SECONDS = 15.0

    def __init__(self, stop: Stop, start: Counters) -> None:
        self.stop = stop
        self.first = self.mark = (start.trained_steps, start.train_seconds)
        self.speeds: deque[float] = deque(maxlen=20)
        self.warned_budget = self.collapsed = False

    def warnings(self, now: Counters) -> list[str]:
        steps = now.trained_steps - self.mark[0]
        seconds = now.train_seconds - self.mark[1]
        limit = self.stop.time_total_s
        if seconds < min(self.WINDOW_SECONDS, (limit or float("inf")) / 4) or not steps:
            return []
        self.mark = (now.trained_steps, now.train_seconds)
        speed = steps / seconds
        found = []
        usual = median(self.speeds) if len(self.speeds) >= 2 else 0.0
        if speed < usual / 2 and not self.collapsed:
            found.append(
                f"Throughput collapsed from {usual:,.0f} to {speed:,.0f} steps/s. Look for another "
                "process on these cores, or for swapping. (PPG's auxiliary phase also does this.)"
            )
        self.collapsed = speed < usual / 2
        self.speeds.append(speed)
        average = (now.trained_steps - self.first[0]) / (now.train_seconds - self.first[1])
        reach = now.env_steps + average * (limit - now.train_seconds) if limit else float("inf")
        if limit and reach < self.stop.timesteps_total and not self.warned_budget:
            self.warned_budget = True
            found.append(
                f"This run will miss its step budget: at {average:,.0f} steps/s it reaches about "
                f"{reach:,.0f} of {self.stop.timesteps_total:,} steps in {duration(limit)}. It needs "
                f"{self.stop.timesteps_total / limit:,.0f} steps/s. Outside a competition, raise "
                "stop.time_total_s. Otherwise try `tune`, a smaller model or fewer passes. Its schedules "
                "will speed up, so that they end in time."
            )
        return found

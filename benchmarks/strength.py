"""Trains and scores an experiment on the six public games of round 2, beside the published figures.

It is a sweep in a folder of its own, so repeating the command goes on from what is done.
"""

import argparse
import hashlib
import json
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

from procgen_kit.cli.output import print_table
from procgen_kit.config.games import normalize
from procgen_kit.config.loader import Draft, parse_overrides
from procgen_kit.reporting.published import ppo_at
from procgen_kit.runs import folder
from procgen_kit.scoring.statistics import Estimate, return_interval, weighted_interval
from procgen_kit.system import project
from procgen_kit.system.errors import Refused
from procgen_kit.system.files import read_json

# The best graded returns at 8M steps that a finalist published (ttumiel/procgen-competition).
FINALIST = {
    "coinrun": 9.26,
    "bigfish": 26.28,
    "miner": 9.78,
    "chaser": 10.79,
    "starpilot": 61.9,
    "plunder": 7.45,
}


def sweep(arguments: list[str], seconds: float | None) -> list[dict[str, Any]]:
    with subprocess.Popen(
        [sys.executable, "-m", "procgen_kit", "sweep", *arguments, "--json"], stdout=subprocess.PIPE
    ) as child:
        try:
            printed, _ = child.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            child.terminate()  # the trials under way save.
            printed, _ = child.communicate()
        except KeyboardInterrupt:  # the terminal has told the sweep too
            printed, _ = child.communicate()
    result = json.loads(printed or "{}")
    if "trials" not in result:
        raise SystemExit(result.get("error", "It was stopped before the sweep began."))
    return list(result["trials"])


def published_ppo(game: str, steps: int, levels: int) -> float | None:
    point = ppo_at(game, levels, steps)
    return point[1] if point and abs(point[0] / steps - 1) < 0.02 else None


def samples(runs: list[Path], over_seeds: bool) -> list[float]:
    """What an interval is taken over: the seeds' means if every game has several, or else the episodes."""
    scores: Any = [read_json(run / folder.SCORE) for run in runs]
    return (
        [s["mean_return"] for s in scores]
        if over_seeds
        else [value for s in scores for value in s["returns"]]
    )


def shown(estimate: Estimate, digits: int) -> str:
    mean, interval = estimate
    return f"{mean:.{digits}f}" + (
        f" ({interval[0]:.{digits}f} to {interval[1]:.{digits}f})" if interval else ""
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", nargs="?", default="experiments/competitive.yaml")
    parser.add_argument("--games", default=",".join(FINALIST), metavar="A,B")
    parser.add_argument("--steps", type=lambda text: int(float(text)), help="The budget of each run.")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--seconds", type=float, help="Stop after so long, and keep what is done.")
    parser.add_argument("--episodes", type=int, default=1000)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    values = [
        "stop.time_total_s=null",
        *([f"stop.timesteps_total={options.steps}"] if options.steps else []),
        *options.set,
    ]
    try:
        experiment, _ = (
            Draft.read(project.find_file(options.experiment)).with_values(parse_overrides(values)).check()
        )
    except Refused as refusal:
        raise SystemExit(str(refusal)) from None
    identity = hashlib.sha256(json.dumps([experiment.to_data(), options.episodes]).encode()).hexdigest()[:8]
    output = project.outputs() / f"strength-{folder.slug(experiment.name)}-{identity}"
    arguments = [
        options.experiment,
        f"--games={options.games}",
        f"--seeds={options.seeds}",
        f"--output={output}",
    ]
    trials = sweep(
        [*arguments, f"--episodes={options.episodes}", *(f"--set={each}" for each in values)], options.seconds
    )

    env = experiment.config.env_config
    mode = env["distribution_mode"]
    steps = experiment.stop.timesteps_total
    done: dict[str, list[Path]] = {}
    for trial in (trial for trial in trials if trial["status"] == "scored"):
        done.setdefault(trial["game"], []).append(Path(trial["run"]))
    over_seeds = all(len(runs) > 1 for runs in done.values())
    games: dict[str, Any] = {}
    scores: Any = {}
    for game, runs in done.items():
        returns = samples(runs, over_seeds)
        easy = mode == "easy"
        scores[game] = [normalize(game, mode, value) for value in returns]
        mean_return, interval = return_interval([returns])
        bounds: Any = interval and [normalize(game, mode, bound) for bound in interval]
        games[game] = {
            "seeds": len(runs),
            "return": (mean_return, interval),
            "score": (fmean(scores[game]), bounds),
            "training_return": fmean(
                (read_json(run / folder.SUMMARY) or {})["mean_return"] or 0 for run in runs
            ),
            "published_ppo": published_ppo(game, steps, env["num_levels"]) if easy else None,
            "finalist_at_8m": FINALIST.get(game) if easy else None,
        }
    mean = weighted_interval(list(scores.values()), [1] * len(scores)) if scores else None
    others = ("training_return", "published_ppo", "finalist_at_8m")
    rows = [
        [
            game,
            str(row["seeds"]),
            shown(row["return"], 2),
            shown(row["score"], 3),
            *("-" if row[k] is None else f"{row[k]:.2f}" for k in others),
        ]
        for game, row in games.items()
    ]
    if mean:
        means: Any = [
            [row[key] is not None and normalize(game, mode, row[key]) for game, row in games.items()]
            for key in others
        ]
        rows.append(
            [
                "mean score",
                "",
                "",
                shown(mean, 3),
                *("-" if any(v is False for v in each) else f"{fmean(each):.3f}" for each in means),
            ]
        )
    print_table(
        ["game", "seeds", "return", "score", "training return", "published PPO", "finalist, 8M steps"], rows
    )
    left = [trial["name"] for trial in trials if trial["status"] != "scored"]
    print(f"{steps:,} steps. The 95% intervals are over {'seeds' if over_seeds else 'episodes, not seeds'}.")
    print(f"Runs: {output}")
    if left:
        print(f"Not done: {', '.join(left)}. Repeat the command to go on.")
    print(
        json.dumps(
            {
                "experiment": experiment.name,
                "steps": steps,
                "games": games,
                "mean_score": mean,
                "not_done": left,
            }
        )
    )
    sys.exit(any(trial["status"] == "failed" for trial in trials))


if __name__ == "__main__":
    main()

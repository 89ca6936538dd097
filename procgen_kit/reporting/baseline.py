"""Says whether a setting is better than a baseline, at the steps that both have reached."""

from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

from procgen_kit.config.games import normalize
from procgen_kit.reporting.runs import Run
from procgen_kit.reporting.tables import Number, Table
from procgen_kit.scoring.statistics import difference_over_seeds

WINDOW = 0.25  # the last share of the steps, over which a curve is averaged
SAME_END = 0.05  # two schedules end together if their lengths differ by less than this share


@dataclass
class GameResult:
    game: str
    steps: int
    measure: str
    returns: tuple[list[float], list[float]]  # of each seed of the setting, and of the baseline
    scores: tuple[list[float], list[float]]  # the same, normalised where the game has constants


@dataclass
class Verdict:
    setting: str
    baseline: str
    games: list[GameResult] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # a sentence for each reason

    def as_data(self) -> dict[str, Any]:
        data: dict[str, Any] = {"setting": self.setting, "baseline": self.baseline, "left_out": self.left_out}
        data["games"] = [each.game for each in self.games]
        if not self.games:
            sentence = f"{self.setting} cannot be compared with {self.baseline}. {' '.join(self.left_out)}"
            return data | {"verdict": None, "difference": None, "ci95": None, "sentence": sentence}
        lead, interval = difference_over_seeds(*zip(*(each.scores for each in self.games), strict=True))
        if interval and (interval[0] > 0 or interval[1] < 0):
            verdict = "better" if lead > 0 else "worse"
        else:
            verdict = "too early to tell"
        sentence = f"{verdict.capitalize()}: {self.setting} differs from {self.baseline} by {lead:+.3f}"
        sentence += f" in normalised score, on {', '.join(data['games'])}"
        if interval:
            sentence += f" (95% interval {interval[0]:+.3f} to {interval[1]:+.3f})."
        else:
            sentence += ". One seed on each side gives no interval."
        if verdict == "too early to tell":
            sentence += " Train more seeds, or more games."
        return data | {"verdict": verdict, "difference": lead, "ci95": interval, "sentence": sentence}


def verdicts(groups: dict[str, list[Run]]) -> list[Verdict]:
    """Of each of the user's settings, against each of the baseline's."""
    baselines = {label: runs for label, runs in groups.items() if runs[0].is_baseline}
    found = []
    for label, runs in groups.items():
        if label not in baselines:
            shared = [name for name, theirs in baselines.items() if _tasks(runs) & _tasks(theirs)]
            found += [_verdict(label, runs, name, baselines[name]) for name in shared]
            if not shared:
                found.append(
                    Verdict(label, "the baseline", [], ["It has no run of these games, modes and levels."])
                )
    return found


def table(found: list[Verdict]) -> Table:
    rows: list[list[str | Number]] = [
        [
            verdict.setting,
            each.game,
            Number(each.steps),
            each.measure,
            *(Number.over_seeds(returns) for returns in each.returns),
            Number(fmean(each.scores[0]) - fmean(each.scores[1]), 3),
        ]
        for verdict in found
        for each in verdict.games
    ]
    header = [
        "Setting",
        "Game",
        "Steps",
        "Measured by",
        "Its return",
        "The baseline's",
        "Normalised difference",
    ]
    return Table("baseline", header, rows, " ".join(reason for each in found for reason in each.left_out))


def _tasks(runs: list[Run]) -> set[tuple[str, str]]:
    return {(game, run.task(game)) for run in runs for game in run.games}


def _verdict(label: str, runs: list[Run], name: str, baseline: list[Run]) -> Verdict:
    verdict = Verdict(label, name)
    for game, task in sorted(_tasks(runs)):
        sides = [[run for run in side if (game, task) in _tasks([run])] for side in (runs, baseline)]
        if not sides[1]:
            verdict.left_out.append(f"The baseline has no run of {task}.")
            continue
        ours, theirs = (_long_enough(side, verdict) for side in sides)
        ends = [run.schedule_end for run in ours + theirs if run.schedule_end]
        if ends and min(ends) < (1 - SAME_END) * max(ends):
            verdict.left_out.append(
                f"On {task}, one schedule ends after {min(ends):,} steps and another after {max(ends):,}, "
                "and a rate that falls sooner looks better for a while. Train with the baseline's "
                "stop.timesteps_total, and end the run early with stop.training_iteration."
            )
        elif result := _measured(game, ours, theirs):
            verdict.games.append(result)
        else:
            verdict.left_out.append(f"On {task}, the runs have no returns at the same steps yet.")
    return verdict


def _long_enough(runs: list[Run], verdict: Verdict) -> list[Run]:
    """One seed that has hardly begun must not cut the comparison short for all."""
    longest = max(run.env_steps for run in runs)
    for run in runs:
        if run.env_steps < longest / 2:
            verdict.left_out.append(f"{run.name} is left out: it has only {run.env_steps:,} steps.")
    return [run for run in runs if run.env_steps >= longest / 2]


def _measured(game: str, ours: list[Run], theirs: list[Run]) -> GameResult | None:
    """By their rollouts if all have ended at the same steps, and by their curves otherwise."""
    runs = ours + theirs
    lengths = [run.env_steps for run in runs if not run.is_outside] or [0]
    steps = min(lengths)
    if all(game in run.scores for run in runs) and steps >= (1 - SAME_END) * max(lengths):
        measure = "rollouts"
        values = [run.scores[game]["mean_return"] for run in runs]
    else:
        has_tests = all(run.num_levels and run.curve(game, "test_return") for run in runs)
        measure = "test curves" if has_tests else "training curves"
        curves = [run.curve(game, "test_return" if has_tests else "mean_return") for run in runs]
        if not all(curves):
            return None
        steps = int(min(curve[-1][0] for curve in curves))
        first = max((1 - WINDOW) * steps, *(curve[0][0] for curve in curves))
        if first > steps:
            return None
        places = np.linspace(first, steps, 200)
        values = [float(np.interp(places, *np.transpose(curve)).mean()) for curve in curves]
    normalised = [normalize(game, runs[0].mode, value) for value in values]
    scores = [value if score is None else score for value, score in zip(values, normalised, strict=True)]
    count = len(ours)
    return GameResult(
        game, steps, measure, (values[:count], values[count:]), (scores[:count], scores[count:])
    )

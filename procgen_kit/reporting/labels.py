"""Groups the runs that share a name and their settings, and names each group."""

import json
import textwrap
from itertools import groupby
from typing import Any

from procgen_kit.reporting.runs import Run

MAX_VALUE = 28  # characters of a value in a label
_TIME_LIMIT = "stop.time_total_s"
# Each with the `stop_reason` of a run that it ends.
_LIMITS = {_TIME_LIMIT: "time", "stop.training_iteration": "iterations", "stop.episode_reward_mean": "return"}


def group(runs: list[Run]) -> dict[str, list[Run]]:
    """Each setting's runs, one for each game and seed. It also gives every run its `label` and `repeats`."""
    _settle_limits(runs)
    by_setting: dict[tuple[str, str], list[Run]] = {}
    of_game = {(run.label, *run.games): run.settings for run in runs}
    mixed = {run.label for run in runs if run.settings != of_game[run.label, *run.games]}
    for run in runs:
        is_one = run.is_named and run.label not in mixed  # a named method may be tuned for each game
        settings = "" if is_one else json.dumps({k: v for k, v in run.settings.items() if v != "null"})
        by_setting.setdefault((run.label, settings), []).append(run)
    firsts = [members[0] for members in by_setting.values()]
    labels = [_label(first, [other for other in firsts if other.label == first.label]) for first in firsts]
    groups = {}
    for label, members in zip(labels, by_setting.values(), strict=True):
        unique = label if labels.count(label) == 1 else f"{label} ({members[0].name})"
        _mark_early_ends(members)
        counted: dict[tuple[Any, ...], Run] = {}
        for run in sorted(members, key=_worth, reverse=True):
            best = counted.setdefault((*run.games, run.name if run.is_outside else run.seed), run)
            run.label = unique
            run.repeats = None if best is run else best.name
        groups[unique] = [run for run in members if not run.repeats]
    return groups


def differences(runs: list[Run]) -> dict[str, list[str]]:
    settings = [run.settings for run in runs]
    table = {key: [each.get(key, "null") for each in settings] for key in sorted(set().union(*settings))}
    return {key: values for key, values in table.items() if len(set(values)) > 1}


def _settle_limits(runs: list[Run]) -> None:
    """A limit is a part of a method only where it ended the run.

    A run that the clock ended, beside others like it that had time enough, is one of their seeds.
    """
    for run in runs:
        for key, reason in _LIMITS.items():
            if run.stop_reason != reason:
                run.settings[key] = "null"
    in_time = [(run.label, run.settings) for run in runs if run.is_finished and run.stop_reason != "time"]
    for run in runs:
        if (run.label, run.settings | {_TIME_LIMIT: "null"}) in in_time:
            run.settings[_TIME_LIMIT] = "null"


def _mark_early_ends(runs: list[Run]) -> None:
    """If the clock has ended every run of a method, their steps vary, and only a far shorter one is early."""
    longest = max((run.env_steps for run in runs if run.is_finished), default=0)
    share = 0.5 if all(run.stop_reason == "time" for run in runs if run.is_finished) else 0.95
    for run in runs:
        is_short = run.stop_reason == "time" and run.env_steps < share * longest
        is_cut = not run.is_finished and run.env_steps < 0.95 * run.values["stop.timesteps_total"]
        run.ended_early = is_short or is_cut


def _worth(run: Run) -> tuple[bool, bool, int, int]:
    return not run.ended_early, bool(run.score), run.env_steps, run.score["episodes"] if run.score else 0


def _label(run: Run, namesakes: list[Run]) -> str:
    """The experiment's name, with the fewest keys that tell apart the settings of that name."""
    table = differences(namesakes)
    index = [each is run for each in namesakes].index(True)
    chosen: list[str] = []

    def merit(key: str) -> tuple[int, int]:
        told_apart = set(zip(*(table[each] for each in (*chosen, key)), strict=True))
        return len(told_apart), -max(map(len, table[key]))

    while table and (not chosen or merit(chosen[-1])[0] < len(namesakes)) and len(chosen) < len(table):
        chosen.append(max((key for key in table if key not in chosen), key=merit))
    parts = []
    for key in sorted(chosen):
        name = key if key.endswith(".py") else key.rpartition(".")[2]
        parts.append(f"{name}={_shortened(table[key][index], table[key])}")
    return " ".join([run.label, *parts])


def _shortened(value: str, values: list[str]) -> str:
    """A long list with dots for the entries that all of `values` have, or the end of another long value."""
    if len(value) <= MAX_VALUE:
        return value.replace('"', "")
    if not value.startswith("["):
        return "..." + value[-MAX_VALUE:]
    lists: list[list[Any]] = [json.loads(each) if each.startswith("[") else [] for each in values]
    own = [
        "..." if all(entry in other for other in lists) else json.dumps(entry).replace('"', "")
        for entry in json.loads(value)
    ]
    return textwrap.shorten(
        f"[{', '.join(text for text, _ in groupby(own))}]", 2 * MAX_VALUE, placeholder=" ..."
    )

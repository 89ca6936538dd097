"""Reads run folders, and groups the runs that share their settings."""

import json
import logging
import os
import shlex
import textwrap
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from procgen_kit.config.checking import as_data
from procgen_kit.config.games import PRIVATE_GAMES
from procgen_kit.config.keys import Config
from procgen_kit.config.schema import DEVICE_KEYS, LAYOUT_KEYS, PROCGEN, Stop, flatten
from procgen_kit.runs import folder
from procgen_kit.runs.progress import Row, read_rows
from procgen_kit.scoring.video import as_mp4
from procgen_kit.system.errors import Refused
from procgen_kit.system.files import read_json

log = logging.getLogger(__name__)
_GAME, _SEED = "config.env_config.env_name", "config.seed"
_NOT_LEARNT = (
    "chunk_size",
    "deterministic",
    "evaluation_interval",
    "evaluation_num_episodes",
    "loggers",
    "stall_timeout_s",
)
_NOT_COMPARED = {_GAME, _SEED, "checkpoint_freq", "keep_checkpoints_num"}
_NOT_COMPARED |= {f"config.{key}" for key in (*LAYOUT_KEYS, *DEVICE_KEYS, *_NOT_LEARNT)}
MAX_VALUE = 28  # characters of a value in a label


@dataclass
class Run:
    path: Path
    name: str  # its path from the folder that holds all the runs
    label: str  # of its group
    values: dict[str, Any]  # its experiment, by dotted key
    summary: dict[str, Any]
    score: dict[str, Any] | None
    rows: list[Row]
    repeats: str | None = None  # a further run of the same setting, game and seed, which counts in its place

    @property
    def game(self) -> str:
        name = str(self.values.get(_GAME))
        return name if self.values["env"] == PROCGEN or name in PRIVATE_GAMES else str(self.values["env"])

    @property
    def seed(self) -> int:
        return int(self.values[_SEED])

    @property
    def num_levels(self) -> int:
        return int(self.values["config.env_config.num_levels"]) if self.values["env"] == PROCGEN else 0

    @property
    def task(self) -> str:
        mode = self.values.get("config.env_config.distribution_mode", "easy")
        parts = [
            self.game,
            "" if mode == "easy" else str(mode),
            f"{self.num_levels} levels" * bool(self.num_levels),
        ]
        return ", ".join(filter(None, parts))

    @property
    def curve(self) -> list[tuple[float, float]]:
        return curve_of(self.rows)

    @property
    def test_curve(self) -> list[tuple[float, float]]:
        return curve_of(self.rows, "test_return")

    @property
    def env_steps(self) -> int:
        """A killed run had no chance to write its summary."""
        return int(max([self.summary.get("env_steps", 0), *(row["env_steps"] for row in self.rows)]))

    @property
    def is_finished(self) -> bool:
        return self.summary.get("stop_reason") in folder.FINISHED

    @cached_property
    def settings(self) -> dict[str, str]:
        shown = {key: value for key, value in self.values.items() if key not in _NOT_COMPARED}
        return {key: v if isinstance(v, str) else json.dumps(v) for key, v in sorted(shown.items())}

    def why_unscored(self) -> tuple[str, str]:
        """The reason, and the command that mends it."""
        path = shlex.quote(str(self.path))
        if not folder.by_step(self.path / "checkpoints"):
            return (
                "it has no checkpoint",
                f"./run.sh train {shlex.quote(str(self.path / 'experiment.yaml'))} --fresh",
            )
        is_stale = read_json(self.path / folder.SCORE)
        return (
            "it has trained on since its rollout" if is_stale else "it has had no rollout",
            f"./run.sh rollout {path}",
        )

    def clip_path(self) -> Path | None:
        """Release 1.0 stored WebM."""
        clip = self.path / folder.CLIP
        return next((path for path in (clip, clip.with_suffix(".webm")) if path.is_file()), None)

    def clip(self) -> bytes:
        path = self.clip_path()
        assert path
        return path.read_bytes() if path.suffix == ".mp4" else as_mp4(path)


def read_runs(paths: list[Path]) -> list[Run]:
    found: dict[Path, None] = {}
    for path in paths:
        if not (below := folder.runs_in(path)):
            raise Refused(f"There is no run in {path}. Give a folder that `train` or `sweep` wrote.")
        found.update(dict.fromkeys(run.resolve() for run in below))
    runs, top = [], os.path.commonpath([path.parent for path in found])
    defaults = flatten({"stop": as_data(Stop()), "config": as_data(Config())})  # for keys newer than a run
    for path in found:
        if (record := read_json(path / folder.RECORD)) is None:
            log.warning("%s is damaged, so that run is left out.", path / folder.RECORD)
            continue
        ((name, experiment),) = record["resolved"].items()
        summary, values = read_json(path / folder.SUMMARY) or {}, defaults | flatten(experiment)
        score = folder.current_score(path)
        runs.append(Run(path, str(path.relative_to(top)), name, values, summary, score, read_rows(path)))
    if not runs:
        raise Refused("No run could be read.")
    return runs


def curve_of(rows: list[Row], column: str = "mean_return") -> list[tuple[float, float]]:
    return [(row["env_steps"], row[column]) for row in rows if column in row]


def group(runs: list[Run]) -> dict[str, list[Run]]:
    """Each setting's runs, one for each game and seed. It also gives every run its `label` and `repeats`."""
    by_setting: dict[str, list[Run]] = {}
    for run in runs:
        by_setting.setdefault(json.dumps({k: v for k, v in run.settings.items() if v != "null"}), []).append(
            run
        )
    firsts = [members[0] for members in by_setting.values()]
    labels = [_label(first, [other for other in firsts if other.label == first.label]) for first in firsts]
    groups = {}
    for label, members in zip(labels, by_setting.values(), strict=True):
        unique = label if labels.count(label) == 1 else f"{label} ({members[0].name})"
        counted: dict[tuple[str, int], Run] = {}
        for run in sorted(members, key=_worth, reverse=True):
            best = counted.setdefault((run.game, run.seed), run)
            run.label, run.repeats = unique, None if best is run else best.name
        groups[unique] = [run for run in members if not run.repeats]
    return groups


def differences(runs: list[Run]) -> dict[str, list[str]]:
    settings = [run.settings for run in runs]
    table = {key: [each.get(key, "null") for each in settings] for key in sorted(set().union(*settings))}
    return {key: values for key, values in table.items() if len(set(values)) > 1}


def _worth(run: Run) -> tuple[bool, int, int]:
    return bool(run.score), run.env_steps, run.score["episodes"] if run.score else 0


def _label(run: Run, namesakes: list[Run]) -> str:
    """The experiment's name, with the fewest keys that tell apart the settings of that name."""
    table, index = differences(namesakes), [each is run for each in namesakes].index(True)
    chosen: list[str] = []

    def merit(key: str) -> tuple[int, int]:
        told_apart = set(zip(*(table[each] for each in (*chosen, key)), strict=True))
        return len(told_apart), -max(map(len, table[key]))

    while table and (not chosen or merit(chosen[-1])[0] < len(namesakes)) and len(chosen) < len(table):
        chosen.append(max((key for key in table if key not in chosen), key=merit))
    parts = [
        f"{key.rpartition('.')[2]}={_shortened(table[key][index], table[key])}" for key in sorted(chosen)
    ]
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

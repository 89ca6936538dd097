"""Reads run folders, and groups the runs that share their settings."""

import json
import logging
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from procgen_kit.config.schema import LAYOUT_KEYS, PROCGEN, flatten
from procgen_kit.errors import Refused
from procgen_kit.files import read_json
from procgen_kit.runs import folder
from procgen_kit.runs.progress import read_rows

log = logging.getLogger(__name__)
_GAME, _SEED = "config.env_config.env_name", "config.seed"
_NOT_COMPARED = {_GAME, _SEED, "checkpoint_freq", "keep_checkpoints_num", "config.chunk_size"}
_NOT_COMPARED |= {f"config.{key}" for key in LAYOUT_KEYS}
MAX_LABEL = 48


@dataclass
class Run:
    path: Path
    label: str  # of its group
    values: dict[str, Any]  # its experiment, by dotted key
    summary: dict[str, Any]
    score: dict[str, Any] | None
    curve: list[tuple[float, float]]

    @property
    def game(self) -> str:
        return str(self.values[_GAME] if self.values["env"] == PROCGEN else self.values["env"])

    @property
    def seed(self) -> int:
        return int(self.values[_SEED])

    @property
    def settings(self) -> dict[str, str]:
        shown = {key: value for key, value in self.values.items() if key not in _NOT_COMPARED}
        return {key: v if isinstance(v, str) else json.dumps(v) for key, v in sorted(shown.items())}


def read_runs(paths: list[Path]) -> list[Run]:
    found: dict[Path, None] = {}
    for path in paths:
        if not (below := folder.runs_in(path)):
            raise Refused(f"There is no run in {path}. Give a folder that `train` or `sweep` wrote.")
        found.update(dict.fromkeys(run.resolve() for run in below))
    runs = []
    for path in found:
        if (record := read_json(path / folder.RECORD)) is None:
            log.warning("%s is damaged, so that run is left out.", path / folder.RECORD)
            continue
        ((name, experiment),) = record["resolved"].items()
        summary = read_json(path / "summary.json") or {}
        runs.append(Run(path, name, flatten(experiment), summary, folder.current_score(path), curve_of(path)))
    if not runs:
        raise Refused("No run could be read.")
    return runs


def curve_of(run: Path) -> list[tuple[float, float]]:
    return [(row["env_steps"], row["mean_return"]) for row in read_rows(run) if "mean_return" in row]


def group(runs: list[Run]) -> dict[str, list[Run]]:
    """Each setting's runs. Settings that share an experiment's name are labelled by what differs."""
    by_setting: dict[str, list[Run]] = {}
    for run in runs:
        by_setting.setdefault(json.dumps(run.settings), []).append(run)
    firsts = [members[0] for members in by_setting.values()]
    labels = []
    for index, first in enumerate(firsts, 1):
        keys = differences([other for other in firsts if other.label == first.label])
        parts = [f"{key.rpartition('.')[2]}={first.settings.get(key, '-')}" for key in keys]
        label = " ".join([first.label, *parts])
        labels.append(label if len(label) <= MAX_LABEL else f"{first.label[: MAX_LABEL - 6]} ({index})")
    counts, groups = Counter(labels), {}
    for index, (label, members) in enumerate(zip(labels, by_setting.values(), strict=True), 1):
        unique = label if counts[label] == 1 else f"{label} ({index})"
        groups[unique] = members
        for run in members:
            run.label = unique
    return groups


def differences(runs: list[Run]) -> dict[str, list[str]]:
    settings = [run.settings for run in runs]
    table = {key: [each.get(key, "-") for each in settings] for key in sorted(set().union(*settings))}
    return {key: values for key, values in table.items() if len(set(values)) > 1}

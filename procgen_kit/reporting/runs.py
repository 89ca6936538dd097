"""Reads run folders."""

import json
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from procgen_kit.config.checking import as_data
from procgen_kit.config.games import PRIVATE_GAMES, EnvConfig
from procgen_kit.config.keys import Config
from procgen_kit.config.schema import DEVICE_KEYS, LAYOUT_KEYS, PROCGEN, Stop, flatten, settings_of
from procgen_kit.runs import folder
from procgen_kit.runs.progress import Row, read_rows
from procgen_kit.scoring.video import as_mp4
from procgen_kit.system import project
from procgen_kit.system.errors import Refused
from procgen_kit.system.files import read_json

log = logging.getLogger(__name__)
_GAME = "config.env_config.env_name"
_SEED = "config.seed"
_NOT_LEARNT = (
    "chunk_size",
    "deterministic",
    "evaluation_interval",
    "evaluation_num_episodes",
    "loggers",
    "stall_timeout_s",
)
_NOT_COMPARED = {_GAME, _SEED, "checkpoint_freq", "keep_checkpoints_num", "checkpoint_score_attr"}
_NOT_COMPARED |= {f"config.{key}" for key in (*LAYOUT_KEYS, *DEVICE_KEYS, *_NOT_LEARNT)}


@dataclass
class Run:
    path: Path
    name: str  # its path from the folder that holds all the runs
    label: str  # of its group
    values: dict[str, Any]  # its experiment, by dotted key
    summary: dict[str, Any]
    score: dict[str, Any] | None
    rows: list[Row]
    code: list[dict[str, Any]]  # each version that it has had
    is_named: bool  # by the user, with --label
    repeats: str | None = None  # a further run of the same setting, game and seed, which counts in its place

    @property
    def games(self) -> list[str]:
        name: Any = self.values.get(_GAME)
        if self.values["env"] == PROCGEN or str(name) in PRIVATE_GAMES:
            return name if isinstance(name, list) else [name]
        return [str(self.values["env"])]

    @property
    def scores(self) -> dict[str, dict[str, Any]]:
        """Each scored game's result."""
        if not self.score or "games" not in self.score:
            return {self.score["game"]: self.score} if self.score else {}
        limited = self.score.get("on_training_levels", {}).get("games", {})
        return {
            game: own | ({"on_training_levels": limited[game]} if limited else {})
            for game, own in self.score["games"].items()
        }

    @property
    def seed(self) -> int:
        return int(self.values[_SEED])

    @property
    def num_levels(self) -> int:
        return int(self.values["config.env_config.num_levels"]) if self.values["env"] == PROCGEN else 0

    @property
    def is_like_published(self) -> bool:
        """Whether its games have the options of the Procgen paper's easy mode."""
        usual = {
            k: v
            for k, v in as_data(EnvConfig()).items()
            if k not in ("env_name", "num_levels", "start_level")
        }
        return all(self.values.get(f"config.env_config.{key}") == value for key, value in usual.items())

    @property
    def was_overlapped(self) -> bool:
        return bool(self.summary.get("max_policy_lag"))

    def task(self, game: str) -> str:
        mode = self.values.get("config.env_config.distribution_mode", "easy")
        parts = [
            game,
            "" if mode == "easy" else str(mode),
            f"{self.num_levels} levels" * bool(self.num_levels),
        ]
        return ", ".join(filter(None, parts))

    def curve(self, game: str, column: str = "mean_return") -> list[tuple[float, float]]:
        return curve_of(self.rows, column if self.games == [game] else f"{column}/{game}")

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
        shown |= {_GAME: sorted(self.games)} if len(self.games) > 1 else {}
        return {key: v if isinstance(v, str) else json.dumps(v) for key, v in sorted(shown.items())}

    def clip_path(self) -> Path | None:
        """Release 1.0 stored WebM."""
        clip = self.path / folder.CLIP
        return next((path for path in (clip, clip.with_suffix(".webm")) if path.is_file()), None)

    def clip(self) -> bytes:
        path = self.clip_path()
        assert path
        return path.read_bytes() if path.suffix == ".mp4" else as_mp4(path)


def read_runs(
    paths: list[Path],
    labels: Sequence[tuple[str, Path]] = (),
    score_name: str | None = None,
    damaged: list[Path] | None = None,
) -> list[Run]:
    """Those with a label come first, in its order. A record that cannot be read is added to `damaged`."""
    found: dict[Path, str | None] = {}
    for label, path in [*labels, *((None, path) for path in paths)]:
        if not (below := folder.runs_in(project.find_file(path))):
            raise Refused(f"There is no run in {path}. Give a folder that `train` or `sweep` wrote.")
        for run in below:
            if found.setdefault(run.resolve(), label) != label and label:
                raise Refused(f"--label: {run} is both {found[run.resolve()]} and {label}. Give it one name.")
    runs = []
    top = os.path.commonpath([path.parent for path in found])
    defaults = flatten({"stop": as_data(Stop()), "config": as_data(Config())})  # for keys newer than a run
    for path, label in found.items():
        if "resolved" not in (record := read_json(path / folder.RECORD) or {}):
            log.warning("%s is damaged, so that run is left out.", path / folder.RECORD)
            (damaged if damaged is not None else []).append(path.relative_to(top) / folder.RECORD)
            continue
        ((name, experiment),) = record["resolved"].items()
        summary = read_json(path / folder.SUMMARY) or {}
        values = defaults | settings_of(experiment)
        stored = (summary, folder.current_score(path, score_name), read_rows(path), record.get("code", []))
        runs.append(Run(path, str(path.relative_to(top)), label or name, values, *stored, bool(label)))
    if not runs:
        raise Refused("No run could be read.")
    return runs


def curve_of(rows: list[Row], column: str = "mean_return") -> list[tuple[float, float]]:
    return [(row["env_steps"], row[column]) for row in rows if column in row]

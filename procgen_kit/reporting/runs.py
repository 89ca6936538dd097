"""Reads run folders."""

import json
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from procgen_kit.config import schedules
from procgen_kit.config.checking import as_data
from procgen_kit.config.games import PRIVATE_GAMES, EnvConfig
from procgen_kit.config.schema import DEVICE_KEYS, LAYOUT_KEYS, PROCGEN, settings_of
from procgen_kit.runs import code, folder
from procgen_kit.runs.progress import Row, read_rows
from procgen_kit.runs.record import OUTSIDE, RECORD, Record
from procgen_kit.scoring.video import as_mp4
from procgen_kit.system import project
from procgen_kit.system.errors import Refused
from procgen_kit.system.files import read_json

log = logging.getLogger(__name__)
_GAME = "config.env_config.env_name"
_SEED = "config.seed"
_NOT_LEARNT = (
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
    is_baseline: bool = False
    ended_early: bool = False  # so that its score is not its method's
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

    @property
    def mode(self) -> str:
        return str(self.values.get("config.env_config.distribution_mode", "easy"))

    def task(self, game: str) -> str:
        parts = [game]
        if self.mode != "easy":
            parts.append(self.mode)
        if self.num_levels:
            parts.append(f"{self.num_levels} levels")
        return ", ".join(parts)

    @property
    def schedule_end(self) -> int | None:
        """The step at which its learning rate's schedule ends."""
        points = schedules.in_steps(self.values["config.lr_schedule"], self.values["stop.timesteps_total"])
        return int(points[-1][0]) if points else None

    @property
    def is_outside(self) -> bool:
        """Whether the kit has only scored its policy."""
        return bool(self.values["run"] == OUTSIDE)

    @property
    def stop_reason(self) -> str:
        return "trained elsewhere" if self.is_outside else str(self.summary.get("stop_reason", "unknown"))

    def curve(self, game: str, column: str = "mean_return") -> list[tuple[float, float]]:
        return curve_of(self.rows, column if self.games == [game] else f"{column}/{game}")

    @property
    def env_steps(self) -> int:
        """A killed run had no chance to write its summary."""
        return int(max([self.summary.get("env_steps", 0), *(row["env_steps"] for row in self.rows)]))

    @property
    def is_finished(self) -> bool:
        return self.is_outside or self.stop_reason in folder.FINISHED

    @cached_property
    def settings(self) -> dict[str, str]:
        shown = {key: value for key, value in self.values.items() if key not in _NOT_COMPARED}
        if len(self.games) > 1:
            shown[_GAME] = sorted(self.games)
        for schedule, constant in schedules.CONSTANTS.items():
            if points := schedules.in_steps(shown[f"config.{schedule}"], shown["stop.timesteps_total"]):
                shown[f"config.{schedule}"] = points
                shown[f"config.{constant}"] = "scheduled"
        if self.is_outside:  # nothing else is known of its training
            shown = {key: value for key, value in shown.items() if key == "run" or ".env_config." in key}
        shown |= self._edited_code()
        return {key: v if isinstance(v, str) else json.dumps(v) for key, v in sorted(shown.items())}

    def _edited_code(self) -> dict[str, str]:
        """A mark of what each file computes, apart from the files that are as the kit ships them."""
        marks = {}
        copy = self.path / code.COPY
        for name, digest in self.code[-1]["files"].items() if self.code else ():
            if not code.is_shipped(name, digest) and (
                mark := code.meaning(name, digest, copy)
            ) != code.shipped_meaning(name):
                marks[name] = mark[:7]
        return marks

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
    baseline: Path | None = None,
) -> tuple[list[Run], list[str]]:
    """The runs, and a sentence about each that cannot be read.

    Those with a label come first, in its order.
    """
    found: dict[Path, str | None] = {}
    for label, path in [*labels, *((None, path) for path in paths)]:
        for run in _runs_below(path):
            if found.setdefault(run.resolve(), label) != label and label:
                raise Refused(f"--label: {run} is both {found[run.resolve()]} and {label}. Give it one name.")
    baselines = [run.resolve() for run in _runs_below(baseline)] if baseline else []
    if baselines and not found.keys() - set(baselines):
        raise Refused(
            f"--baseline {baseline}: it holds all the runs, so none is left to compare. Name your own too."
        )
    found |= {path: None for path in baselines if path not in found}
    top = os.path.commonpath([path.parent for path in found])
    runs = []
    unreadable = []
    for path, label in found.items():
        try:
            runs.append(_read_run(path, str(path.relative_to(top)), label, score_name, path in baselines))
        except _Unreadable as error:
            log.warning("%s", error)
            unreadable.append(str(error).replace(f"{top}{os.sep}", ""))
    tasks = {run.task(game) for run in runs if not run.is_baseline for game in run.games}
    runs = [run for run in runs if any(run.task(game) in tasks for game in run.games)]
    if not runs:
        raise Refused(" ".join(["No run could be read.", *unreadable[:1]]))
    return runs, unreadable


class _Unreadable(Exception):
    pass


def _runs_below(path: Path) -> list[Path]:
    if not (below := folder.runs_in(project.find_file(path))):
        raise Refused(f"There is no run in {path}. Give a folder that `train` or `sweep` wrote.")
    return below


def _read_run(path: Path, name: str, label: str | None, score_name: str | None, is_baseline: bool) -> Run:
    try:
        folder.refuse_links(path)
    except Refused as refusal:
        raise _Unreadable(f"{refusal} Until then, that run is left out.") from None
    if (record := Record.read(path)) is None:
        raise _Unreadable(f"{path / RECORD} is damaged, so that run is left out.")
    ((experiment_name, experiment),) = record.resolved.items()
    return Run(
        path,
        name,
        label or (f"{experiment_name} (baseline)" if is_baseline else experiment_name),
        settings_of(experiment),
        read_json(path / folder.SUMMARY) or {},
        folder.current_score(path, score_name),
        read_rows(path),
        record.code,
        is_named=bool(label),
        is_baseline=is_baseline,
    )


def curve_of(rows: list[Row], column: str = "mean_return") -> list[tuple[float, float]]:
    return [(row["env_steps"], row[column]) for row in rows if column in row]

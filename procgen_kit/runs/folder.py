"""Decides which folder a run belongs in, and whether it continues what is there."""

import re
from pathlib import Path
from typing import Any

from procgen_kit.config.loader import Draft
from procgen_kit.config.reader import Document
from procgen_kit.config.schema import DEVICE_KEYS, LAYOUT_KEYS, Experiment, settings_of
from procgen_kit.runs.manifest import MANIFEST, STATE, by_step, newest_whole
from procgen_kit.system import project
from procgen_kit.system.errors import Refused
from procgen_kit.system.files import read_json, write_atomic, write_json

RECORD = "run.json"  # the experiment as it was asked for, and as it was resolved
FINISHED = ("steps", "time", "iterations", "return")  # the reasons to stop that end a run
SUMMARY = "summary.json"
SCORE = "rollout.json"  # the largest rollout of the newest weights
CLIP = "clip.mp4"
_OWN_FILES = ("experiment.yaml", SUMMARY, "progress.csv", "checkpoints")
# These say how a run is scored and watched, and change nothing that it learns.
_WATCHING = (
    "evaluation_temperature",
    "evaluation_interval",
    "evaluation_num_episodes",
    "loggers",
    "stall_timeout_s",
)
_MAY_CHANGE = {f"config.{key}" for key in (*LAYOUT_KEYS, *DEVICE_KEYS, *_WATCHING)} | {
    "checkpoint_score_attr"
}


def slug(text: str) -> str:
    return re.sub(r"[^\w=+-]+", "-", text).strip("-")[:60] or "run"


def is_finished(run: Path) -> bool:
    return (read_json(run / SUMMARY) or {}).get("stop_reason") in FINISHED


def score_file(run: Path, name: str | None = None) -> Path:
    if name is not None and not re.fullmatch(r"[\w-]{1,60}", name):
        raise Refused(f"{name!r} cannot name a score. Use up to 60 letters, digits and dashes.")
    return run / (SCORE if name is None else f"rollout-{name}.json")


def stored_score(run: Path, checkpoint: Path | None, name: str | None = None) -> dict[str, Any] | None:
    """The run's stored rollout, if it is whole and of that checkpoint."""
    score = read_json(score_file(run, name)) or {}
    is_whole = score.keys() >= {"checkpoint", "episodes", "mean_return", "ci95", "normalized_score"}
    return (
        score if is_whole and (not checkpoint or Path(score["checkpoint"]).name == checkpoint.name) else None
    )


def current_score(run: Path, name: str | None = None) -> dict[str, Any] | None:
    """That of the weights that `rollout` would play."""
    return stored_score(run, newest_whole(run), name)


def set_scores_aside(run: Path, checkpoint: Path) -> None:
    """A checkpoint that replaces a damaged one has its name, but other weights than any score of it."""
    for path in run.glob("rollout*.json"):
        if Path((read_json(path) or {}).get("checkpoint", "")).name == checkpoint.name:
            path.rename(path.with_name(f"{path.name}.kept-{path.stat().st_mtime_ns // 10**6}"))


def runs_in(folder: Path) -> list[Path]:
    """The run in a folder, or else those below it."""
    if (folder / RECORD).exists():
        return [folder]
    return sorted(path.parent for path in folder.rglob(RECORD))


def latest_run() -> Path:
    outputs = project.outputs()
    runs = [run for run in (outputs, *outputs.glob("*")) if (run / "checkpoints").is_dir()]
    if not runs:
        raise Refused(f"There is no checkpoint in {outputs}. Train first, or name a run's folder.")
    return max(runs, key=lambda run: (run / "checkpoints").stat().st_mtime_ns)


def asked_of(run: Path) -> dict[str, Any] | None:
    """The experiment that a run was asked for, with the defaults of any keys that are newer than it."""
    record = read_json(run / RECORD)
    if record is None:
        return None
    try:
        return Draft.of(Document(RECORD, record["asked"])).check()[0].to_data()
    except Refused:  # its code is gone
        return dict(record["asked"])


def is_run_of(run: Path, asked: Experiment, apart_from: tuple[str, ...] = ()) -> bool:
    """`auto` for one of the device's keys matches whatever the run had."""
    if (stored := asked_of(run) or {}).keys() != {asked.name}:
        return False
    before, now = (settings_of(data[asked.name]) for data in (stored, asked.to_data()))
    free = {f"config.{key}" for key in apart_from} | {"checkpoint_score_attr"}
    free |= {f"config.{key}" for key in DEVICE_KEYS if now[f"config.{key}"] == "auto"}
    return all(before.get(key) == now.get(key) for key in (before | now).keys() - free)


def choose(asked: Experiment, fresh: bool) -> Path:
    """The newest run of this very experiment if it is unfinished, or else a new folder."""
    stem = f"{slug(asked.name)}-{slug(asked.game)}"
    for run in [] if fresh else numbered(stem):
        if is_run_of(run, asked, _WATCHING):
            if not is_finished(run):
                return run
            break
    return new_folder(stem)


def numbered(stem: str) -> list[Path]:
    """The folders `stem-NNN` in the outputs, newest first."""
    found = [p for p in project.outputs().glob("*") if re.fullmatch(rf"{re.escape(stem)}-\d+", p.name)]
    return sorted(found, key=lambda path: int(path.name.rpartition("-")[2]), reverse=True)


def new_folder(stem: str) -> Path:
    number = max((int(path.name.rpartition("-")[2]) for path in numbered(stem)), default=0)
    while True:
        number += 1
        folder = project.outputs() / f"{stem}-{number:03d}"
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise Refused(f"Cannot make {folder}: {error.strerror}. Use --output.") from None
        return folder


def check_continues(run: Path, asked: Experiment, fresh: bool) -> dict[str, Any] | None:
    """The settings that the run in this folder has used, if there is one and `asked` continues it."""
    record = read_json(run / RECORD)
    if record is None:
        if taken := [name for name in _OWN_FILES if (run / name).exists()]:
            raise Refused(f"{run} holds {taken[0]}, but no readable {RECORD}. Choose another --output.")
        return None
    if (stored := by_step(run / "checkpoints")) and all(_only_plays(path) for path in stored):
        raise Refused(
            f"{run} holds weights, but no training state to go on from. Choose another --output, and start "
            f"from them with --set config.initial_weights={run}."
        )
    if fresh:
        raise Refused(f"{run} holds a run, and --fresh deletes nothing. Choose another --output.")
    before, used, now = (
        settings_of(*data.values()) for data in (asked_of(run) or {}, record["resolved"], asked.to_data())
    )
    changes = []
    for key in sorted(set(before) | set(now)):
        old = before.get(key)
        new = now.get(key)
        is_larger_budget = key.startswith("stop.") and (new is None or (old is not None and new >= old))
        if new not in (old, used.get(key, old)) and key not in _MAY_CHANGE and not is_larger_budget:
            changes.append(f"  {key}: {old!r} -> {new!r}")
    if changes:
        raise Refused(
            f"{run} holds a run of another experiment:\n" + "\n".join(changes) + "\n"
            "A run goes on only with a larger budget, or another layout, precision, scoring or logging. "
            "Choose another --output."
        )
    return used


def record(run: Path, asked: Experiment, resolved: Experiment, code: list[dict[str, Any]]) -> None:
    write_json(run / RECORD, {"asked": asked.to_data(), "resolved": resolved.to_data(), "code": code})
    write_atomic(run / "experiment.yaml", resolved.to_yaml())


def _only_plays(checkpoint: Path) -> bool:
    return (checkpoint / MANIFEST).exists() and not (checkpoint / STATE).exists()

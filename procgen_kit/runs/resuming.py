"""Decides which folder a run belongs in, and whether it continues what is there."""

import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from procgen_kit.config import schedules
from procgen_kit.config.checking import as_data
from procgen_kit.config.loader import Draft
from procgen_kit.config.schema import DEVICE_KEYS, LAYOUT_KEYS, Experiment, flatten, settings_of
from procgen_kit.runs import folder
from procgen_kit.runs.manifest import MANIFEST, STATE, by_step
from procgen_kit.runs.migrations import earlier_defaults, migrated
from procgen_kit.runs.progress import read_rows
from procgen_kit.runs.record import EXPERIMENT, RECORD, Record
from procgen_kit.system.errors import Refused

_OWN_FILES = (EXPERIMENT, folder.SUMMARY, "progress.csv", "checkpoints", "code", folder.SCORE, folder.CLIP)
# These say how a run is scored and watched, and change nothing that it learns.
_WATCHING = (
    "evaluation_temperature",
    "evaluation_interval",
    "evaluation_num_episodes",
    "loggers",
    "stall_timeout_s",
)
_MAY_CHANGE = {
    "checkpoint_score_attr",
    *(f"config.{key}" for key in (*LAYOUT_KEYS, *DEVICE_KEYS, *_WATCHING)),
}


def read_experiment(path: Path) -> Draft:
    """A run's own experiment.yaml may be of an earlier release, so it is migrated as its record is."""
    draft = Draft.read(path)
    if path.name == EXPERIMENT and Record.read(path.parent):
        with suppress(LookupError, TypeError, AttributeError):  # the user has rewritten it
            draft.document.data = migrated({draft.name: draft.document.data})[draft.name]
    return draft


def as_begun(asked: Experiment, run: Path) -> Experiment:
    """For the keys that it leaves out, it gets the defaults that the run there began with."""
    record = Record.read(run)
    if record is None or asked.draft is None:
        return asked
    (stored,) = record.asked.values()
    defaults = earlier_defaults(stored, record.release, asked.draft.document.data)
    if not defaults:
        return asked
    begun, problems, _ = asked.draft.with_values(defaults).examine()
    return asked if problems else begun  # the run is then of another experiment


def unfinished_run(asked: Experiment) -> Path | None:
    """The newest run of this very experiment in the outputs, unless it is finished."""
    for run in folder.numbered(stem_of(asked)):
        if is_run_of(run, as_begun(asked, run), _WATCHING):
            return None if folder.is_finished(run) else run
    return None


def stem_of(asked: Experiment) -> str:
    return f"{folder.slug(asked.name)}-{folder.slug(asked.game)}"


def is_run_of(run: Path, asked: Experiment, apart_from: tuple[str, ...] = ()) -> bool:
    """`auto` for one of the device's keys matches whatever the run had."""
    record = Record.read(run)
    if record is None or record.asked.keys() != {asked.name}:
        return False
    free = {"checkpoint_score_attr", *(f"config.{key}" for key in apart_from)}
    free |= {f"config.{key}" for key in DEVICE_KEYS if getattr(asked.config, key) in ("auto", None)}
    return _changes(record.asked, asked).keys() <= free


def check_continues(run: Path, asked: Experiment, fresh: bool) -> dict[str, Any] | None:
    """The settings that the run in this folder has used, if there is one and `asked` continues it."""
    folder.refuse_links(run)
    record = Record.read(run)
    if record is None:
        if taken := [name for name in _OWN_FILES if (run / name).exists()]:
            raise Refused(f"{run} holds {taken[0]}, but no readable {RECORD}. Choose another --output.")
        return None
    stored = by_step(run / "checkpoints")
    if not (stored or read_rows(run) or any(run.glob("rollout*.json"))):
        return None  # it was refused, or failed, before it had anything to keep
    if stored and all(_only_plays(path) for path in stored):
        raise Refused(
            f"{run} holds weights, but no training state to go on from. Choose another --output, and start "
            f"from them with --set {shlex.quote(f'config.initial_weights={run}')}."
        )
    if fresh:
        raise Refused(f"{run} holds a run, and --fresh deletes nothing. Choose another --output.")
    unlike_resolved = _changes(record.resolved, asked)
    changes = [
        f"  {key}: {old!r} -> {new!r}"
        for key, (old, new) in _changes(record.asked, asked).items()
        if key in unlike_resolved and key not in _MAY_CHANGE and not _is_larger_budget(key, old, new)
    ]
    if changes:
        raise Refused(
            f"{run} holds a run of another experiment:\n" + "\n".join(changes) + "\n"
            "A run goes on only with a larger budget, or another layout, precision, scoring or logging. "
            "Choose another --output. To go on with that run as it was, train "
            f"{shlex.quote(str(run / EXPERIMENT))}."
        )
    return settings_of(*record.resolved.values())


def _changes(stored: dict[str, Any], asked: Experiment) -> dict[str, tuple[Any, Any]]:
    """Each key that differs, with its stored value and its value now."""
    before = settings_of(*stored.values())
    now = settings_of(*migrated(asked.to_data()).values())
    # A key that the user has added to an agent of their own since.
    added = {k: v for k, v in flatten({"config": as_data(type(asked.config)())}).items() if k not in before}
    before |= {key: value for key, value in added.items() if key.count(".") == 1}
    changes = {key: (before.get(key), now.get(key)) for key in sorted(before | now)}
    for key in (f"config.{name}" for name in schedules.CONSTANTS):
        budget = before["stop.timesteps_total"]
        if schedules.in_steps(before[key], budget) == schedules.in_steps(now[key], budget):
            del changes[key]
    return {key: (old, new) for key, (old, new) in changes.items() if old != new}


def _is_larger_budget(key: str, old: Any, new: Any) -> bool:
    return key.startswith("stop.") and (new is None or (old is not None and new >= old))


def _only_plays(checkpoint: Path) -> bool:
    return (checkpoint / MANIFEST).exists() and not (checkpoint / STATE).exists()

"""Training, scoring and reporting from Python."""

import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path
from typing import Any

from rich.console import Console

from procgen_kit.api import launch
from procgen_kit.config.loader import Draft
from procgen_kit.config.reader import Document
from procgen_kit.scoring import rollout as scoring
from procgen_kit.system import project
from procgen_kit.system.errors import Failed, Refused
from procgen_kit.training.progress_bar import live_progress

log = logging.getLogger("procgen_kit")
Location = str | os.PathLike[str]


def train(
    experiment: Location | Mapping[str, Any],
    *,
    set: Mapping[str, Any] | None = None,
    output: Location | None = None,
    raise_interrupt: bool = False,
) -> dict[str, Any]:
    """Trains an experiment, or resumes it, and returns its summary.

    `experiment` is a file, or what one holds, with or without its name. `set` maps dotted keys to
    values. Bad input raises `Refused`, and a failure in training `Failed`. With `raise_interrupt`,
    Ctrl-C raises `KeyboardInterrupt` once the run is saved, and so ends the caller's loop too.
    """
    if isinstance(experiment, Mapping):
        data = _plain(experiment)
        is_named = len(data) == 1 and not data.keys() & {"run", "env", "stop", "config"}
        draft = Draft.of(Document("experiment", data if is_named else {"experiment": data}))
    else:
        draft = Draft.read(project.find_file(os.fspath(experiment)))
    checked, notices = draft.with_values(_plain(set or {})).check()
    with (
        _notices_shown(),
        live_progress(checked.stop, Console(stderr=True, markup=False, highlight=False)) as show,
    ):
        for notice in notices:
            log.info("%s", notice)
        signals: list[int] = []
        summary = launch.train(checked, _path(output), on_report=show, on_signal=signals.append)
    if signals and raise_interrupt:
        raise KeyboardInterrupt(f"The run in {summary['run']} was stopped by a signal.")
    if summary["stop_reason"] == "failed":
        raise Failed(f"Training failed in {summary['run']}. {summary['error']}")
    return summary


def rollout(
    path: Location, *, episodes: int = 100, seed: int = 0, set: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Scores a run or a checkpoint. `set` maps dotted keys to the conditions that it is scored under."""
    for name, value, least in (("episodes", episodes, 1), ("seed", seed, 0)):
        if not isinstance(value, Integral) or not least <= int(value):
            raise Refused(f"{name} is {value!r}. Pass a whole number, at least {least}.")
    with _notices_shown():
        return scoring.rollout(Path(path), int(episodes), int(seed), conditions=_plain(set or {}))


def report(
    paths: Location | Iterable[Location], *, output: Location | None = None, figures: Location | None = None
) -> Path:
    """Writes the page about some runs, or folders of them, and returns its path."""
    from procgen_kit.reporting.page import write_report

    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    with _notices_shown():
        return Path(write_report(list(map(Path, listed)), _path(output), _path(figures))["output"])


def _path(location: Location | None) -> Path | None:
    return None if location is None else Path(location)


def _plain(values: Mapping[str, Any]) -> dict[str, Any]:
    """With paths, classes and NumPy's numbers as a file would have them."""

    def convert(value: Any) -> Any:
        if isinstance(value, type):
            return f"{value.__module__}:{value.__qualname__}"
        return value.tolist() if hasattr(value, "tolist") else str(value)

    return dict(json.loads(json.dumps(dict(values), default=convert)))


@contextmanager
def _notices_shown() -> Iterator[None]:
    """On stderr, unless the caller has set up logging."""
    level = log.level
    handler = logging.StreamHandler()
    if not log.hasHandlers():
        log.addHandler(handler)
        log.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)

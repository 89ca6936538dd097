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
from procgen_kit.runs.resuming import read_experiment
from procgen_kit.scoring import outside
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
) -> dict[str, Any]:
    """Trains an experiment, or resumes it, and returns its summary.

    `experiment` is a file, or what one holds, with or without its name. `set` maps dotted keys to
    values. Bad input raises `Refused`, and a failure in training `Failed`. Ctrl-C raises
    `KeyboardInterrupt` once the run is saved, and so ends the caller's loop too.
    """
    if isinstance(experiment, Mapping):
        data = _plain(experiment)
        is_named = len(data) == 1 and not data.keys() & {"run", "env", "stop", "config"}
        draft = Draft.of(Document("experiment", data if is_named else {"experiment": data}))
    else:
        draft = read_experiment(project.find_file(os.fspath(experiment)))
    checked, notices = draft.with_values(_plain(set or {})).check()
    with (
        _notices_shown(),
        live_progress(checked.stop, Console(stderr=True, markup=False, highlight=False)) as show,
    ):
        for notice in notices:
            log.info("%s", notice)
        signals: list[int] = []
        summary = launch.train(checked, _path(output), on_report=show, on_signal=signals.append)
    if signals:
        raise KeyboardInterrupt(f"The run in {summary['run']} was stopped by a signal.")
    if summary["stop_reason"] == "failed":
        raise Failed(f"Training failed in {summary['run']}. {summary['error']}")
    return summary


def rollout(
    path: Location | outside.Function,
    *,
    episodes: int = 100,
    seed: int = 0,
    set: Mapping[str, Any] | None = None,
    output: Location | None = None,
) -> dict[str, Any]:
    """Scores a run, a checkpoint, an ONNX file, or a `function(obs, starts)` that returns actions.

    `set` maps dotted keys to the conditions that it is scored under. `output` is a folder in which the
    score of a function or of an ONNX file is stored for `report`.
    """
    for name, value, least in (("episodes", episodes, 1), ("seed", seed, 0)):
        if not isinstance(value, Integral) or not least <= int(value):
            raise Refused(f"{name} is {value!r}. Pass a whole number, at least {least}.")
    with _notices_shown():
        policy = path if callable(path) else project.find_file(Path(path))
        if not isinstance(policy, Path) or outside.is_onnx(policy):
            return outside.rollout_outside(policy, int(episodes), int(seed), _plain(set or {}), _path(output))
        if output:
            raise Refused(
                "`output` is for a function or an ONNX file. A run keeps its score in its own folder."
            )
        return scoring.rollout(policy, int(episodes), int(seed), conditions=_plain(set or {}))


def report(
    paths: Location | Iterable[Location],
    *,
    output: Location | None = None,
    figures: Location | None = None,
    baseline: Location | None = None,
) -> Path:
    """Writes the page about some runs, or folders of them, and returns its path."""
    from procgen_kit.reporting.page import write_report

    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    with _notices_shown():
        result = write_report(
            list(map(Path, listed)), _path(output), _path(figures), baseline=_path(baseline)
        )
    return Path(result["output"])


def _path(location: Location | None) -> Path | None:
    return None if location is None else Path(location).expanduser()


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

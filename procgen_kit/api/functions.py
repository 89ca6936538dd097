"""Training from Python."""

import json
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console

from procgen_kit.api import launch
from procgen_kit.config.loader import Draft
from procgen_kit.config.reader import Document
from procgen_kit.system import project
from procgen_kit.system.errors import Failed
from procgen_kit.training.progress_bar import live_progress

log = logging.getLogger("procgen_kit")


def train(
    experiment: str | os.PathLike[str] | Mapping[str, Any],
    *,
    set: Mapping[str, Any] | None = None,
    output: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Trains an experiment, or resumes it, and returns its summary.

    `experiment` is a file, or what one holds, with or without its name. `set` maps dotted keys to
    values. Bad input raises `Refused`, and a failure in training `Failed`.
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
        summary = launch.train(checked, None if output is None else Path(output), on_report=show)
    if summary["stop_reason"] == "failed":
        raise Failed(f"Training failed in {summary['run']}. {summary['error']}")
    return summary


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
    level, handler = log.level, logging.StreamHandler()
    if not log.hasHandlers():
        log.addHandler(handler)
        log.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)

"""What every command shares: where text goes, `--json`, and exit statuses."""

import functools
import json
import logging
import os
import re
import signal
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer.main import get_current_context  # type: ignore[attr-defined]

from procgen_kit.system.errors import Refused, describe

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else, on stdout.")]
ExperimentFile = Annotated[
    Path | None,
    typer.Argument(metavar="[EXPERIMENT]", help="A YAML file. Default: the one that run.sh names."),
]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key, such as config.lr=1e-4."),
]
RayAddress = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Use an existing Ray cluster.")]

# Markup is off, so users' text stays text.
out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        err.print(
            ("Warning: " if is_warning else "") + record.getMessage(), style="yellow" if is_warning else None
        )


def command(function: Callable[..., None]) -> Callable[..., None]:
    """Turns errors into messages and exit statuses, and keeps stdout for the JSON if it is asked for."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> None:
        logger = logging.getLogger("procgen_kit")
        logger.handlers = [_Notices()]
        logger.propagate = False
        logger.setLevel(logging.INFO)
        if kwargs.get("as_json"):
            # By descriptor, so that even a print in a user's C extension lands on stderr.
            get_current_context().meta["json"] = os.dup(1)
            os.dup2(2, 1)
        try:
            function(*args, **{name: _with_home(value) for name, value in kwargs.items()})
        except KeyboardInterrupt:
            err.print("Interrupted.")
            finish({"ok": False, "error": "interrupted"}, 1)
        except Refused as refusal:
            err.print(str(refusal), style="red")
            finish({"ok": False, "error": str(refusal), "problems": [asdict(p) for p in refusal.problems]}, 2)
        except Exception as error:
            err.print(describe(error), style="red")
            finish({"ok": False, "error": describe(error)}, 1)

    return run


def _with_home(value: Any) -> Any:
    """A shell leaves the `~` of `--output=~/page.html` as it is."""
    if isinstance(value, list):
        return list(map(_with_home, value))
    return Path(os.path.expanduser(value)) if isinstance(value, Path) else value


def interrupt_on_signals() -> None:
    """Makes SIGTERM and a closed terminal act like Ctrl-C, so that containers are removed then too."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # not under nohup
        signal.signal(signal.SIGHUP, signal.default_int_handler)


def finish(result: dict[str, Any], status: int = 0) -> None:
    if descriptor := get_current_context().meta.pop("json", None):
        with os.fdopen(descriptor, "w") as stdout:
            stdout.write(json.dumps(result) + "\n")
    if status:
        _exit(status)


def _exit(status: int) -> NoReturn:
    """Leaves at once: Python would wait for a thread that is stuck in the user's code."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def print_table(header: list[str], rows: list[list[str]]) -> None:
    table = Table(box=None, pad_edge=False)
    for name in header:
        table.add_column(Text(name), overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    # A log file has no edge, so a row stays on one line there.
    Console(width=None if out.is_terminal else 200).print(table)


def interval(result: dict[str, Any], key: str = "mean_return", digits: int = 2) -> str:
    if not result["ci95"]:
        return f"{result[key]:.{digits}f} (one episode: no interval)"
    low, high = result["ci95"]
    return f"{result[key]:.{digits}f} (95% interval {low:.{digits}f} to {high:.{digits}f})"


def printable(text: str) -> str:
    """A submission's text without the control characters that could steer a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)

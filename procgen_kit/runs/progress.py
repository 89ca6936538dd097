"""A run's counters, and its log in progress.csv and for TensorBoard."""

import csv
import io
import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from procgen_kit.system import clock
from procgen_kit.system.files import decode, set_aside, write_atomic

Row = dict[str, float]


@dataclass
class Counters:
    """Totals over all resumes."""

    env_steps: int = 0
    trained_steps: int = 0
    updates: int = 0
    episodes: int = 0
    max_policy_lag: int = 0
    train_seconds: float = 0.0
    env_seconds: float = 0.0
    inference_seconds: float = 0.0
    transfer_seconds: float = 0.0
    learning_seconds: float = 0.0
    waiting_seconds: float = 0.0
    evaluation_seconds: float = 0.0

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Counters":
        kinds: dict[str, Any] = {field.name: field.type for field in fields(cls)}
        return cls(**{name: kind(values.get(name, 0)) for name, kind in kinds.items()})

    @property
    def steps_per_second(self) -> float:
        return self.trained_steps / self.train_seconds if self.train_seconds else 0.0

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        started = clock.now()
        try:
            yield
        finally:
            setattr(self, name, getattr(self, name) + clock.now() - started)


def parse_rows(text: str) -> list[Row]:
    """The finite numbers in each whole line. A crash can leave half a line at the end.

    A spreadsheet may have saved it again, with another separator and with decimal commas.
    """
    lines = text.replace("\0", "").splitlines()
    while lines and "env_steps" not in _column(lines[0]):  # a title, or Excel's `sep=;`
        del lines[0]
    separator = max(",;\t|", key=lines[0].count) if lines else ","
    if (
        len(lines) > 1
        and not text.endswith(("\n", "\r"))
        and lines[-1].count(separator) < lines[0].count(separator)
    ):
        del lines[-1]
    rows = []
    for line in csv.DictReader(lines, delimiter=separator, skipinitialspace=True):
        cells = {_column(key): _number(_column(key), cell) for key, cell in line.items() if key and cell}
        row = {key: value for key, value in cells.items() if math.isfinite(value)}
        if "env_steps" in row:
            rows.append(row)
    return rows


def _column(name: str) -> str:
    """`Env Steps` is `env_steps`. The name of a term of the loss is the user's own, and stays as it is."""
    name = name.strip()
    return name if name.startswith("learner/") else name.lower().replace(" ", "_")


def _number(key: str, cell: str) -> float:
    if Counters.__annotations__.get(key) is int:  # so a mark before three digits groups thousands
        cell = re.sub(r"[.,'\s](?=\d{3}\b)", "", cell)
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan


def read_rows(run: Path) -> list[Row]:
    path = run / "progress.csv"
    return parse_rows(decode(path.read_bytes())) if path.exists() else []


class ProgressLog:
    def __init__(self, run: Path) -> None:
        from tensorboardX import SummaryWriter

        self.run = run
        self.path = run / "progress.csv"
        rows = read_rows(run)
        self.last: Row | None = rows[-1] if rows else None
        self.columns: list[str] = []  # so the first row rewrites the file, without any half line
        self.board = SummaryWriter(str(run), filename_suffix=f".{os.getpid()}", flush_secs=10)

    def add(self, row: Row) -> None:
        if row["env_steps"] <= (self.last["env_steps"] if self.last else 0):
            return
        if set(row) <= set(self.columns):
            with self.path.open("a", encoding="utf-8") as file:
                file.write(as_csv([row], self.columns, header=False))
        else:
            rows = read_rows(self.run)
            if self.path.exists() and not self._is_ours(rows):
                set_aside(self.path)
            rows.append(row)
            self.columns = list(dict.fromkeys(key for each in (row, *rows) for key in each))
            write_atomic(self.path, as_csv(rows, self.columns))
        self.last = row
        for key, value in row.items():
            if key != "env_steps" and math.isfinite(value):
                self.board.add_scalar(key, value, int(row["env_steps"]))

    def close(self) -> None:
        with suppress(OSError):
            self.board.close()

    def _is_ours(self, rows: list[Row]) -> bool:
        """Whether the file holds just these rows as we write them, so that rewriting it loses nothing."""
        content = self.path.read_bytes()
        whole = content[: content.rfind(b"\n") + 1].decode(errors="replace")
        self.columns = next(csv.reader(whole.splitlines()[:1]), [])
        return (
            bool(rows)
            and all(set(row) <= set(self.columns) for row in rows)
            and as_csv(rows, self.columns) == whole
        )


def as_csv(rows: list[Row], columns: list[str] | None = None, header: bool = True) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(
        text, columns or list(dict.fromkeys(key for row in rows for key in row)), lineterminator="\n"
    )
    if header:
        writer.writeheader()
    for row in rows:
        finite = {key: value for key, value in row.items() if math.isfinite(value)}
        rounded = {k: v if v == int(v) else float(f"{v:.7g}") for k, v in finite.items()}
        writer.writerow({k: int(v) if v == int(v) else f"{v:.7g}" for k, v in rounded.items()})
    return text.getvalue()

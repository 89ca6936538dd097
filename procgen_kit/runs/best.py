"""Tells which of a run's checkpoints is the best by a column of progress.csv."""

import logging
import math
from pathlib import Path

from procgen_kit.runs.manifest import by_step, step_of
from procgen_kit.runs.progress import Row, read_rows
from procgen_kit.system.errors import suggest

log = logging.getLogger(__name__)
_NAMES_IN_2020 = {
    "episode_reward_mean": "mean_return",
    "episode_len_mean": "episode_length",
    "training_iteration": "updates",
    "timesteps_total": "env_steps",
}


class BestCheckpoint:
    def __init__(self, run: Path, attribute: str | None) -> None:
        name = (attribute or "").removeprefix("min-")
        self.column = _NAMES_IN_2020.get(name, name)
        self.sign = 1 if name == attribute else -1
        self.path: Path | None = None
        self.score = -math.inf
        self.is_checked = not attribute
        rows = {row["env_steps"]: row for row in read_rows(run)} if attribute else {}
        for path in reversed(by_step(run / "checkpoints")):
            self._consider(path, rows.get(step_of(path), {}))

    def is_beaten_by(self, row: Row) -> bool:
        return self.sign * row.get(self.column, math.nan) >= self.score

    def note(self, checkpoint: Path, row: Row) -> None:
        if not self.is_checked and self.column not in row and not self.column.startswith("test_return/"):
            log.warning(
                "checkpoint_score_attr: progress.csv has no column `%s` so far. %s",
                self.column,
                suggest(self.column, row),
            )
        self.is_checked = True
        self._consider(checkpoint, row)

    def _consider(self, checkpoint: Path, row: Row) -> None:
        if self.is_beaten_by(row):
            self.path = checkpoint
            self.score = self.sign * row[self.column]

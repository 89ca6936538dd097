"""Records every step of the episodes that a referee counts, in one temporary file."""

import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from procgen_kit.learning.tensors import Batch
from procgen_kit.scoring.referee import Played, Referee
from procgen_kit.system.files import writing_for_user

SAVED = ("obs", "actions", "rewards", "dones", "levels", "logits", "values")
MAX_EPISODES = 10_000


@dataclass
class Episode:
    game: str
    env: int
    played: Played
    # The recorder's table has a row for each of a policy's decisions: its `actions`, `logits`, `values` and
    # `turn`, a recurrent model's past, and its `obs` if they were asked for.
    table: np.ndarray
    rows: np.ndarray  # this episode's

    @property
    def columns(self) -> tuple[str, ...]:
        return self.table.dtype.names or ()

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, key: str) -> Any:
        if key == "rewards":  # raw, whatever the wrappers make of them
            return np.asarray(np.diff([0, *self["earned"][1:], self.played.total])[: len(self)], np.float32)
        if key == "dones":
            return np.arange(len(self)) == len(self) - 1
        if key == "levels":
            return np.full(len(self), -1 if self.played.level is None else self.played.level, np.int64)
        return np.asarray(self.table[key][self.rows])


class Recorder(ExitStack):
    def __init__(self, scratch: Path, with_obs: bool) -> None:
        super().__init__()
        self.with_obs = with_obs
        self._file = self.enter_context(tempfile.TemporaryFile(dir=scratch))  # noqa: SIM115
        self._row_type: Any = None
        self._count = 0
        self._turns: dict[Referee, int] = defaultdict(int)  # the decisions so far in each game
        self._rows: dict[tuple[Referee, int, int], list[int]] = defaultdict(list)  # by env and its episode

    def watch(self, referee: Referee, envs: np.ndarray, chosen: Batch) -> None:
        columns = {
            key: tensor.cpu().numpy() for key, tensor in chosen.items() if self.with_obs or key != "obs"
        }
        columns["earned"] = referee.running[envs]
        columns["turn"] = np.full(len(envs), self._turns[referee])
        self._turns[referee] += 1
        self._row_type = np.dtype(
            [(key, each.dtype, each.shape[1:]) for key, each in columns.items()], align=True
        )
        rows = np.zeros(len(envs), self._row_type)
        for key, column in columns.items():
            rows[key] = column
        self._file.write(rows.tobytes())
        for row, env in enumerate(envs.tolist(), self._count):
            self._rows[referee, env, len(referee.finished[env])].append(row)
        self._count += len(envs)

    def episodes(self) -> list[Episode]:
        """In the order of the result's returns."""
        self._file.flush()
        table = np.memmap(self._file, self._row_type, "r")
        return [
            Episode(referee.game, env, played, table, np.array(self._rows[referee, env, number], int))
            for referee in self._turns
            for env, finished in enumerate(referee.finished)
            for number, played in enumerate(finished)
        ]

    def save(self, path: Path, beat: Callable[[], None]) -> None:
        """As `numpy.savez_compressed` would, but an episode at a time."""
        episodes = self.episodes()
        count = sum(map(len, episodes))
        with (
            writing_for_user(path) as partial,
            zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        ):
            for key in SAVED:
                like = episodes[0][key]
                header = {"descr": like.dtype.str, "fortran_order": False, "shape": (count, *like.shape[1:])}
                with archive.open(f"{key}.npy", "w", force_zip64=True) as file:
                    np.lib.format.write_array_header_1_0(file, header)
                    for episode in episodes:
                        beat()
                        file.write(episode[key].tobytes())

"""Records every step of the episodes that a referee counts. Frames go to the disk, as there are many."""

import tempfile
import zipfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from procgen_kit.learning.tensors import Batch
from procgen_kit.scoring.referee import Played, Referee

SAVED = ("obs", "actions", "rewards", "dones", "levels", "logits", "values")
MAX_EPISODES = 10_000


@dataclass
class Episode:
    game: str
    played: Played
    # A row for each of the policy's decisions: its `obs`, `actions`, `logits` and `values`, the game's
    # own `frames` if they were asked for, and a recurrent model's past.
    steps: np.ndarray

    def __getitem__(self, key: str) -> Any:
        count = len(self.steps)
        if key == "rewards":  # raw, whatever the wrappers make of them
            return np.asarray(np.diff([0, *self.steps["earned"][1:], self.played.total])[:count], np.float32)
        if key == "dones":
            return np.arange(count) == count - 1
        if key == "levels":
            return np.full(count, -1 if self.played.level is None else self.played.level, np.int64)
        return np.asarray(self.steps[key])


class Recorder(ExitStack):
    def __init__(self, scratch: Path, with_frames: bool = False) -> None:
        super().__init__()
        self.scratch = scratch
        self.with_frames = with_frames
        self._files: dict[tuple[Referee, int], IO[bytes]] = {}
        self._row: Any = None

    def watch(self, referee: Referee, envs: np.ndarray, chosen: Batch) -> None:
        columns = {key: tensor.cpu().numpy() for key, tensor in chosen.items()}
        columns |= {
            "earned": referee.running[envs],
            "episode": np.array([len(referee.finished[i]) for i in envs]),
        }
        columns |= {"frames": referee.frames[envs]} if self.with_frames else {}
        self._row = np.dtype([(key, each.dtype, each.shape[1:]) for key, each in columns.items()], align=True)
        rows = np.zeros(len(envs), self._row)
        for key, column in columns.items():
            rows[key] = column
        for env, row in zip(envs.tolist(), rows, strict=True):
            if (referee, env) not in self._files:
                self._files[referee, env] = self.enter_context(tempfile.TemporaryFile(dir=self.scratch))  # noqa: SIM115
            self._files[referee, env].write(row.tobytes())

    def episodes(self) -> list[Episode]:
        """In the order of the result's returns."""
        found = []
        for (referee, env), file in self._files.items():
            file.flush()
            rows = np.memmap(file, self._row, "r")
            parts = np.split(rows, np.searchsorted(rows["episode"], range(1, len(referee.finished[env]))))
            found += [Episode(referee.game, *pair) for pair in zip(referee.finished[env], parts, strict=True)]
        return found

    def save(self, path: Path, beat: Callable[[], None]) -> None:
        """As `numpy.savez_compressed` would, but an episode at a time."""
        episodes = self.episodes()
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for key in SAVED:
                like = episodes[0][key]
                count = sum(len(episode.steps) for episode in episodes)
                header = {"descr": like.dtype.str, "fortran_order": False, "shape": (count, *like.shape[1:])}
                with archive.open(f"{key}.npy", "w", force_zip64=True) as file:
                    np.lib.format.write_array_header_1_0(file, header)
                    for episode in episodes:
                        beat()
                        file.write(episode[key].tobytes())

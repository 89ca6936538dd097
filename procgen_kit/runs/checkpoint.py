"""Checkpoints: tensors in safetensors files and the rest in JSON, so loading one runs no code."""

import logging
import os
import re
import shutil
import zlib
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym_spaces
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from procgen_kit.config.schema import Experiment
from procgen_kit.runs.folder import by_step, step_of
from procgen_kit.runs.progress import Counters
from procgen_kit.system.errors import Refused
from procgen_kit.system.files import read_json, sync, write_json

log = logging.getLogger(__name__)
MANIFEST, MODEL, STATE = "checkpoint.json", "model.safetensors", "training.safetensors"


class Damaged(Refused):
    pass


class Checkpoint:
    """A checkpoint whose files have been checked."""

    def __init__(self, path: Path) -> None:
        self.path = path
        manifest = read_json(path / MANIFEST)
        try:
            if manifest is None:
                raise ValueError(f"{MANIFEST} is missing or unreadable")
            for name in (MODEL, STATE):
                if _checksum(path / name) != manifest["crc32"][name]:
                    raise ValueError(f"{name} has the wrong checksum")
            self.own_actions = manifest.get("own_actions", False)  # then playing needs the agent's code
            self.experiment = Experiment.stored(manifest["experiment"], str(path / MANIFEST))
            self.counters = Counters.of(manifest["counters"])
            frames = manifest["observations"]
            shape, dtype = tuple(frames["shape"]), np.dtype(frames["dtype"])
            low, high = (np.broadcast_to(np.array(frames[k], dtype), shape) for k in ("low", "high"))
            self.spaces: tuple[Any, Any] = (
                gym_spaces.Box(low, high, shape, dtype.type),
                gym_spaces.Discrete(manifest["actions"]),
            )
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise Damaged(f"The checkpoint {path} is damaged: {error}.") from None
        if self.own_actions:
            self.experiment = Experiment.stored(manifest["experiment"], str(path / MANIFEST), with_agent=True)

    def tensors(self, training: bool = True) -> "Tensors":
        return Tensors(
            self.path, load_file(self.path / MODEL), load_file(self.path / STATE) if training else {}
        )


@dataclass
class Tensors:
    """What a checkpoint's two files hold, so that it can be sent to another node."""

    path: Path
    model: dict[str, torch.Tensor]
    training: dict[str, torch.Tensor]

    def load_model(self, model: torch.nn.Module) -> None:
        try:
            model.load_state_dict(self.model)
        except RuntimeError as error:
            raise Refused(
                f"The model's code no longer fits the weights in {self.path}. Restore the code, or "
                f"train again with --fresh.\n{error}"
            ) from None

    def start_model(self, model: torch.nn.Module) -> None:
        """Makes these the initial weights of another run."""
        saved, own = (
            {k: list(v.shape) for k, v in each.items()} for each in (self.model, model.state_dict())
        )
        layers = [
            f"  {key}: {saved.get(key, 'missing')} there, {own.get(key, 'missing')} here"
            for key in own | saved
            if saved.get(key) != own.get(key)
        ]
        if layers:
            raise Refused(
                f"config.initial_weights: the weights in {self.path} do not fit this model:\n"
                + "\n".join(layers[:10])
                + "\nUse that run's model and wrappers. With merge_actions, games have different actions."
            )
        model.load_state_dict(self.model)


def write(
    path: Path,
    experiment: Experiment,
    spaces: tuple[Any, Any],
    counters: Counters,
    own_actions: bool,
    model: Mapping[str, torch.Tensor],
    state: Mapping[str, torch.Tensor],
) -> None:
    files = {MODEL: model, STATE: state}
    for name, tensors in files.items():
        try:
            save_file(_apart(tensors), path / name)
        except SafetensorError as error:
            code = re.search(r"os error (\d+)", str(error))
            if not code:
                raise
            raise OSError(int(code[1]), os.strerror(int(code[1])), str(path / name)) from None
        (path / name).chmod(path.stat().st_mode & 0o666)
        sync(path / name)
    frames = spaces[0]

    def bound(array: np.ndarray) -> Any:
        return (array.flat[0] if (array == array.flat[0]).all() else array).tolist()

    observations = {
        "shape": frames.shape,
        "dtype": frames.dtype.name,
        "low": bound(frames.low),
        "high": bound(frames.high),
    }
    manifest = {
        "counters": asdict(counters),
        "experiment": experiment.to_data(),
        "observations": observations,
        "actions": int(spaces[1].n),
        "own_actions": own_actions,
        "crc32": {name: _checksum(path / name) for name in files},
    }
    write_json(path / MANIFEST, manifest)


def add(folder: Path, step: int, fill: Callable[[Path], None], keep: int | None) -> Path:
    """Adds a checkpoint that appears whole or not at all, then removes the oldest past `keep`."""
    partial, final = folder / ".partial", folder / f"step-{step:09d}"
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        fill(partial)
        sync(partial)
        if final.exists():  # it was skipped as damaged, and is still the user's
            final.rename(folder / f"{final.name}.damaged-{final.stat().st_mtime_ns}")
        partial.rename(final)
        sync(folder)
        for old in [path for path in by_step(folder) if step_of(path) <= step][keep:] if keep else []:
            old.rename(partial)
            shutil.rmtree(partial)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return final


def newest(folder: Path) -> Checkpoint | None:
    for path in by_step(folder):
        try:
            return Checkpoint(path)
        except Damaged as error:
            log.warning("%s It is skipped.", error)
    return None


def find(path: Path) -> Checkpoint:
    """The checkpoint at `path`, or the newest good one of the run there."""
    if path.name in (MANIFEST, MODEL, STATE):
        path = path.parent
    if not path.is_dir():
        raise Refused(f"There is no run or checkpoint at {path}. Give a folder that `train` wrote.")
    if any((path / name).exists() for name in (MANIFEST, MODEL, STATE)):
        return Checkpoint(path)
    found = newest(path / "checkpoints") or newest(path)
    if found is None:
        raise Refused(f"There is no checkpoint in {path}. Train first, or give another run's folder.")
    return found


def _apart(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """On the host, with copies of those that share memory, as tied weights do: safetensors refuses them."""
    found, seen = {}, set()
    for key, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        place = tensor.untyped_storage().data_ptr()
        found[key] = tensor.clone() if place in seen else tensor
        seen.add(place)
    return found


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            checksum = zlib.crc32(block, checksum)
    return checksum

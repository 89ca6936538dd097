"""Checkpoints: tensors in safetensors files and the rest in JSON, so loading one runs no code."""

import logging
import os
import re
import shutil
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym_spaces
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, load_file, save_file

from procgen_kit.config.schema import Experiment
from procgen_kit.envs.state import WrapperState
from procgen_kit.learning import encoding, saving
from procgen_kit.learning.rewards import deviations
from procgen_kit.runs import code, fingerprint, provenance, trust
from procgen_kit.runs.folder import refuse_links
from procgen_kit.runs.manifest import MANIFEST, MODEL, STATE, WRAPPERS, by_step, checksum, damage, step_of
from procgen_kit.runs.migrations import migrated
from procgen_kit.runs.progress import Counters
from procgen_kit.runs.record import Record
from procgen_kit.system import project
from procgen_kit.system.errors import Refused
from procgen_kit.system.files import read_json, sync, write_json

log = logging.getLogger(__name__)


class Damaged(Refused):
    pass


class Checkpoint:
    """A checkpoint whose files have been checked. It holds its weights, as a run may prune it meanwhile."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.run = path.parent.parent if path.parent.name == "checkpoints" else path
        refuse_links(self.run)
        manifest = self.manifest = read_json(path / MANIFEST) or {}
        try:
            self.can_resume = (path / STATE).exists()
            if fault := damage(path):
                raise ValueError(fault)
            self.weights = (path / MODEL).read_bytes()
            self.own_actions = manifest.get("own_actions", False)  # then playing needs the agent's code
            self.wrappers = (path / WRAPPERS).read_bytes() if WRAPPERS in manifest["crc32"] else None
            manifest["experiment"] = migrated(manifest["experiment"])
            self.experiment = Experiment.stored(manifest["experiment"], str(path / MANIFEST))
            self.counters = Counters.of(manifest["counters"])
            frames = manifest["observations"]
            shape = tuple(frames["shape"])
            dtype = np.dtype(frames["dtype"])
            low, high = (np.broadcast_to(np.array(frames[k], dtype), shape) for k in ("low", "high"))
            self.spaces: tuple[Any, Any] = (
                gym_spaces.Box(low, high, shape, dtype.type),
                gym_spaces.Discrete(manifest["actions"]),
            )
            # What each game's rewards were divided by, which is thus the unit of the values.
            self.reward_scales: list[float] = manifest.get("reward_scales") or self._stored_scales()
        except (OSError, ValueError, LookupError, TypeError, AttributeError, SafetensorError) as error:
            raise Damaged(f"The checkpoint {path} is damaged: {error}.") from None

    @property
    def targets(self) -> list[str]:
        """The user's code that playing it needs."""
        return self.experiment.targets(self.own_actions)

    @property
    def wrapper_state(self) -> WrapperState:
        return encoding.decode(load(self.wrappers)) if self.wrappers else {}

    def code_of_training(self) -> tuple[dict[str, str], Path]:
        """The hashes of the files that saved it, and the folder with the run's copy of them."""
        record = Record.read(self.run)
        versions = record.code if record else []
        used = code.versions_until(versions, self.counters.env_steps)
        files = self.manifest.get("code") or (used[-1]["files"] if used else {})
        return files, code.copy_at(self.run, versions, self.counters.env_steps)

    def with_code(self, training: bool = False) -> Experiment:
        """The experiment, with the code that plays it as it was trained, and the keys of any such agent."""
        targets = self.experiment.targets(self.own_actions or training)
        trained, copy = self.code_of_training()
        trust.check_names(self.run, targets, copy)

        def gives_same_outputs() -> bool:
            trust.check_kinds(self.run, self.experiment, targets, copy)
            now = fingerprint.take(self.experiment, self.spaces, load(self.weights))
            return fingerprint.matches(self.manifest.get("fingerprint"), now)

        try:
            self.experiment.code = provenance.earlier_code(
                self.run, targets, trained, copy, gives_same_outputs
            )
            trust.check_kinds(self.run, self.experiment, targets, copy)
        except ModuleNotFoundError as error:
            raise Refused(
                f"The policy in {self.run} needs the module {error.name}, which is not here. Run this in "
                "the repository that trained it, or install that module."
            ) from None
        # A model of a notebook or of an installed package has no file to compare.
        has_no_file = not (self.experiment.code or code.users_files(targets[:1]))
        if has_no_file and self.manifest.get("fingerprint") and not gives_same_outputs():
            raise Refused(
                f"The model {targets[0]} no longer gives the outputs that it gave when {self.run} was "
                "trained, so its score would be wrong. Restore the earlier version."
            )
        source = str(self.path / MANIFEST)
        return Experiment.stored(self.manifest["experiment"], source, self.own_actions, self.experiment.code)

    def tensors(self, training: bool = True) -> "Tensors":
        if training and not self.can_resume:
            raise Refused(f"{self.path} has no training state to go on from. Use it as initial_weights.")
        actions = self.experiment.game_actions(int(self.spaces[1].n))
        return Tensors(
            self.path, load(self.weights), load_file(self.path / STATE) if training else {}, actions
        )

    def _stored_scales(self) -> list[float]:
        if not (self.can_resume and self.experiment.config.normalize_rewards):
            return [1.0]
        with safe_open(self.path / STATE, "pt") as file:
            return list(deviations(file.get_tensor("reward_sums").reshape(3, -1)).nan_to_num(1).tolist())


@dataclass
class Tensors:
    """What a checkpoint's two files hold, so that it can be sent to another node."""

    path: Path
    model: dict[str, torch.Tensor]
    training: dict[str, torch.Tensor]
    actions: list[int] | None  # the game's own behind each of the policy's

    def load_model(self, model: torch.nn.Module) -> None:
        try:
            model.load_state_dict(self.model)
        except RuntimeError as error:
            raise Refused(
                f"The model's code no longer fits the weights in {self.path}. Restore the code, or "
                f"train again with --fresh.\n{error}"
            ) from None


def write(
    path: Path,
    experiment: Experiment,
    spaces: tuple[Any, Any],
    counters: Counters,
    own_actions: bool,
    model: Mapping[str, torch.Tensor],
    state: Mapping[str, torch.Tensor],
    wrappers: WrapperState,
    code_hashes: dict[str, str],
) -> None:
    files = {MODEL: _apart(model), STATE: _apart(state)}
    if wrappers:
        files[WRAPPERS] = _apart(saving.encoded_state(wrappers, "a wrapper"))
    for name, tensors in files.items():
        try:
            save_file(tensors, path / name)
        except SafetensorError as error:
            found = re.search(r"os error (\d+)", str(error))
            if not found:
                raise
            raise OSError(int(found[1]), os.strerror(int(found[1])), str(path / name)) from None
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
        "code": code_hashes,
        "fingerprint": fingerprint.take(experiment, spaces, files[MODEL]),
        "crc32": {name: checksum(path / name) for name in files},
    }
    write_json(path / MANIFEST, manifest)


def add(folder: Path, step: int, fill: Callable[[Path], None]) -> Path:
    """Adds a checkpoint that appears whole or not at all."""
    partial = folder / ".partial"
    final = folder / f"step-{step:09d}"
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        fill(partial)
        sync(partial)
        if final.exists():  # it was skipped as damaged, and is still the user's
            final.rename(folder / f"{final.name}.damaged-{final.stat().st_mtime_ns}")
        partial.rename(final)
        sync(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return final


def prune(newest: Path, keep: int | None, best: Path | None) -> None:
    """Removes the oldest past `keep`, apart from the `best`. A damaged one stays, and does not count."""
    older = [path for path in by_step(newest.parent) if step_of(path) < step_of(newest)]
    if keep and len(older) >= keep:
        whole = [
            path for path in older if _is_whole(path, *(each.stat().st_ctime_ns for each in path.iterdir()))
        ]
        for old in set(whole[keep - 1 :]) - {best}:
            shutil.rmtree(old.rename(newest.with_name(".partial")))


@lru_cache(64)
def _is_whole(path: Path, *changed_at: int) -> bool:
    """Cached by the times of its files, as a buffer may take gigabytes."""
    return (path / STATE).exists() and not damage(path)


def newest(folder: Path, to_resume: bool = False) -> Checkpoint | None:
    listed = by_step(folder)
    while listed:
        try:
            found = Checkpoint(path := listed.pop(0))
            if found.can_resume or not (to_resume or not path.exists()):
                return found
            raise Damaged(f"The checkpoint {path} has no training state.")
        except Damaged as error:
            if path.exists():
                log.warning("%s It is skipped.", error)
            else:  # a run has pruned it, and so has a newer one
                listed = by_step(folder)
    return None


def find(path: Path) -> Checkpoint:
    """The checkpoint at `path`, or the newest good one of the run there."""
    if path.name in (MANIFEST, MODEL, STATE):
        path = path.parent
    path = project.find_file(path)
    if not path.is_dir():
        raise Refused(f"There is no run or checkpoint at {path}. Give a folder that `train` wrote.")
    refuse_links(path)
    if any((path / name).exists() for name in (MANIFEST, MODEL, STATE)):
        return Checkpoint(path)
    found = newest(path / "checkpoints") or newest(path)
    if found is None:
        raise Refused(f"There is no checkpoint in {path}. Train first, or give another run's folder.")
    return found


def _apart(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """On the host, with copies of those that share memory, as tied weights do: safetensors refuses them."""
    found = {}
    seen = set()
    for key, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        place = tensor.untyped_storage().data_ptr()
        found[key] = tensor.clone() if place in seen else tensor
        seen.add(place)
    return found

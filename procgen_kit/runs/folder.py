"""Finds run folders, and the files in them."""

import re
import stat
from pathlib import Path
from typing import Any

from procgen_kit.runs.manifest import newest_whole
from procgen_kit.runs.record import RECORD
from procgen_kit.system import project
from procgen_kit.system.errors import Refused
from procgen_kit.system.files import read_json

FINISHED = ("steps", "time", "iterations", "return")  # the reasons to stop that end a run
SUMMARY = "summary.json"
SCORE = "rollout.json"  # the largest rollout of the newest weights
CLIP = "clip.mp4"
# All that the kit reads or writes in a run's folder, or in a checkpoint's.
_USED = re.compile(
    r"checkpoints|code(-until-\d+)?|(run|summary|trial|checkpoint|rollout.*)\.json|\w+\.safetensors|clip\.\w+"
    r"|experiment\.yaml|progress\.csv|(ray|loggers)\.log|\w+-id\.txt|wandb|curve\.png|video\.gif|\.lock|\.stop"
)


def refuse_links(run: Path) -> None:
    """In a folder that someone sent, a link could make the kit read or write any of the user's files."""
    used = [path for path in run.glob("*") if _USED.fullmatch(path.name)]
    while used:
        path = used.pop()
        try:
            mode = path.lstat().st_mode
            if stat.S_ISDIR(mode) and path.name != "wandb":  # wandb keeps links of its own there
                used += path.iterdir()
        except FileNotFoundError:  # a run that is under way has pruned it
            continue
        if not (stat.S_ISDIR(mode) or stat.S_ISREG(mode)):
            raise Refused(
                f"{path} is a link or a special file, and the kit follows none in a run's folder. "
                "Remove it, or put a copy of the real file in its place."
            )


def slug(text: str) -> str:
    return re.sub(r"[^\w=+-]+", "-", text).strip("-")[:60] or "run"


def is_finished(run: Path) -> bool:
    return (read_json(run / SUMMARY) or {}).get("stop_reason") in FINISHED


def score_file(run: Path, name: str | None = None) -> Path:
    if name is not None and not re.fullmatch(r"[\w-]{1,60}", name):
        raise Refused(f"{name!r} cannot name a score. Use up to 60 letters, digits and dashes.")
    return run / (SCORE if name is None else f"rollout-{name}.json")


def stored_score(run: Path, checkpoint: Path | None, name: str | None = None) -> dict[str, Any] | None:
    """The run's stored rollout, if it is whole and of that checkpoint."""
    score = read_json(score_file(run, name)) or {}
    is_whole = score.keys() >= {"checkpoint", "episodes", "mean_return", "ci95", "normalized_score"}
    return (
        score if is_whole and (not checkpoint or Path(score["checkpoint"]).name == checkpoint.name) else None
    )


def current_score(run: Path, name: str | None = None) -> dict[str, Any] | None:
    """That of the weights that `rollout` would play."""
    return stored_score(run, newest_whole(run), name)


def set_scores_aside(run: Path, checkpoint: Path) -> None:
    """A checkpoint that replaces a damaged one has its name, but other weights than any score of it."""
    for path in run.glob("rollout*.json"):
        if Path((read_json(path) or {}).get("checkpoint", "")).name == checkpoint.name:
            path.rename(path.with_name(f"{path.name}.kept-{path.stat().st_mtime_ns // 10**6}"))


def runs_in(folder: Path) -> list[Path]:
    """The run in a folder, or else those below it."""
    if (folder / RECORD).exists():
        return [folder]
    return sorted(path.parent for path in folder.rglob(RECORD))


def latest_run() -> Path:
    outputs = project.outputs()
    runs = [run for run in (outputs, *outputs.glob("*")) if (run / "checkpoints").is_dir()]
    if not runs:
        raise Refused(f"There is no checkpoint in {outputs}. Train first, or name a run's folder.")
    return max(runs, key=lambda run: (run / "checkpoints").stat().st_mtime_ns)


def numbered(stem: str) -> list[Path]:
    """The folders `stem-NNN` in the outputs, newest first."""
    found = [p for p in project.outputs().glob("*") if re.fullmatch(rf"{re.escape(stem)}-\d+", p.name)]
    return sorted(found, key=lambda path: int(path.name.rpartition("-")[2]), reverse=True)


def new_folder(stem: str) -> Path:
    number = max((int(path.name.rpartition("-")[2]) for path in numbered(stem)), default=0)
    while True:
        number += 1
        folder = project.outputs() / f"{stem}-{number:03d}"
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise Refused(f"Cannot make {folder}: {error.strerror}. Use --output.") from None
        return folder

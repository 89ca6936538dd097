"""Writes what a colleague needs to play a run: its folder, without training state. The zoo is made so."""

import shutil
import tempfile
from dataclasses import asdict
from pathlib import Path

from procgen_kit import __version__
from procgen_kit.config.schema import as_yaml
from procgen_kit.runs import checkpoint, code, folder, trust
from procgen_kit.runs.manifest import MANIFEST, MODEL, STATE, WRAPPERS
from procgen_kit.runs.progress import Row, as_csv, read_rows
from procgen_kit.runs.record import RECORD, Record
from procgen_kit.system.errors import Refused
from procgen_kit.system.files import check_writable, read_json, write_json
from procgen_kit.system.sources import follow_imports

CURVE_ROWS = 200


def export_folder(saved: checkpoint.Checkpoint, target: Path) -> None:
    if target.is_symlink() or (target.exists() and (not target.is_dir() or any(target.iterdir()))):
        raise Refused(f"{target} is not empty, and nothing is overwritten. Choose a new folder.")
    if target.resolve() == Path.cwd():  # replacing it would leave the shell in a deleted folder
        raise Refused(f"{target} is the folder that you are in. Name a new one, such as ./agent.")
    target = target.resolve()
    check_writable(target.with_name(f"{target.name}.probe"), "export")
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        _fill(draft := Path(scratch, "agent"), saved)
        draft.replace(target)


def _fill(target: Path, saved: checkpoint.Checkpoint) -> None:
    run = saved.run
    steps = saved.counters.env_steps
    own = Path("checkpoints", f"step-{steps:09d}")
    (target / own).mkdir(parents=True)
    (target / own / MODEL).write_bytes(saved.weights)
    if saved.wrappers:
        (target / own / WRAPPERS).write_bytes(saved.wrappers)
    checksums = {name: value for name, value in saved.manifest["crc32"].items() if name != STATE}
    manifest = saved.manifest | {"crc32": checksums, "reward_scales": saved.reward_scales}
    write_json(target / own / MANIFEST, manifest)
    experiment = saved.manifest["experiment"]
    record = Record.read(run) or Record(experiment, experiment, [], __version__)
    record.code = code.versions_until(record.code, steps)
    write_json(target / RECORD, asdict(record))
    (target / "experiment.yaml").write_text(as_yaml(saved.manifest["experiment"]), encoding="utf-8")
    if rows := [row for row in read_rows(run) if row["env_steps"] <= steps]:
        (target / "progress.csv").write_text(as_csv(_curve(rows)), encoding="utf-8")
    for path in (run / folder.SUMMARY, *run.glob("rollout*.json")):  # unless they tell of other weights
        content = read_json(path) or {}
        if Path(content.get("checkpoint") or "").name == saved.path.name:
            places = {"run": ".", "checkpoint": str(own), "best_checkpoint": None}
            write_json(target / path.name, content | {k: v for k, v in places.items() if k in content})
    if (target / folder.SCORE).exists() and (run / folder.CLIP).exists():
        shutil.copyfile(run / folder.CLIP, target / folder.CLIP)
    for name, path in _code_for_playing(saved).items():
        (target / code.COPY / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target / code.COPY / name)


def _code_for_playing(saved: checkpoint.Checkpoint) -> dict[str, Path]:
    """The files as they were when they saved these weights. None of them is run."""
    trained, copy = saved.code_of_training()
    if not trained:  # release 1.1 kept no code
        trust.check_names(saved.run, saved.targets, copy)
        return code.users_files(saved.targets)

    def locate(name: str) -> Path | None:
        if name not in trained:
            return None
        if source := code.any_source(name, trained[name], copy):
            return source
        if saved.with_code().code:  # it refuses unless today's file computes the same
            raise Refused(f"The version of {name} that trained {saved.run} is lost. Restore it.")
        return code.locate(name)

    return follow_imports(locate, code.modules_of(saved.targets))[0]


def _curve(rows: list[Row]) -> list[Row]:
    """Fewer rows, and only the columns that tell how the agent played."""
    stride = -(-len(rows) // CURVE_ROWS)
    kept = ("env_steps", "mean_return", "episode_length", "test_return", "normalized_score")
    return [
        {key: value for key, value in row.items() if key.startswith(kept)}
        for index, row in enumerate(rows, 1 - len(rows))
        if index % stride == 0 or "test_return" in row
    ]

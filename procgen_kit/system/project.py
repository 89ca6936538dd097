"""Finds the submission folder, and the user's code in it by name."""

import importlib
import os
import re
import shlex
import sys
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).resolve().parents[1]
DEFAULT_EXPERIMENT = "experiments/cpu.yaml"
ROUND_VARIABLE = "PROCGEN_KIT_ROUND"  # set in an evaluation's containers, to what the round overrides
RLLIB_ALGORITHMS = ("PPO", "APPO", "IMPALA")
CODE_VARIABLE = "PROCGEN_KIT_CODE"  # a folder whose code comes before the project's


def starter() -> Path:
    """The starter files: the wheel's copy, or the checkout that holds this package."""
    packaged = PACKAGE / "starter"
    return packaged if packaged.is_dir() else PACKAGE.parent


def submission_root() -> Path | None:
    """The folder of the `run.sh` that started us, or else the nearest submission folder."""
    if given := os.environ.get("PROCGEN_KIT_PROJECT"):
        return Path(given).resolve()
    here = Path(os.environ.get("TUNE_ORIG_WORKING_DIR") or Path.cwd())
    for folder in (here, *here.parents):
        marks = ("aicrowd.json", "run.sh", "agents", "models", "experiments")
        if (folder / marks[0]).exists() or all((folder / mark).exists() for mark in marks[1:]):
            return folder
    return None


def code_roots() -> list[Path]:
    """Where `agents/`, `models/` and `experiments/` are looked for, in order."""
    root = submission_root()
    return [root] if root else [Path.cwd(), starter()]


def import_roots() -> list[Path]:
    trusted = os.environ.get(CODE_VARIABLE)
    return [*([Path(trusted).expanduser().resolve()] if trusted else []), *code_roots()]


def outputs() -> Path:
    return Path(os.environ.get("OUTPUTS_DIR") or code_roots()[0] / "outputs").expanduser()


def find_file(path: str | Path) -> Path:
    """A path as given if it exists, or else below the submission folder."""
    path = Path(path).expanduser()
    candidates = [path, *(root / path for root in code_roots())]
    return next((candidate for candidate in candidates if candidate.exists()), path)


def submitted_experiment(run_sh: str) -> str | None:
    """The experiment that the text of a `run.sh` names, read without running it."""
    lines = re.findall(r"^\s*(?:export\s+)?EXPERIMENT=(\S.*?)\s*(?:\s#.*)?$", run_sh, re.MULTILINE)
    if not lines:
        return None
    return str(re.sub(r"^\$\{EXPERIMENT:?-(.*)\}$", r"\1", re.sub("[\"']", "", lines[-1])))


def default_experiment() -> Path:
    script = find_file(code_roots()[0] / "run.sh")
    named = submitted_experiment(script.read_text(errors="replace")) if script.exists() else None
    return find_file(os.environ.get("EXPERIMENT") or named or DEFAULT_EXPERIMENT)


def module_names(package: str, roots: list[Path]) -> list[str]:
    """The modules in `agents/` or `models/`, found without importing any."""
    files = [path for root in roots for path in (root / package).glob("*.py")]
    folders = [path.parent for root in roots for path in (root / package).glob("*/__init__.py")]
    return sorted({path.stem for path in files + folders if not path.stem.startswith("_")})


def agent_target(name: str, roots: list[Path]) -> str:
    """`IMPALA` is `agents.impala:Agent`, and `RandomPolicy` is `agents.random_policy:Agent`."""
    library, _, algorithm = name.partition(":")
    if library.lower() == "rllib" and algorithm.upper() in RLLIB_ALGORITHMS:
        return f"ray.rllib.algorithms.{algorithm.lower()}:{algorithm.upper()}"
    if ":" in name:
        return name
    known = {found.replace("_", "").lower(): found for found in module_names("agents", roots)}
    own = as_module(name).lower()
    return f"agents.{known.get(own.replace('_', ''), own)}:Agent"


def as_module(name: str) -> str:
    """The file name for a name from 2020 such as `custom/MyTrainer`."""
    return re.sub(r"\W", "_", name)


def model_target(name: str) -> str:
    return name if ":" in name else f"models.{as_module(name)}:Model"


def import_target(target: str) -> Any:
    """The object that `package.module:name` names."""
    for root in reversed(import_roots()):
        if str(root) not in sys.path:
            sys.path.insert(0, str(root))
    importlib.invalidate_caches()  # in a notebook, the file may be newer than this process
    module, _, name = target.partition(":")
    return getattr(importlib.import_module(module), name)


def how_to_install(extra: str) -> str:
    pins = starter() / "requirements" / f"{extra}.txt"
    return f"Run: {shlex.join([sys.executable, '-m', 'pip', 'install', '-r', str(pins)])}"

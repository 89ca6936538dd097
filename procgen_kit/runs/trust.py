"""A run's folder is data. This decides which of the code that it names may run without the user's word."""

import inspect
import os
import shlex
import sys
from pathlib import Path
from typing import Any

from gymnasium.vector import VectorEnv
from torch import nn

from procgen_kit.config.names import TARGET
from procgen_kit.config.schema import Experiment, is_rllibs
from procgen_kit.learning.agent import Agent
from procgen_kit.runs import code
from procgen_kit.runs.record import RECORD
from procgen_kit.system import ledger, project
from procgen_kit.system.errors import Refused

# Importing these does something, or their wrappers write files wherever their options say.
_NEVER_UNASKED = ("gymnasium.wrappers.vector.rendering", "procgen_kit.server", "procgen_kit.cli")


def how_to_trust(copy: Path) -> str:
    variable = f"{project.CODE_VARIABLE}={shlex.quote(str(copy))}"
    return f"If you trust the code that came with it, put {variable} before the command."


def is_trusted(run: Path) -> bool:
    """Whether the user has given their word for this folder's code."""
    given = os.environ.get(project.CODE_VARIABLE)
    return bool(given and Path(given).expanduser().resolve().is_relative_to(run.resolve()))


def note_trained(run: Path, experiment: Experiment) -> None:
    ledger.note("loggers", run.resolve(), experiment.config.loggers)
    ledger.note("env", experiment.env)


def may_feed_loggers(run: Path, experiment: Experiment) -> bool:
    """A logger is code, and its options say where a score is sent. So only the user's own are fed."""
    return ledger.knows("loggers", run.resolve(), experiment.config.loggers)


def check_names(run: Path, targets: list[str], copy: Path) -> None:
    """Before anything is imported: no target may lead into a folder that someone sent."""
    for target in targets:
        module = target.partition(":")[0]
        is_program = module.endswith(".__main__") or module.startswith(_NEVER_UNASKED)
        is_standard = module.partition(".")[0] in sys.stdlib_module_names and module != "__main__"
        is_name = TARGET.fullmatch(target) and all(part.isidentifier() for part in module.split("."))
        if not is_name or is_program or is_standard:
            raise Refused(f"{run} names `{target}`, which is no model, agent, wrapper or env. It is not run.")
    if is_trusted(run):
        return
    for name, path in code.users_files(targets).items():
        if _may_be_sent(name, path, run) and not code.has_trained_with(name, path):
            raise Refused(
                f"{run} names code in its own folder or beside it, {path}, which is not run unasked. "
                f"{how_to_trust(copy)}"
            )


def check_kinds(run: Path, experiment: Experiment, targets: list[str], copy: Path) -> None:
    """Before anything is called with the folder's arguments: each target must be what it is named as."""
    wrappers = [name for entry in experiment.config.wrappers for name in entry]
    model = project.model_target(experiment.config.model.custom_model)
    for target in targets:
        found = experiment.load(target)
        if target == experiment.env and not (is_trusted(run) or _makes_envs(target, found)):
            raise Refused(
                f"{run} names `{target}` as its env, and that installed function is not called unasked. "
                f"{how_to_trust(copy)}"
            )
        roles = {VectorEnv: target in wrappers, nn.Module: target == model}
        roles[Agent] = not any(roles.values()) and target != experiment.env
        for base, has_role in roles.items():
            is_right = isinstance(found, type) and issubclass(found, base)
            is_right |= base is Agent and is_rllibs(found)
            if has_role and (not is_right or found.__module__.startswith(_NEVER_UNASKED)):
                raise Refused(f"{run} names `{target}`, which is no {base.__name__} that a policy may use.")


def _makes_envs(target: str, function: Any) -> bool:
    if not inspect.isfunction(function) and not ledger.knows("env", target):
        return False
    is_users_own = function.__module__ == "__main__" or code.users_files([f"{function.__module__}:"])
    return bool(
        is_users_own
        or ledger.knows("env", target)
        or list(inspect.signature(function).parameters)[1:3] == ["num_envs", "seed"]
    )


def _may_be_sent(name: str, path: Path, run: Path) -> bool:
    """Whether the file lies in a run's folder, in the outputs, or in one subfolder with this run."""
    parts = Path(name).parts
    root = path.absolute().parents[len(parts) - 1].resolve()
    if root not in [each.resolve() for each in project.import_roots()] and root.is_relative_to(run.resolve()):
        return True  # the command was given from within the run's folder
    if root == run.resolve() and not project.submission_root():
        return True
    folders = [root.joinpath(*parts[:length]) for length in range(1, len(parts))]
    if any((each / RECORD).exists() or each == project.outputs().resolve() for each in folders):
        return True
    return bool(folders) and parts[0] not in ("agents", "models") and run.resolve().is_relative_to(folders[0])

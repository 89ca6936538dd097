"""Checks a submission, then trains and plays it briefly from a clean copy. It needs no Docker."""

import json
import logging
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from procgen_kit.competition.rounds import Round
from procgen_kit.competition.secrets import secret_files
from procgen_kit.competition.static import (
    MAX_SECONDS,
    check_round,
    check_server_limits,
    check_static,
    experiment_path,
)
from procgen_kit.competition.tree import Tree
from procgen_kit.config import schedules
from procgen_kit.runs.progress import read_rows
from procgen_kit.system import project
from procgen_kit.system.errors import Problem, Refused
from procgen_kit.system.project import ROUND_VARIABLE

log = logging.getLogger(__name__)
TIME_LIMIT = 600
MAX_TRIAL_BATCH = 4096
# These stop the copy from running at all, so a trial would only repeat them.
_BLOCKING = {
    "experiment-missing",
    "experiment-invalid",
    "file-missing",
    "file-untracked",
    "file-ignored",
    "round-conflict",
    "rule-pretrained",
    "unreadable",
}


def validate(root: Path, static: bool = False, round_: Round | None = None) -> dict[str, Any]:
    tree = Tree.of_checkout(root)
    problems = [*check_static(tree, with_installed=True), *check_server_limits(tree), *secret_files(tree)]
    if not tree.in_git:
        message = "is no git repository, so it cannot be submitted"
        problems.append(
            Problem("not-a-repository", ".", message, "Run: git init && git add -A", severity="warning")
        )

    def can_run() -> bool:
        return not _BLOCKING & {problem.code for problem in problems}

    if round_ and can_run():
        problems += check_round(tree, round_)
    speed = None
    if not static and can_run():
        log.info("Training briefly and rolling out, from a clean copy...")
        try:
            speed = _try_out(tree, round_)
        except _TrialFailed as failure:
            problems.append(failure.problem)
    return {
        "ok": all(problem.severity != "error" for problem in problems),
        "experiment": _named_experiment(tree),
        "round": round_ and round_.name,
        "speed": speed,
        "problems": [asdict(problem) for problem in problems],
    }


class _TrialFailed(Exception):
    def __init__(self, problem: Problem) -> None:
        self.problem = problem


def _named_experiment(tree: Tree) -> str | None:
    try:
        return experiment_path(tree) if tree.is_plain("run.sh") else None
    except Refused:
        return None


def _try_out(tree: Tree, round_: Round | None) -> dict[str, Any]:
    """Returns how fast it trained, and whether that is enough."""
    name = experiment_path(tree) or ""
    overrides = round_.overrides(next(iter(round_.games))) if round_ else None
    with tempfile.TemporaryDirectory(prefix="procgen-kit-") as scratch:
        copy = Path(scratch, "submission")
        run = Path(scratch, "run")
        tree.copy_to(copy)

        def call(code: str, *arguments: str) -> dict[str, Any]:
            result, error = _call(copy, tree.root, overrides, *arguments)
            if error:
                fix = "Mend the code. If it works in your folder, it needs a file that git does not track."
                if round_:
                    fix += f" Or it does not suit the round {round_.name}."
                raise _TrialFailed(Problem(code, name, error.replace(f"{copy}/", ""), fix))
            return result

        (experiment,) = call("train-failed", "train", name, "--dry-run").values()
        shortened = _shortened(experiment)
        if overrides:  # a round has the last word, even over --set
            overrides |= shortened
        options = [f"--set={key}={json.dumps(value)}" for key, value in shortened.items()]
        call("train-failed", "train", name, "--output", str(run), *options)
        call("rollout-failed", "rollout", str(run), "--episodes", "2")
        speed = read_rows(run)[-1]["steps_per_second"]  # without the first update, which warms up
    steps = experiment["stop"]["timesteps_total"]
    limit = experiment["stop"]["time_total_s"] or MAX_SECONDS
    return {
        "steps_per_second": speed,
        "budget_steps": steps,
        "budget_seconds": steps / speed,
        "time_limit_s": limit,
        "fits_time_limit": steps / speed <= limit,
    }


def _shortened(experiment: dict[str, Any]) -> dict[str, Any]:
    """Two updates. A batch too large to be brief on a CPU is cut, and its minibatch with it."""
    config = experiment["config"]
    # A trial is no run to track, and a test on unseen levels would spoil its timing.
    values: dict[str, Any] = {"config.loggers": [], "config.evaluation_interval": None}
    batch = config["train_batch_size"]
    unroll = config["rollout_fragment_length"]
    if batch > MAX_TRIAL_BATCH:
        batch = unroll * max(1, 1024 // unroll)
        values |= {"config.train_batch_size": batch, "config.sgd_minibatch_size": batch}
    if "aux_interval" in config:  # PPG's auxiliary phase costs the same for each step, however often it comes
        values |= {"config.aux_interval": 1, "config.aux_buffer_steps": None}
    repeats = 1
    for wrapper in config["wrappers"]:
        repeats *= wrapper.get("action_repeat", {"repeats": 1}).get("repeats", 2)
    is_custom = any(":" in key for wrapper in config["wrappers"] for key in wrapper)
    # A wrapper of the user's may skip frames too.
    values["stop.timesteps_total"] = batch * repeats * (8 if is_custom else 2)
    for key in schedules.CONSTANTS:  # shares and steps together might change their order in a shorter run
        values[f"config.{key}"] = config[key] and schedules.in_steps(
            config[key], experiment["stop"]["timesteps_total"]
        )
    return values


def _call(
    copy: Path, original: Path, round_overrides: dict[str, Any] | None, *arguments: str
) -> tuple[dict[str, Any], str | None]:
    environ = {k: v for k, v in os.environ.items() if k not in ("EXPERIMENT", "OUTPUTS_DIR", ROUND_VARIABLE)}
    # The original folder must not be importable, or an untracked file would go unnoticed.
    hidden = [str(original.resolve())]
    kit = [] if (copy / "procgen_kit").is_dir() else [str(project.PACKAGE.parent)]
    start = (
        "import json, os, sys; first, hidden, last = json.loads(sys.argv.pop(1)); "
        "sys.path = first + [p for p in sys.path if os.path.realpath(p) not in hidden] + last; "
        "from procgen_kit.cli.main import main; main()"
    )
    command = [
        sys.executable,
        "-P",
        "-c",
        start,
        json.dumps([[str(copy)], hidden, kit]),
        *arguments,
        "--json",
    ]
    environ.update(PROCGEN_KIT_PROJECT=str(copy), PYTHONPATH=str(copy))
    if round_overrides:
        environ[ROUND_VARIABLE] = json.dumps(round_overrides)
    try:
        done = subprocess.run(
            command,
            cwd=copy,
            env=environ,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIME_LIMIT,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return {}, f"`{arguments[0]}` did not end within {TIME_LIMIT} s"
    try:
        result = json.loads(done.stdout)
    except ValueError:
        return {}, f"`{arguments[0]}` ended with status {done.returncode}:\n{done.stderr[-2000:]}"
    return result, f"`{arguments[0]}` failed: {result.get('error')}" if done.returncode else None

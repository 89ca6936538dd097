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

from procgen_kit.competition.rounds import ROUND_VARIABLE
from procgen_kit.competition.static import check_server_limits, check_static, experiment_path
from procgen_kit.competition.tree import Tree
from procgen_kit.system import project
from procgen_kit.system.errors import Problem

log = logging.getLogger(__name__)
TIME_LIMIT = 600
# These stop the copy from running at all, so a trial would only repeat them.
_BLOCKING = {
    "experiment-missing",
    "experiment-invalid",
    "file-missing",
    "file-untracked",
    "file-ignored",
    "rule-pretrained",
    "unreadable",
}


def validate(root: Path, static: bool = False) -> dict[str, Any]:
    tree = Tree.of_checkout(root)
    problems = [*check_static(tree, with_installed=True), *check_server_limits(tree)]
    if not tree.in_git:
        message = "is no git repository, so it cannot be submitted"
        problems.append(
            Problem("not-a-repository", ".", message, "Run: git init && git add -A", severity="warning")
        )
    if not static and not _BLOCKING & {problem.code for problem in problems}:
        log.info("Training briefly and rolling out, from a clean copy...")
        problems += _try_out(tree)
    return {"ok": all(p.severity != "error" for p in problems), "problems": [asdict(p) for p in problems]}


def _try_out(tree: Tree) -> list[Problem]:
    name = experiment_path(tree) or ""
    with tempfile.TemporaryDirectory(prefix="procgen-kit-") as scratch:
        copy = Path(scratch, "submission")
        run = str(Path(scratch, "run"))
        tree.copy_to(copy)

        def call(code: str, *arguments: str) -> dict[str, Any]:
            result, error = _call(copy, tree.root, *arguments)
            if error:
                fix = "Mend the code. If it works in your folder, it needs a file that git does not track."
                problems.append(Problem(code, name, error.replace(f"{copy}/", ""), fix))
            return result

        problems: list[Problem] = []
        resolved = call("train-failed", "train", name, "--dry-run")
        if not problems:
            call("train-failed", "train", name, "--output", run, *_shortened(*resolved.values()))
        if not problems:
            call("rollout-failed", "rollout", run, "--episodes", "2")
    return problems


def _shortened(experiment: dict[str, Any]) -> list[str]:
    """Two updates. A batch too large to be brief on a CPU is cut, and its minibatch with it."""
    config = experiment["config"]
    values: dict[str, Any] = {"config.loggers": []}  # a trial is no run to track
    batch = config["train_batch_size"]
    unroll = config["rollout_fragment_length"]
    if batch > 1024:
        batch = unroll * max(1, 512 // unroll)
        values |= {"config.train_batch_size": batch, "config.sgd_minibatch_size": batch}
    repeats = 1
    for wrapper in config["wrappers"]:
        repeats *= wrapper.get("action_repeat", {"repeats": 1}).get("repeats", 2)
    is_custom = any(":" in key for wrapper in config["wrappers"] for key in wrapper)
    # A wrapper of the user's may skip frames too.
    values["stop.timesteps_total"] = batch * repeats * (8 if is_custom else 2)
    return [f"--set={key}={value}" for key, value in values.items()]


def _call(copy: Path, original: Path, *arguments: str) -> tuple[dict[str, Any], str | None]:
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

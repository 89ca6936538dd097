"""The checks of a submission that run none of its code."""

import os
import re
import shlex
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from procgen_kit.competition.imports import imported_files, unpinned_imports
from procgen_kit.competition.manifest import read_manifest
from procgen_kit.competition.rounds import Round
from procgen_kit.competition.tree import (
    MAX_ENTRIES,
    MAX_FILE_BYTES,
    MAX_UNPACKED_BYTES,
    MAX_UPLOAD_BYTES,
    ZOO,
    Tree,
    is_sendable,
)
from procgen_kit.config import schedules
from procgen_kit.config.checking import as_data
from procgen_kit.config.games import EnvConfig
from procgen_kit.config.loader import Draft
from procgen_kit.config.schema import PROCGEN, Experiment
from procgen_kit.system import project
from procgen_kit.system.errors import Problem, Refused
from procgen_kit.system.files import read_text
from procgen_kit.system.pins import parse_pins

MAX_STEPS = 8_000_000
MAX_SECONDS = 7200
MAX_WORKERS = 7
REQUIRED = ("aicrowd.json", "run.sh", "Dockerfile", "requirements.txt")


def check_static(tree: Tree, with_installed: bool = False) -> list[Problem]:
    """`with_installed` also compares the code's imports with this machine's packages."""
    problems = list(_check_files(tree))
    needed = [name for name in REQUIRED if tree.is_plain(name)]
    for name in sorted(set(REQUIRED) - set(needed)):
        fix = "Copy it from a new repository (procgen-kit init DIR)."
        problems.append(Problem("file-missing", name, "is missing, or is not a plain file", fix))
    checks = {
        "aicrowd.json": lambda: read_manifest(tree)[1],
        "requirements.txt": lambda: _check_pins(tree),
        "Dockerfile": lambda: [*_check_dockerfile(tree), *buildkit_problems(tree)],
        "run.sh": lambda: [*_check_script(tree), *_check_experiment(tree, needed, with_installed)],
    }
    for name in list(needed):
        try:
            problems += checks[name]()
        except Refused as refusal:
            problems += [replace(problem, file=name) for problem in refusal.problems]
    in_image = set(tree.in_image())
    for name in sorted(set(needed)):
        if name not in tree.files:
            fix = f"Run: git add -f {shlex.quote(name)}"
            problems.append(Problem("file-untracked", name, "is needed, but git does not track it", fix))
        elif name not in in_image and name in tree.sent():
            fix = "Remove its pattern from .dockerignore."
            problems.append(Problem("file-ignored", name, "is needed, but left out of the image", fix))
    return problems


def check_round(tree: Tree, round_: Round) -> Iterator[Problem]:
    """What a round's games and budgets would break, in an experiment that is valid by itself."""
    name = experiment_path(tree) or ""
    draft = Draft.read(tree.root / name).with_values(round_.overrides(next(iter(round_.games))))
    experiment, errors, _ = draft.examine(static_root=tree.root)
    for error in errors:
        fix = "Change the experiment so that it suits the round, whose settings you cannot override."
        yield Problem("round-conflict", name, f"in the round {round_.name}, {error.message}", fix)
    if "plr" in map(str.lower, experiment.agents) and not round_.num_levels:
        message = f"PLR chooses among a limited number of levels, and the round {round_.name} trains on all"
        yield Problem(
            "round-conflict", name, message, "Leave PLR out, or enter a round such as generalization."
        )
    for key in schedules.CONSTANTS:
        points = schedules.in_steps(getattr(experiment.config, key), round_.timesteps_total)
        if points and points[-1][0] > round_.timesteps_total:
            message = f"config.{key} runs to step {points[-1][0]:,}, past the end of the round"
            yield Problem(
                "round-schedule", name, message, "Write its places as shares, such as 100%.", None, "warning"
            )


def experiment_path(tree: Tree) -> str | None:
    """The submitted experiment, relative to the root."""
    named = project.submitted_experiment(read_text(tree.root / "run.sh"))
    return os.path.normpath(named) if named else None


def _check_files(tree: Tree) -> Iterator[Problem]:
    for name in sorted(tree.files):
        if not tree.is_plain(name):
            yield Problem(
                "file-not-plain",
                name,
                "is a link or a submodule, which is not sent",
                "Commit its content instead.",
            )
        elif (size := (tree.root / name).stat().st_size) > MAX_FILE_BYTES:
            message = f"has {size / 1e6:.0f} MB, and an evaluator removes files over 30 MB"
            yield Problem("file-too-large", name, message, f"Run: git rm --cached {shlex.quote(name)}")


def check_server_limits(tree: Tree) -> Iterator[Problem]:
    names = tree.sent()
    fix = "Take files out of git with git rm --cached."
    size = sum((tree.root / name).stat().st_size for name in names)
    for name in names:
        if not is_sendable(name):
            yield Problem(
                "server-limit", ascii(name), "has too long, too deep or an unprintable name", "Rename it."
            )
    if len(names) > MAX_ENTRIES or size > MAX_UNPACKED_BYTES:
        limits = f"{MAX_ENTRIES:,} files and {MAX_UNPACKED_BYTES // 10**6} MB"
        yield Problem(
            "server-limit",
            ".",
            f"has {len(names):,} files of {size / 1e6:.0f} MB, and a server takes {limits}",
            fix,
        )
    elif size > 0.9 * MAX_UPLOAD_BYTES:
        with tempfile.TemporaryFile() as archive:
            tree.write_archive(names, archive, compressed=True)
            if (packed := os.fstat(archive.fileno()).st_size) > MAX_UPLOAD_BYTES:
                message = f"packs to {packed / 1e6:.0f} MB, and a server takes {MAX_UPLOAD_BYTES // 10**6} MB"
                yield Problem("server-limit", ".", message, fix)


def buildkit_problems(tree: Tree) -> Iterator[Problem]:
    """Images are built through Docker's API, which drives only the classic builder."""
    flag = r"(?:--[\w-]+(?:=\S+)? +){0,4}(--(?:mount|network|security|chmod|link|parents|checksum)\b)"
    heredoc = r"[^\n\"'<]*(<<-?['\"]?[A-Za-z]+)"
    text = read_text(tree.root / "Dockerfile")
    for found in re.finditer(rf"(?im)^[ \t]*(?:RUN|COPY|ADD)[\s\\]{{1,40}}(?:{flag}|{heredoc})", text):
        message = f"`{found[1] or found[2]}` needs BuildKit, and images are built without it"
        line = text.count("\n", 0, found.start()) + 1
        yield Problem(
            "needs-buildkit", "Dockerfile", message, "Write that step as a plain RUN or COPY.", line
        )


def _check_pins(tree: Tree) -> Iterator[Problem]:
    for line, text in parse_pins(read_text(tree.root / "requirements.txt")).loose:
        fix = "Write name==version here, or add it to pyproject.toml and run ./run.sh pin."
        yield Problem("requirement-unpinned", "requirements.txt", f"`{text}` fixes no version", fix, line)


def _check_dockerfile(tree: Tree) -> Iterator[Problem]:
    lines = [
        line for line in read_text(tree.root / "Dockerfile").splitlines() if not line.lstrip().startswith("#")
    ]
    text = re.sub(r"\\\s*\n", " ", "\n".join(lines))
    installs = (
        r"^\s*RUN\b.*\bpip[\d.]*\W+(install\b[^&;|\n]*(-r|--requirement)\W*|sync\s+)\S*requirements\.txt"
    )
    if not re.search(installs, text, re.MULTILINE | re.IGNORECASE):
        fix = "Add: COPY requirements.txt /tmp/ and RUN pip install -r /tmp/requirements.txt"
        yield Problem("pins-not-installed", "Dockerfile", "does not install requirements.txt", fix)


def _check_script(tree: Tree) -> Iterator[Problem]:
    path = tree.root / "run.sh"
    if not tree.files.get("run.sh", True) or not path.stat().st_mode & 0o100:
        yield Problem(
            "run-sh-not-executable",
            "run.sh",
            "has no run bit",
            "Run: chmod +x run.sh && git add --chmod=+x run.sh",
        )
    script = path.read_bytes()
    if b"\r" in script:
        yield Problem("run-sh-crlf", "run.sh", "has Windows line endings", r"Run: sed -i 's/\r$//' run.sh")
    if not script.startswith(b"#!"):
        yield Problem(
            "run-sh-no-shebang",
            "run.sh",
            "does not start with #!",
            "Save it as UTF-8 without a byte-order mark.",
        )


def _check_experiment(tree: Tree, needed: list[str], with_installed: bool) -> Iterator[Problem]:
    """Also adds the files that the experiment uses to `needed`."""
    name = experiment_path(tree)
    if name is None or name.startswith(("/", "..")) or not tree.is_plain(name):
        message = (
            f"names the experiment {name}, which is no file in the repository"
            if name
            else "sets no EXPERIMENT"
        )
        yield Problem(
            "experiment-missing",
            "run.sh",
            message,
            "Write EXPERIMENT=experiments/NAME.yaml, with a plain path.",
        )
        return
    needed.append(name)
    try:
        draft = Draft.read(tree.root / name)
        experiment, errors, _ = draft.examine(static_root=tree.root)
    except Refused as refusal:
        yield from (replace(p, file=name, code="experiment-invalid") for p in refusal.problems)
        return
    yield from (replace(problem, file=name) for problem in errors)
    for code, keys, message, fix in _broken_rules(experiment):
        line = draft.document.locate(tuple(keys.split(".")))[1]
        yield Problem(
            code,
            name,
            f"{keys}: {message}",
            fix,
            line,
            "warning" if code in ("env-options", "initial-weights") else "error",
        )
    targets = [
        *(project.agent_target(agent, [tree.root]) for agent in experiment.agents),
        project.model_target(experiment.config.model.custom_model),
        experiment.env,
        *(key for wrapper in experiment.config.wrappers for key in wrapper),
    ]
    files, outside = imported_files(
        tree, name, [target.partition(":")[0] for target in targets if ":" in target]
    )
    needed += files
    if with_installed and {"requirements.txt", "Dockerfile"} <= set(needed):
        yield from unpinned_imports(tree, outside)
    needed += [
        f"procgen_kit/{file}"
        for file in ("__init__.py", "__main__.py")
        if tree.is_plain(f"procgen_kit/{file}")
    ]


def _broken_rules(experiment: Experiment) -> Iterator[tuple[str, str, str, str]]:
    config = experiment.config
    stop = experiment.stop
    if stop.timesteps_total > MAX_STEPS:
        yield "rule-steps", "stop.timesteps_total", f"is over the limit of {MAX_STEPS:,}", "Lower it."
    if (stop.time_total_s or 0) > MAX_SECONDS:
        yield "rule-time", "stop.time_total_s", f"is over the limit of {MAX_SECONDS}", "Lower it."
    workers = (0 if config.num_workers == "auto" else config.num_workers) + (
        not experiment.disable_evaluation_worker
    )
    if workers > MAX_WORKERS:
        message = f"makes {workers} workers with any evaluation worker, and the limit is {MAX_WORKERS}"
        yield (
            "rule-workers",
            "config.num_workers",
            message,
            "Use 6 at most, or 7 with disable_evaluation_worker: true.",
        )
    learner, each = (
        0 if share == "auto" else share for share in (config.num_gpus, config.num_gpus_per_worker)
    )
    if learner + workers * each > 1 + 1e-9:
        message = f"{learner:g} + {workers} workers x {each:g} is more than the node's one GPU"
        yield "rule-gpus", "config.num_gpus", message, "Lower num_gpus or num_gpus_per_worker, or use auto."
    if config.initial_weights:
        message = "starts from trained weights, which the rules forbid"
        is_zoo = ZOO in Path(config.initial_weights).parts
        yield (
            "rule-pretrained" if is_zoo else "initial-weights",
            "config.initial_weights",
            message,
            "Remove it.",
        )
    if experiment.env != PROCGEN:
        yield "custom-env", "env", "a round refuses a custom env", f"Use {PROCGEN}, with wrappers."
        return
    defaults = as_data(EnvConfig())
    if changed := [
        key for key, value in config.env_config.items() if isinstance(value, bool) and value != defaults[key]
    ]:
        yield (
            "env-options",
            "config.env_config",
            f"a round resets {', '.join(changed)}",
            "Remove them, to train as it will.",
        )

"""Runs trials on Ray Tune. Each has its own cores, and is an ordinary run that ends with a score."""

import hashlib
import json
import logging
import os
import signal
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.progress_reporter import TrialProgressCallback

from procgen_kit.cluster.grid import Trial
from procgen_kit.cluster.mirror import mirrored
from procgen_kit.cluster.remote import remote
from procgen_kit.cluster.session import RaySession
from procgen_kit.config.loader import Draft
from procgen_kit.config.reader import Document
from procgen_kit.runs import folder
from procgen_kit.scoring.rollout import rollout
from procgen_kit.system.errors import describe
from procgen_kit.system.files import FORMAT_VERSION, locked, read_json, wait_unlocked, write_json
from procgen_kit.system.machine import this_machine
from procgen_kit.training.plan import make_plan
from procgen_kit.training.run import Hooks
from procgen_kit.training.run import run as run_training

log = logging.getLogger(__name__)
RECORD, OUTCOME = "sweep.json", "trial.json"
CPUS_PER_GPU_TRIAL = 4
RETRIES = 2  # for a trial whose process or node dies. An error in its code is not retried.


def sweep(trials: list[Trial], output: Path | None, episodes: int, ray_address: str | None) -> dict[str, Any]:
    identity = hashlib.sha256(json.dumps([t.experiment.to_data() for t in trials]).encode()).hexdigest()
    root = (output or _choose(trials[0].experiment.name, identity)).resolve()
    with locked(root, "Wait for it, or choose another --output."):
        for trial in trials:
            folder.check_continues(root / trial.name, trial.experiment, fresh=False)
        todo = [trial for trial in trials if not _is_scored(root / trial.name, trial)]
        write_json(root / RECORD, {"identity": identity, "status": "interrupted"})
        log.info("Sweep in %s: %d of %d trials to run.", root, len(todo), len(trials))
        if todo:
            with RaySession(root / "ray.log") as session:
                machine = this_machine()
                if ray_address:
                    session.join(ray_address, machine)
                session.start(None, machine.cpus, int(machine.gpus))
                _run_trials(todo, root, episodes)
        outcomes = [_outcome(root / trial.name, trial) for trial in trials]
        states = {outcome["status"] for outcome in outcomes}
        status = next(state for state in ("interrupted", "failed", "scored") if state in states)
        result = {"identity": identity, "status": status, "output": str(root), "trials": outcomes}
        write_json(root / RECORD, result)
    return {"format_version": FORMAT_VERSION, **result}


def fair_share(nodes: list[dict[str, float]], trials: int) -> tuple[int, float]:
    """The CPUs and GPU of each trial: equal shares that fit every node and leave little idle."""
    if with_gpus := [node for node in nodes if node.get("GPU")]:
        gpus = sum(node["GPU"] for node in with_gpus)
        cpus_per_gpu = min(node.get("CPU", 1) / node["GPU"] for node in with_gpus)
        per_gpu = max(1, int(min(-(-trials // gpus), cpus_per_gpu // CPUS_PER_GPU_TRIAL)))
        return max(1, int(cpus_per_gpu // per_gpu)), int(100 / per_gpu) / 100
    sizes = [int(node.get("CPU", 0)) for node in nodes]
    return next((n for n in range(max(sizes), 1, -1) if sum(size // n for size in sizes) >= trials), 1), 0


def _run_trials(trials: list[Trial], root: Path, episodes: int) -> None:
    cpus, gpu = fair_share([node["Resources"] for node in ray.nodes() if node["Alive"]], len(trials))
    log.info("Each trial gets %d CPU(s) and %g GPU(s).", cpus, gpu)
    experiments = {trial.name: trial.experiment.to_data() for trial in trials}
    home = ray.get_runtime_context().get_node_id()
    for trial in trials:
        (root / trial.name / OUTCOME).unlink(missing_ok=True)

    def run_trial(config: dict[str, str]) -> None:
        name = config["name"]
        _train_and_score(experiments[name], root / name, home, cpus, gpu, episodes)

    os.environ.update(
        RAY_AIR_NEW_OUTPUT="0",  # it prints a banner whatever the verbosity
        RAY_CHDIR_TO_TRIAL_DIR="0",
        TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1",
        TUNE_DISABLE_SIGINT_HANDLER="1",
        TUNE_MAX_PENDING_TRIALS_PG=str(len(trials)),
    )
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as scratch:
        failures = tune.FailureConfig(max_failures=RETRIES)
        settings = tune.RunConfig(
            storage_path=scratch, verbose=0, failure_config=failures, callbacks=[_Announcer(root)]
        )
        tuner = tune.Tuner(
            tune.with_resources(run_trial, {"cpu": cpus, "gpu": gpu}),
            param_space={"name": tune.grid_search(list(experiments))},
            tune_config=tune.TuneConfig(trial_dirname_creator=lambda trial: trial.trial_id),
            run_config=settings,
        )
        try:
            tuner.fit()
        except KeyboardInterrupt:
            log.info("Stopping. Repeat the command to go on.")
            _save_running_trials(root, list(experiments))
        finally:
            signal.signal(signal.SIGTERM, previous)


def _train_and_score(
    data: dict[str, Any], run: Path, home: str, cpus: int, gpu: float, episodes: int
) -> None:
    with mirrored(run, home) as (local, push):
        error = None
        try:
            experiment, _ = Draft.of(Document(run.name, data)).check()
            machine = this_machine()
            machine = replace(machine, cpus=cpus, gpus=min(gpu, machine.gpus))
            hooks = Hooks(on_save=push, should_stop=_stop_requested(local), remote=remote)
            summary = run_training(experiment, make_plan(experiment, machine), local, False, hooks)
            if summary["stop_reason"] == "interrupted":
                return
            if not (error := summary["error"]):
                rollout(local, episodes, threads=cpus)
        except Exception as caught:
            error = describe(caught)
        local.mkdir(parents=True, exist_ok=True)
        write_json(local / OUTCOME, {"error": error})


def _stop_requested(run: Path) -> Callable[[], bool]:
    (run / ".stop").unlink(missing_ok=True)
    return (run / ".stop").exists


def _save_running_trials(root: Path, names: list[str]) -> None:
    """Asks the trials on this node to save, and waits until they let go of their folders."""
    running = [root / name for name in names if (root / name / ".lock").exists()]
    for run in running:
        (run / ".stop").touch()
    for run in running:
        wait_unlocked(run, seconds=20)


class _Announcer(TrialProgressCallback):
    """Takes the place of Tune's own, which prints each trial's end whatever the verbosity."""

    def __init__(self, root: Path) -> None:
        super().__init__()
        self.root = root

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        log.info("%s: started.", trial.config["name"])

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        name = trial.config["name"]
        error = (read_json(self.root / name / OUTCOME) or {}).get("error")
        log.info("%s: %s", name, f"failed. {error}" if error else "done.")

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        run = self.root / trial.config["name"]
        run.mkdir(exist_ok=True)
        write_json(run / OUTCOME, {"error": f"Its process died {RETRIES + 1} times. See ray.log."})


def _choose(name: str, identity: str) -> Path:
    stem = f"sweep-{folder.slug(name)}"
    for path in folder.numbered(stem):
        record = read_json(path / RECORD) or {}
        if record.get("identity") == identity and record["status"] != "scored":
            return path
    return folder.new_folder(stem)


def _is_scored(run: Path, trial: Trial) -> bool:
    return (
        folder.is_run_of(run, trial.experiment)
        and folder.is_finished(run)
        and bool(folder.current_score(run))
    )


def _outcome(run: Path, trial: Trial) -> dict[str, Any]:
    error = (read_json(run / OUTCOME) or {}).get("error")
    scored = _is_scored(run, trial)
    score = (read_json(run / folder.SCORE) or {}) if scored else {}
    return {
        "name": trial.name,
        "run": str(run),
        "game": trial.experiment.game,
        "seed": trial.experiment.config.seed,
        "values": trial.values,
        "status": "scored" if scored else "failed" if error else "interrupted",
        "error": error,
        "steps_per_second": (read_json(run / folder.SUMMARY) or {}).get("steps_per_second"),
        **{key: score.get(key) for key in ("mean_return", "ci95", "normalized_score")},
    }

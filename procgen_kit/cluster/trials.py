"""Runs trials on Ray Tune. Each has its own cores, and is an ordinary run that ends with a score."""

import logging
import math
import os
import signal
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.progress_reporter import TrialProgressCallback

from procgen_kit.cluster.mirror import mirrored
from procgen_kit.cluster.remote import remote
from procgen_kit.config.loader import Draft
from procgen_kit.config.reader import Document
from procgen_kit.scoring.rollout import rollout
from procgen_kit.system.errors import Refused, describe, logged
from procgen_kit.system.files import read_json, write_json
from procgen_kit.system.locks import locked
from procgen_kit.system.machine import this_machine
from procgen_kit.training.budget import spent_share
from procgen_kit.training.plan import make_plan
from procgen_kit.training.run import Hooks
from procgen_kit.training.run import run as run_training

log = logging.getLogger(__name__)
OUTCOME = "trial.json"
CPUS_PER_GPU_TRIAL = 4
RETRIES = 2  # for a trial whose process or node dies. An error in its code is not retried.


def fair_share(nodes: list[dict[str, float]], trials: int) -> tuple[int, float]:
    """The CPUs and GPU of each trial: equal shares that fit every node and leave little idle."""
    if with_gpus := [node for node in nodes if node.get("GPU")]:
        gpus = sum(node["GPU"] for node in with_gpus)
        cpus_per_gpu = min(node.get("CPU", 1) / node["GPU"] for node in with_gpus)
        per_gpu = max(1, int(min(-(-trials // gpus), cpus_per_gpu // CPUS_PER_GPU_TRIAL)))
        return max(1, int(cpus_per_gpu // per_gpu)), int(100 / per_gpu) / 100
    sizes = [int(node.get("CPU", 0)) for node in nodes]
    return next((n for n in range(max(sizes), 1, -1) if sum(size // n for size in sizes) >= trials), 1), 0


@dataclass
class Bench:
    """Where trials run. It travels to each one's process."""

    root: Path
    episodes: int
    home: str  # the node that holds `root`
    cpus: int
    gpu: float
    at_once: int

    @classmethod
    def of_cluster(cls, root: Path, episodes: int, trials: int) -> "Bench":
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        cpus, gpu = fair_share(nodes, trials)
        log.info("Each trial gets %d CPU(s) and %g GPU(s).", cpus, gpu)
        room = sum(
            min(node.get("CPU", 0) // cpus, node.get("GPU", 0) / gpu if gpu else math.inf) for node in nodes
        )
        return cls(
            root, episodes, ray.get_runtime_context().get_node_id(), cpus, gpu, max(1, min(trials, int(room)))
        )

    def train_and_score(self, name: str, data: dict[str, Any], share: float = 1) -> dict[str, Any] | None:
        """Trains up to that share of the budget. None if the run failed, or was told to stop."""
        with mirrored(self.root / name, self.home) as (local, push), logged(logging.WARNING) as warnings:
            score = error = None
            (stop := local / ".stop").unlink(missing_ok=True)
            try:
                experiment, _ = Draft.of(Document(name, data)).check()
                machine = this_machine()
                machine = replace(machine, cpus=self.cpus, gpus=min(self.gpu, machine.gpus))
                pause_at = share if share < 1 else math.inf
                hooks = Hooks(on_save=push, should_stop=stop.exists, pause_at=pause_at, remote=remote)
                summary = run_training(experiment, make_plan(experiment, machine), local, False, hooks)
                if (
                    summary["stop_reason"] == "interrupted"
                    and spent_share(experiment.stop, summary) < pause_at
                ):
                    return None
                if not (error := summary["error"]):
                    score = rollout(local, self.episodes, threads=self.cpus)
            except Exception as caught:
                error = describe(caught)
            local.mkdir(parents=True, exist_ok=True)
            write_json(local / OUTCOME, {"error": error, "warnings": warnings})
        return score

    def run(
        self, work: Callable[[dict[str, Any]], None], announcer: "Announcer", space: Any = None, **search: Any
    ) -> None:
        """Each trial's config has `runs`: the experiments that it trains, by their folders' names."""
        os.environ.update(
            RAY_AIR_NEW_OUTPUT="0",  # it prints a banner whatever the verbosity
            RAY_CHDIR_TO_TRIAL_DIR="0",
            TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1",
            TUNE_DISABLE_SIGINT_HANDLER="1",
            TUNE_DISABLE_STRICT_METRIC_CHECKING="1",  # a trial that fails has no score
            TUNE_MAX_PENDING_TRIALS_PG=str(self.at_once),
        )
        # A shell starts a background job with SIGINT ignored.
        previous = {n: signal.signal(n, signal.default_int_handler) for n in (signal.SIGINT, signal.SIGTERM)}
        with tempfile.TemporaryDirectory() as scratch:
            failures = tune.FailureConfig(max_failures=RETRIES)
            tuner = tune.Tuner(
                tune.with_resources(work, {"cpu": self.cpus, "gpu": self.gpu}),
                param_space=space,
                tune_config=tune.TuneConfig(trial_dirname_creator=lambda trial: trial.trial_id, **search),
                run_config=tune.RunConfig(
                    storage_path=scratch, verbose=0, failure_config=failures, callbacks=[announcer]
                ),
            )
            try:
                tuner.fit()
            except KeyboardInterrupt:
                log.info("Stopping. Repeat the command to go on.")
                self._save_running_trials()
            finally:
                for number, handler in previous.items():
                    signal.signal(number, handler)

    def _save_running_trials(self) -> None:
        """Asks the trials on this node to save, and waits until they let go of their folders."""
        running = [lock.parent for lock in self.root.glob("*/.lock")]
        for run in running:
            (run / ".stop").touch()
        for run in running:
            with suppress(Refused), locked(run, "", seconds=20):
                pass


class Announcer(TrialProgressCallback):
    """Takes the place of Tune's own, which prints each trial's end whatever the verbosity."""

    def __init__(self, root: Path) -> None:
        super().__init__()
        self.root = root

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        for name in trial.config["runs"]:
            log.info("%s: started.", name)

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: Any, **info: Any) -> None:
        pass

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        for name in trial.config["runs"]:
            outcome = read_json(self.root / name / OUTCOME) or {}
            for warning in outcome.get("warnings", []):
                log.warning("%s: %s", name, warning)
            log.info("%s: %s", name, f"failed. {outcome['error']}" if outcome.get("error") else "done.")

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        for name in trial.config["runs"]:
            (self.root / name).mkdir(exist_ok=True)
            write_json(
                self.root / name / OUTCOME, {"error": f"Its process died {RETRIES + 1} times. See ray.log."}
            )

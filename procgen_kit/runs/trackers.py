"""The shipped loggers. Each notes its tracked run's id in the run's folder, and goes on in that run."""

import json
import os
import re
import secrets
import time
from contextlib import nullcontext, suppress
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock

from procgen_kit.config.schema import flatten
from procgen_kit.runs.folder import SUMMARY
from procgen_kit.system import project
from procgen_kit.system.errors import Refused
from procgen_kit.system.files import read_json, write_atomic


class WandB:
    def __init__(
        self,
        run: Path,
        experiment: dict[str, Any],
        project: str = "procgen",
        entity: str | None = None,
        group: str | None = None,
        tags: list[str] | None = None,
        mode: Literal["online", "offline"] | None = None,
    ) -> None:
        self.run = run
        self.wandb = _library("wandb")
        note = run / "wandb-id.txt"
        if not note.exists():
            write_atomic(note, secrets.token_hex(6))
        where = {"project": project, "entity": entity, "group": group, "tags": tags, "mode": mode, "dir": run}
        self.tracked = self.wandb.init(id=note.read_text().strip(), name=run.name, resume="allow", **where)
        self.tracked.config.update(experiment, allow_val_change=True)
        self.tracked.define_metric("*", step_metric="env_steps")

    def log(self, row: dict[str, float]) -> None:
        self.tracked.log(row)

    def score(self, result: dict[str, Any], clip: str | None) -> None:
        self.tracked.summary.update(_numbers(result))
        if clip:
            self.tracked.log({"clip": self.wandb.Video(clip, format="mp4")})

    def close(self) -> None:
        self.tracked.finish(exit_code=int(_stop_reason(self.run) == "failed"))


class MLflow:
    def __init__(
        self,
        run: Path,
        experiment: dict[str, Any],
        tracking_uri: str | None = None,
        experiment_name: str = "procgen",
    ) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        self.mlflow = _library("mlflow")
        note = run / "mlflow-id.txt"
        home = project.outputs().resolve()
        named = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        self.run = run
        uri = named or f"sqlite:///{home}/mlflow.db"
        # Runs that start together would each make the tables, and leave them half made.
        with (
            FileLock(f"{uri.removeprefix('sqlite:///')}.lock")
            if uri.startswith("sqlite:///")
            else nullcontext()
        ):
            self.client = self.mlflow.MlflowClient(uri)
            known = self.client.get_experiment_by_name(experiment_name)
            if known and known.lifecycle_stage == "deleted":  # its name stays taken, and it takes no runs
                experiment_name = self._successor(experiment_name)
            with suppress(self.mlflow.MlflowException):  # it exists
                self.client.create_experiment(
                    experiment_name, None if named else (home / "mlflow-artifacts").as_uri()
                )
        ids = note.read_text().split() if note.exists() else []  # one for each tracking URI that it has had
        if not (held := list(filter(self._holds, ids))):
            group = self.client.get_experiment_by_name(experiment_name).experiment_id
            held = [self.client.create_run(group, run_name=run.name).info.run_id]
            write_atomic(note, "\n".join(ids + held))
        self.id = held[0]
        # A parameter cannot change, so a larger budget shows only in experiment.json.
        logged = self.client.get_run(self.id).data.params
        values = {
            _name(key): v if isinstance(v, str) else json.dumps(v) for key, v in flatten(experiment).items()
        }
        new = [self.mlflow.entities.Param(key, value) for key, value in values.items() if key not in logged]
        self.client.log_batch(self.id, params=new)
        self.client.log_dict(self.id, experiment, "experiment.json")
        self.client.update_run(self.id, "RUNNING")

    def log(self, row: dict[str, float]) -> None:
        now = int(1000 * time.time())
        step = int(row.get("env_steps", 0))
        metrics = [self.mlflow.entities.Metric(_name(key), value, now, step) for key, value in row.items()]
        self.client.log_batch(self.id, metrics)

    def score(self, result: dict[str, Any], clip: str | None) -> None:
        self.log(_numbers(result))
        if clip:
            self.client.log_artifact(self.id, clip)

    def close(self) -> None:
        states = {"failed": "FAILED", "interrupted": "KILLED"}
        self.client.set_terminated(self.id, states.get(_stop_reason(self.run), "FINISHED"))

    def _successor(self, name: str) -> str:
        """The first of NAME-2, NAME-3 and so on that has not been deleted too."""
        number = 2
        while (known := self.client.get_experiment_by_name(f"{name}-{number}")) is not None:
            if known.lifecycle_stage != "deleted":
                break
            number += 1
        return f"{name}-{number}"

    def _holds(self, run_id: str) -> bool:
        try:
            return bool(self.client.get_run(run_id).info.lifecycle_stage != "deleted")
        except self.mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False


def _stop_reason(run: Path) -> str:
    return str((read_json(run / SUMMARY) or {}).get("stop_reason"))


def _library(name: str) -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError:
        raise Refused(f"{name} is not installed. {project.how_to_install(name)}") from None


def _name(key: str) -> str:
    return re.sub(r"[^\w./ -]", "_", key)


def _numbers(result: dict[str, Any]) -> dict[str, float]:
    found = {key: result[key] for key in ("mean_return", "normalized_score", "episodes")}
    found |= dict(zip(("ci95_low", "ci95_high"), result["ci95"] or (), strict=False))
    found["on_training_levels"] = result.get("on_training_levels", {}).get("mean_return")
    return {f"score/{key}": value for key, value in found.items() if value is not None}

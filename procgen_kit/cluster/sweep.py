"""Trains and scores the trials of a sweep, and says how each went and which setting won."""

import hashlib
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

from ray import tune

from procgen_kit.cluster.grid import Trial, by_setting
from procgen_kit.cluster.session import RaySession
from procgen_kit.cluster.trials import OUTCOME, Announcer, Bench
from procgen_kit.config.games import normalize
from procgen_kit.runs import folder, resuming
from procgen_kit.scoring.statistics import difference_over_seeds, weighted_interval
from procgen_kit.system.files import FORMAT_VERSION, read_json, write_json
from procgen_kit.system.locks import locked
from procgen_kit.system.machine import this_machine

log = logging.getLogger(__name__)
RECORD = "sweep.json"


def sweep(trials: list[Trial], output: Path | None, episodes: int, ray_address: str | None) -> dict[str, Any]:
    with claimed(output, trials[0].experiment.name, [t.experiment.to_data() for t in trials]) as root:
        for trial in trials:
            trial.experiment = resuming.as_begun(trial.experiment, root / trial.name)
            resuming.check_continues(root / trial.name, trial.experiment, fresh=False)
        todo = {trial.name: trial.experiment.to_data() for trial in trials if not _score(root, trial)}
        log.info("Sweep in %s: %d of %d trials to run.", root, len(todo), len(trials))
        for name in todo:
            (root / name / OUTCOME).unlink(missing_ok=True)
        if todo:
            with bench_for(root, episodes, len(todo), ray_address) as bench:

                def run_trial(config: dict[str, Any]) -> None:
                    (name,) = config["runs"]
                    bench.train_and_score(name, todo[name])

                bench.run(run_trial, Announcer(root), {"runs": tune.grid_search([(name,) for name in todo])})
        return conclude(root, trials)


@contextmanager
def claimed(output: Path | None, name: str, what: Any) -> Iterator[Path]:
    """The sweep's folder: `output`, or that of an unfinished sweep of the same things, or a new one."""
    identity = hashlib.sha256(json.dumps(what).encode()).hexdigest()
    stem = f"sweep-{folder.slug(name)}"
    for path in [] if output else folder.numbered(stem):
        record = read_json(path / RECORD) or {}
        if not output and record.get("identity") == identity and record["status"] != "scored":
            output = path
    with locked(
        root := (output or folder.new_folder(stem)).resolve(), "Wait for it, or choose another --output."
    ):
        write_json(
            root / RECORD, {**(read_json(root / RECORD) or {}), "identity": identity, "status": "interrupted"}
        )
        yield root


@contextmanager
def bench_for(root: Path, episodes: int, trials: int, ray_address: str | None) -> Iterator[Bench]:
    with RaySession(root / "ray.log") as session:
        machine = this_machine()
        if ray_address:
            session.join(ray_address, machine)
        session.start(None, machine.cpus, int(machine.gpus))
        yield Bench.of_cluster(root, episodes, trials)


def objective(scores: list[Any]) -> float:
    """The mean normalised score of a setting's runs, or their mean return in an env that has none."""
    return fmean(s["mean_return"] if s["normalized_score"] is None else s["normalized_score"] for s in scores)


def conclude(
    root: Path, trials: list[Trial], stopped: frozenset[str] = frozenset(), is_cut: bool = False
) -> dict[str, Any]:
    outcomes = {trial.name: _outcome(root, trial, trial.name in stopped) for trial in trials}
    states = {outcome["status"] for outcome in outcomes.values()} | {"interrupted" if is_cut else "scored"}
    settings = [[outcomes[trial.name] for trial in setting] for setting in by_setting(trials)]
    whole = [runs for runs in settings if all(run["status"] == "scored" for run in runs)]
    best = None
    if ranked := sorted(whole, key=objective, reverse=True):
        best = {
            "values": ranked[0][0]["values"],
            "score": objective(ranked[0]),
            "runs": [run["run"] for run in ranked[0]],
            "lead": _lead(ranked[0], ranked[1], trials[0].experiment.config.env_config)
            if len(ranked) > 1
            else None,
        }
    result = {
        "identity": (read_json(root / RECORD) or {})["identity"],
        "status": next(state for state in ("interrupted", "failed", "scored") if state in states),
        "output": str(root),
        "trials": list(outcomes.values()),
        "best": best,
    }
    write_json(root / RECORD, result)
    return {"format_version": FORMAT_VERSION, **result}


def _lead(
    first: list[dict[str, Any]], second: list[dict[str, Any]], env_config: dict[str, Any]
) -> dict[str, Any]:
    """Of one setting over another: by their seeds if they have several, and else by their episodes."""
    games = list(dict.fromkeys(run["game"] for run in first))
    over_seeds = len(first) > len(games)
    if games != list(dict.fromkeys(run["game"] for run in second)):  # the game itself was varied
        interval = None
    elif over_seeds:
        scores = [
            [[objective([run]) for run in runs if run["game"] == game] for game in games]
            for runs in (first, second)
        ]
        _, interval = difference_over_seeds(*scores)
    else:  # both have played the same levels
        mode = env_config.get("distribution_mode", "easy")
        ours, theirs = (
            [part for run in runs for part in _episode_scores(run, mode)] for runs in (first, second)
        )
        leads = [[a - b for a, b in zip(*pair, strict=False)] for pair in zip(ours, theirs, strict=True)]
        _, interval = weighted_interval(leads, [1] * len(leads))
    return {
        "over": second[0]["values"],
        "difference": objective(first) - objective(second),
        "ci95": interval,
        "over_seeds": over_seeds,
        "is_clear": bool(interval and interval[0] > 0),
    }


def _episode_scores(run: dict[str, Any], mode: str) -> list[list[float]]:
    """For each of the run's games, in the unit of the objective."""
    score = folder.current_score(Path(run["run"])) or {}
    parts: Any = score["games"].values() if "games" in score else [score]
    if score["normalized_score"] is None:
        return [part["returns"] for part in parts]
    return [[normalize(part["game"], mode, value) or 0.0 for value in part["returns"]] for part in parts]


def _score(root: Path, trial: Trial) -> dict[str, Any] | None:
    run = root / trial.name
    return (
        folder.current_score(run)
        if resuming.is_run_of(run, trial.experiment) and folder.is_finished(run)
        else None
    )


def _outcome(root: Path, trial: Trial, is_stopped: bool) -> dict[str, Any]:
    run = root / trial.name
    score = _score(root, trial)
    outcome, summary = (read_json(run / name) or {} for name in (OUTCOME, folder.SUMMARY))
    status = (
        "scored"
        if score
        else "failed"
        if outcome.get("error")
        else "stopped"
        if is_stopped
        else "interrupted"
    )
    score = folder.current_score(run) if status == "stopped" else score
    return {
        "name": trial.name,
        "run": str(run),
        "game": trial.experiment.game,
        "seed": trial.experiment.config.seed,
        "values": trial.values,
        "status": status,
        "error": outcome.get("error"),
        **{key: summary.get(key) for key in ("env_steps", "steps_per_second")},
        **{key: (score or {}).get(key) for key in ("mean_return", "ci95", "normalized_score")},
    }

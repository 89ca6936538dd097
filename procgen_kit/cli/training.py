"""quickstart and train."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from procgen_kit.cli.output import (
    Assignments,
    ExperimentFile,
    Json,
    RayAddress,
    err,
    finish,
    out,
)
from procgen_kit.system import project
from procgen_kit.system.files import write_for_user

if TYPE_CHECKING:
    from procgen_kit.config.loader import Draft
    from procgen_kit.config.schema import Experiment

RunOutput = Annotated[
    Path | None, typer.Option(metavar="RUN", help="The run's folder. Default: one in outputs/.")
]


def read_draft(path: Path | None, assignments: list[str] | None) -> "Draft":
    from procgen_kit.config.loader import parse_overrides
    from procgen_kit.runs.resuming import read_experiment

    draft = read_experiment(project.find_file(path) if path else project.default_experiment())
    return draft.with_values(parse_overrides(assignments or []))


def load(path: Path | None, assignments: list[str] | None) -> "Experiment":
    from procgen_kit.competition.rounds import apply_round

    experiment, notices = apply_round(read_draft(path, assignments), os.environ).check()
    for notice in notices:
        err.print(notice)
    return experiment


def run_training(experiment: "Experiment", output: Path | None, **options: Any) -> dict[str, Any]:
    from procgen_kit.api.launch import train
    from procgen_kit.cli.display import print_summary
    from procgen_kit.training.progress_bar import live_progress

    with live_progress(experiment.stop, err) as show:
        summary = train(experiment, output, on_report=show, **options)
    print_summary(summary)
    return summary


def quickstart(output: RunOutput = None, assignments: Assignments = None, as_json: Json = False) -> None:
    """Train on coinrun for a few minutes, score the agent, and write a curve and a video."""
    from procgen_kit.cli.display import print_score
    from procgen_kit.reporting.plots import scored_curve
    from procgen_kit.reporting.runs import curve_of
    from procgen_kit.runs.progress import read_rows
    from procgen_kit.scoring.rollout import rollout

    summary = run_training(load(Path("experiments/quickstart.yaml"), assignments), output)
    if summary["stop_reason"] in ("interrupted", "failed"):
        return finish(summary, int(summary["stop_reason"] == "failed"))
    run = Path(summary["run"])
    curve = run / "curve.png"
    video = run / "video.gif"
    err.print("Scoring it on 500 fresh levels...")
    result = rollout(run, episodes=500, video=video)
    rows = read_rows(run)
    write_for_user(curve, scored_curve(curve_of(rows), result, curve_of(rows, "test_return")))
    print_score(result)
    out.print(f"Learning curve: {curve}\nVideo: {video}")
    finish({**summary, "rollout": result, "curve": str(curve), "video": str(video)})


def train(
    path: ExperimentFile = None,
    assignments: Assignments = None,
    output: RunOutput = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Start a new run; resume none.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check and print the resolved experiment.")
    ] = False,
    ray_address: RayAddress = None,
    as_json: Json = False,
) -> None:
    """Train an experiment. Repeating the command resumes an unfinished run."""
    experiment = load(path, assignments)
    if not dry_run:
        summary = run_training(experiment, output, fresh=fresh, ray_address=ray_address)
        return finish(summary, int(summary["stop_reason"] == "failed"))
    from procgen_kit.api.launch import planned

    with planned(experiment, None, ray_address) as plan:
        resolved = plan.experiment
    for notice in plan.notices:
        err.print(notice)
    out.print(resolved.to_yaml(), end="")
    finish(resolved.to_data())

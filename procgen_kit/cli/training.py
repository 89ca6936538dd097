"""quickstart, train, rollout, report and doctor."""

import os
from dataclasses import asdict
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
    interrupt_on_signals,
    out,
    print_table,
)
from procgen_kit.config.games import MAX_LEVEL
from procgen_kit.system import project
from procgen_kit.system.errors import Refused

if TYPE_CHECKING:
    from procgen_kit.config.loader import Draft
    from procgen_kit.config.schema import Experiment

RunOutput = Annotated[
    Path | None, typer.Option(metavar="RUN", help="The run's folder. Default: one in outputs/.")
]


def read_draft(path: Path | None, assignments: list[str] | None) -> "Draft":
    from procgen_kit.config.loader import Draft, parse_overrides

    draft = Draft.read(project.find_file(path) if path else project.default_experiment())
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
    from procgen_kit.report.plots import scored_curve
    from procgen_kit.report.runs import curve_of
    from procgen_kit.runs.progress import read_rows
    from procgen_kit.scoring.rollout import rollout

    summary = run_training(load(Path("experiments/quickstart.yaml"), assignments), output)
    if summary["stop_reason"] in ("interrupted", "failed"):
        return finish(summary, int(summary["stop_reason"] == "failed"))
    run = Path(summary["run"])
    curve, video = run / "curve.png", run / "video.gif"
    err.print("Scoring it on 500 fresh levels...")
    result = rollout(run, episodes=500, video=video)
    curve.write_bytes(scored_curve(curve_of(rows := read_rows(run)), result, curve_of(rows, "test_return")))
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


def rollout(
    path: Annotated[
        Path | None, typer.Argument(metavar="[RUN or CHECKPOINT]", help="Default: the newest run.")
    ] = None,
    episodes: Annotated[int, typer.Option(min=1, max=1_000_000, help="Episodes to play.")] = 100,
    seed: Annotated[int, typer.Option(min=0, help="Fixes the levels and the actions.")] = 0,
    level: Annotated[int | None, typer.Option(min=0, max=MAX_LEVEL, help="Play only this level.")] = None,
    video: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a .gif, .mp4 or .webm clip.")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="Score under other conditions, such as config.env_config.distribution_mode=hard.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Score a trained policy."""
    from procgen_kit.config.loader import parse_overrides
    from procgen_kit.runs.folder import latest_run
    from procgen_kit.training.process import keep_freed_memory

    keep_freed_memory()
    interrupt_on_signals()
    path = path or latest_run()
    if socket := os.environ.get("PROCGEN_KIT_REFEREE"):
        from procgen_kit.competition.bridge import play_remotely

        return play_remotely(path, Path(socket))
    from procgen_kit.cli.display import print_score
    from procgen_kit.scoring.rollout import rollout

    result = rollout(path, episodes, seed, level, video, conditions=parse_overrides(assignments or []))
    err.print(f"Checkpoint: {result['checkpoint']}")
    print_score(result)
    finish(result)


def report(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[RUN_OR_DIR]...", help="Runs, or folders of them. Default: outputs/."),
    ] = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: outputs/report.html.")] = None,
    figures: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Also write each plot as PDF and SVG, and each table as CSV and LaTeX."
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Write one self-contained HTML page about runs or sweeps."""
    from procgen_kit.report.page import write_report

    output = output or project.outputs() / "report.html"
    if output.is_dir() or (output.exists() and output.suffix.lower() not in (".html", ".htm")):
        raise Refused(f"--output {output}: it exists, and is no HTML page. Give a name that ends in .html.")
    result = write_report(paths or [project.outputs()], output, figures)
    out.print(f"Report on {result['runs']} run(s): {output}")
    if figures:
        out.print(f"{len(result['figures'])} files of figures and tables: {figures}")
    finish(result)


def doctor(as_json: Json = False) -> None:
    """Check this machine, and say how to fix what is wrong."""
    from procgen_kit.cli.doctor import examine

    findings = examine()
    rows = [[f.check, f.status, f.message + (f"\nFix: {f.fix}" if f.fix else "")] for f in findings]
    print_table(["check", "status", "finding"], rows)
    ok = all(finding.status != "error" for finding in findings)
    finish({"ok": ok, "findings": [asdict(finding) for finding in findings]}, 0 if ok else 2)

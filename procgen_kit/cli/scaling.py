"""tune and sweep."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from procgen_kit.cli.output import (
    Assignments,
    ExperimentFile,
    Json,
    RayAddress,
    err,
    finish,
    interval,
    out,
    print_table,
)
from procgen_kit.cli.training import load, read_draft
from procgen_kit.system.errors import Refused
from procgen_kit.system.files import check_writable, write_for_user, write_json


def tune(
    path: ExperimentFile = None,
    assignments: Assignments = None,
    seconds: Annotated[float, typer.Option(min=1, help="Time limit for all measurements.")] = 120,
    write: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the best layout as an experiment.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Measure worker layouts for your model on this machine."""
    _check_new(write)
    experiment = load(path, assignments)
    from procgen_kit.cluster import layout_search
    from procgen_kit.config.schema import LAYOUT_KEYS
    from procgen_kit.reporting.plots import layout_table, save_heat_map
    from procgen_kit.runs import folder
    from procgen_kit.training.advice import duration

    def describe(result: dict[str, Any]) -> str:
        return (
            f"{result['num_workers']} worker(s) x {result['num_envs_per_worker']} envs: "
            f"{result['steps_per_second']:,.0f} steps/s"
        )

    result = layout_search.tune(experiment, seconds, lambda each: err.print(describe(each)))
    home = folder.new_folder(f"tune-{folder.slug(experiment.name)}")
    result["heat_map"] = str(home / "heat-map.png")
    save_heat_map(result["results"], Path(result["heat_map"]))
    write_json(home / "tune.json", result)
    workers, envs, speeds = layout_table(result["results"])
    rows = [[str(w), *(f"{speeds[w, e]:,.0f}" if (w, e) in speeds else "-" for e in envs)] for w in workers]
    print_table(["workers \\ envs per worker", *map(str, envs)], rows)
    out.print(f"Heat map: {result['heat_map']}")
    if result["not_measured"]:
        out.print(
            f"{result['not_measured']} layout(s) did not fit in the time. Raise --seconds to measure them."
        )
    best = result["best"]
    out.print(f"Best: {describe(best)}{', which is what `auto` picks' if best['auto'] else ''}.")
    if write:
        write_for_user(write, experiment.with_config(**{key: best[key] for key in LAYOUT_KEYS}).to_yaml())
        out.print(f"Saved as {write}.")
    verdict = "fits" if result["fits_time_limit"] else "does not fit"
    out.print(
        f"{result['budget_steps']:,} steps will take {duration(result['budget_seconds'])}. "
        f"That {verdict} the time limit of {duration(result['time_limit_s'])}.",
        style="bold",
    )
    finish(result)


def sweep(
    path: ExperimentFile = None,
    games: Annotated[
        str, typer.Option(metavar="A,B", help="Games, or `all`. Default: the experiment's.")
    ] = "",
    seeds: Annotated[
        int,
        typer.Option(
            min=1, help="Runs of each game and setting. Their seeds count up from the experiment's."
        ),
    ] = 1,
    samples: Annotated[
        int | None,
        typer.Option(min=1, help="How many settings to draw from the uniform, loguniform and choice ranges."),
    ] = None,
    search: Annotated[
        Literal["random", "bayes"],
        typer.Option(help="How samples are chosen. bayes learns from the scores so far."),
    ] = "random",
    stop_early: Annotated[
        bool,
        typer.Option("--stop-early", help="Stop the worse settings at a ninth and a third of their budget."),
    ] = False,
    write: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the best setting as an experiment.")
    ] = None,
    assignments: Assignments = None,
    episodes: Annotated[int, typer.Option(min=1, help="Episodes that score each trial.")] = 100,
    output: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: a folder in outputs/.")] = None,
    ray_address: RayAddress = None,
    as_json: Json = False,
) -> None:
    """Train and score every combination of games, seeds and settings. Repeating the command resumes it."""
    from procgen_kit.cli.display import describe_winner, number
    from procgen_kit.cluster.grid import Grid
    from procgen_kit.config.games import GAMES
    from procgen_kit.config.schema import as_yaml
    from procgen_kit.runs.record import Record
    from procgen_kit.system.errors import suggest

    names = [name.strip().lower() for name in games.split(",") if name.strip()]
    if names == ["all"]:
        names = list(GAMES)
    if unknown := [
        f"--games: unknown game `{name}`. {suggest(name, GAMES)}" for name in names if name not in GAMES
    ]:
        raise Refused("\n".join(unknown))
    _check_new(write)
    grid = Grid(read_draft(path, assignments), names, seeds, samples)
    trials = grid.trials()
    for notice in grid.notices:
        err.print(notice)
    from procgen_kit.cluster.search import Search
    from procgen_kit.cluster.sweep import sweep

    if search == "bayes" or stop_early:
        grid.skipped.clear()
        result = Search(grid, search == "bayes", stop_early).run(output, episodes, ray_address)
    else:
        result = sweep(trials, output, episodes, ray_address)
    result["skipped"] = [
        {"sample": number, "error": str(refusal)} for number, refusal in grid.skipped.items()
    ]
    for each in result["skipped"]:
        err.print(
            f"Sample {each['sample']} is no valid experiment, and was skipped. {each['error']}",
            style="yellow",
        )
    rows = [
        [
            t["name"],
            t["status"],
            interval(t) if t["mean_return"] is not None else "-",
            number(t["normalized_score"], 3),
            number(t["steps_per_second"], 0),
        ]
        for t in result["trials"]
    ]
    print_table(["trial", "status", "mean return", "normalised", "steps/s"], rows)
    out.print(f"Runs: {result['output']}")
    if (best := result["best"]) and best["values"]:
        out.print(describe_winner(best))
    if write and best and result["status"] != "interrupted":
        record = Record.read(Path(best["runs"][0]))
        assert record
        write_for_user(write, as_yaml(record.asked))
        out.print(f"Saved as {write}.")
    elif write:
        err.print(f"There is no winner yet, so {write} is not written.")
    finish(result, int(any(trial["status"] == "failed" for trial in result["trials"])))


def _check_new(write: Path | None) -> None:
    if write and write.exists():
        raise Refused(f"--write {write}: it exists, and nothing is overwritten. Choose a new name.")
    if write:
        check_writable(write, "--write")

"""rollout, inspect, play, export and report."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import typer

from procgen_kit.cli.output import Json, err, finish, interrupt_on_signals, interval, out
from procgen_kit.config.games import GAMES, MAX_LEVEL
from procgen_kit.system import project
from procgen_kit.system.errors import Refused, suggest

Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run, a checkpoint, or a folder of zoo/.")]
Seed = Annotated[int, typer.Option(min=0, help="Fixes the levels and the actions.")]
Level = Annotated[int | None, typer.Option(min=0, max=MAX_LEVEL, help="Play only this level.")]
Conditions = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Play under other conditions, such as config.env_config.distribution_mode=hard.",
    ),
]


def rollout(
    path: Annotated[
        Path | None,
        typer.Argument(
            metavar="[POLICY]", help="A run, a checkpoint or an ONNX file. Default: the newest run."
        ),
    ] = None,
    episodes: Annotated[int, typer.Option(min=1, max=1_000_000, help="Episodes to play of each game.")] = 100,
    seed: Seed = 0,
    level: Level = None,
    video: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a .gif, .mp4 or .webm clip.")
    ] = None,
    record: Annotated[
        Path | None,
        typer.Option(metavar="FILE.npz", help="Write every step's frame, action, reward, logits and value."),
    ] = None,
    assignments: Conditions = None,
    store: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Keep this score in the run's folder, for report --score NAME."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Keep an ONNX file's score in a new folder, for report."),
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
    from procgen_kit.scoring.outside import is_onnx, rollout_outside
    from procgen_kit.scoring.rollout import rollout

    conditions = parse_overrides(assignments or [])
    if is_onnx(path):
        if record or store:
            raise Refused("--record and --store are for a run. Keep an ONNX file's score with --output DIR.")
        result = rollout_outside(project.find_file(path), episodes, seed, conditions, output, level, video)
    elif output:
        raise Refused("--output is for an ONNX file. A run keeps its score in its own folder.")
    else:
        result = rollout(path, episodes, seed, level, video, None, conditions, record, store)
        err.print(f"Checkpoint: {result['checkpoint']}")
    print_score(result, store)
    if video:
        out.print(f"Video: {video}")
    finish(result)


def inspect(
    path: Run,
    other: Annotated[
        Path | None, typer.Argument(metavar="[OTHER]", help="A second one, to compare on the same levels.")
    ] = None,
    episodes: Annotated[int, typer.Option(min=1, max=2000, help="Episodes to play of each game.")] = 64,
    seed: Seed = 0,
    level: Level = None,
    assignments: Conditions = None,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: outputs/inspect.html.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a page that shows how a policy's episodes end, with replays that show why."""
    from procgen_kit.config.loader import parse_overrides
    from procgen_kit.reporting.inspection import write_inspection
    from procgen_kit.training.process import keep_freed_memory

    keep_freed_memory()
    interrupt_on_signals()
    paths = [path, other] if other else [path]
    result = write_inspection(paths, output, episodes, seed, parse_overrides(assignments or []), level)
    for name, run in zip(paths, result["runs"], strict=True):
        shares = ", ".join(f"{outcome} {share:.0%}" for outcome, share in run["shares"].items())
        out.print(f"{name}: {shares}. Mean return {interval(run)}.")
    if result["difference"]:
        out.print(f"The second minus the first: {interval(result['difference'], 'mean')}.")
    out.print(f"Page: {result['output']}")
    finish(result)


def play(
    game: Annotated[str, typer.Argument(metavar="GAME")],
    level: Annotated[int | None, typer.Option(min=0, max=MAX_LEVEL, help="Default: a random one.")] = None,
    mode: Annotated[
        Literal["easy", "hard"], typer.Option(case_sensitive=False, help="The levels' difficulty.")
    ] = "easy",
    against: Annotated[
        Path | None, typer.Option(metavar="RUN", help="An agent that plays the same level beside you.")
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 0,
) -> None:
    """Play a game yourself, in the browser."""
    if game.lower() not in GAMES:
        raise Refused(f"There is no game `{game}`. {suggest(game, GAMES)}")
    from procgen_kit.play.server import PlayServer

    interrupt_on_signals()
    with PlayServer(game.lower(), mode, level, against, port) as server, suppress(KeyboardInterrupt):
        out.print(f"Open {server.url} to play. Ctrl-C stops.")
        server.serve_forever()


def export(
    path: Run,
    target: Annotated[
        Path, typer.Argument(metavar="TARGET", help="A new folder, or a file that ends in .onnx.")
    ],
    as_json: Json = False,
) -> None:
    """Write an agent for someone else to play, without its training state."""
    from procgen_kit.runs.checkpoint import find
    from procgen_kit.runs.export import export_folder
    from procgen_kit.scoring.policy import load_policy
    from procgen_kit.scoring.portable import export_onnx

    if target.suffix.lower() == ".onnx":
        export_onnx(load_policy(path), target)
    else:
        export_folder(find(path), target)
    out.print(f"Wrote {target}.")
    finish({"output": str(target)})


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
    label: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=PATH", help="Name the method whose runs are there. Repeat it, in the table's order."
        ),
    ] = None,
    score: Annotated[
        str | None, typer.Option(metavar="NAME", help="Use the scores that rollout --store NAME kept.")
    ] = None,
    baseline: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH", help="Runs, such as zoo, that the others are measured against at equal steps."
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Write one self-contained HTML page about runs or sweeps."""
    from procgen_kit.reporting.page import write_report

    result = write_report(paths or [], output, figures, list(map(_label, label or [])), score, baseline)
    for verdict in result["verdicts"]:
        out.print(verdict["sentence"], style="bold")
    out.print(f"Report on {result['runs']} run(s): {result['output']}")
    for remark in result["remarks"]:
        err.print(remark)
    if figures:
        out.print(f"{len(result['figures'])} files of figures and tables: {figures}")
    finish(result)


def _label(text: str) -> tuple[str, Path]:
    """Both a name and a sweep's folder may hold `=`, so it goes by which path exists."""
    splits = [
        (text[:i].strip(), Path(text[i + 1 :]).expanduser())
        for i, char in enumerate(text[:-1])
        if char == "=" and i
    ]
    if not splits:
        raise Refused(f"--label {text}: write NAME=PATH, such as --label PPO=outputs/study/ppo.")
    return next((pair for pair in splits if pair[1].exists()), splits[0])

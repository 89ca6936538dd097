"""Writes one self-contained HTML page about some runs, and the same plots and tables as files."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from procgen_kit.reporting import baseline as baselines
from procgen_kit.reporting import plots, remarks, summaries
from procgen_kit.reporting.html import inline, render
from procgen_kit.reporting.labels import group
from procgen_kit.reporting.published import Point, ppo_returns
from procgen_kit.reporting.runs import Run, read_runs
from procgen_kit.reporting.tracks import SECOND_TRACK, tracks_of
from procgen_kit.runs.folder import slug
from procgen_kit.system import project
from procgen_kit.system.errors import Refused
from procgen_kit.system.files import check_writable, is_as_written, write_for_user

log = logging.getLogger(__name__)
MAX_VIDEOS = 32


def page_path(output: Path | None, name: str) -> Path:
    output = output or project.outputs() / name
    if output.is_dir() or (output.exists() and output.suffix.lower() not in (".html", ".htm")):
        raise Refused(f"--output {output}: it exists, and is no HTML page. Give a name that ends in .html.")
    check_writable(output, "--output")
    return output


def write_report(
    paths: list[Path],
    output: Path | None = None,
    figures: Path | None = None,
    labels: Sequence[tuple[str, Path]] = (),
    score_name: str | None = None,
    baseline: Path | None = None,
) -> dict[str, Any]:
    output = page_path(output, "report.html")
    if figures:
        check_writable(figures / "runs.csv", "--figures")
    runs, unreadable = read_runs(
        paths if paths or labels else [project.outputs()], labels, score_name, baseline
    )
    groups = group(runs)
    compared = baselines.verdicts(groups) if baseline else []
    verdicts = [each.as_data() for each in compared]
    tracks = tracks_of(groups)
    curves = _curves(groups)
    drawn = curves | {name: plot for track in tracks for name, plot in track.profiles(list(groups)).items()}
    tables = [
        baselines.table(compared),
        *(table for track in tracks for table in track.tables()),
        *(summaries.runs(runs), summaries.time(runs), summaries.config_differences(groups)),
    ]
    said = [(sentence, "") for sentence in unreadable]
    said += [remark for label, members in groups.items() for remark in remarks.about_setting(label, members)]
    said += [remark for run in runs for remark in remarks.about_run(run, score_name)]
    filmed = {
        (*run.games, run.label): run
        for run in reversed(runs)
        if run.score and run.clip_path() and not score_name
    }
    page = render(
        "report.html",
        runs=runs,
        groups=groups,
        tracks=tracks,
        remarks=said,
        verdicts=verdicts,
        score_name=score_name,
        tables={table.name: table for table in tables if table.rows},
        plots={
            name: (inline("image/png", plot.without_legend()), plot.key()) for name, plot in drawn.items()
        },
        curves=list(curves),
        videos=[
            (filmed[key], inline("video/mp4", filmed[key].clip())) for key in sorted(filmed)[:MAX_VIDEOS]
        ],
    )
    write_for_user(output, page)
    files: dict[str, bytes] = {}
    if figures:
        files = {
            f"{name}.{kind}": plot.with_legend(kind)
            for name, plot in drawn.items()
            for kind in ("pdf", "svg")
        }
        for table in (table for table in tables if table.rows):
            files[f"{table.name}.csv"] = table.csv().encode(errors="replace")
            files[f"{table.name}.tex"] = table.latex().encode(errors="replace")
        names = ("profiles", *(table.name for table in tables))
        own_names = (name + ending for name in names for ending in (".", f"{SECOND_TRACK}."))
        _replace_figures(figures, files, ("curves-", *own_names))
    written = {"output": str(output), "figures": [str(figures / name) for name in files if figures]}
    return {
        **written,
        "runs": len(runs),
        "verdicts": verdicts,
        "scores": [row for track in tracks for row in track.means],
        "improvements": [pair for track in tracks for pair in track.pairs],
        "remarks": [" ".join(each).strip() for each in said],
    }


def _replace_figures(folder: Path, files: dict[str, bytes], own_names: tuple[str, ...]) -> None:
    """An earlier report's other files go, unless someone has changed them since."""
    for path in sorted(folder.iterdir()):
        if path.name not in files and path.is_file() and path.name.startswith(own_names):
            if is_as_written(path):
                path.unlink()
            else:
                log.warning("%s is not of this report. Delete it if it is an earlier one's.", path)
    for name, content in files.items():
        write_for_user(folder / name, content)


def _curves(groups: dict[str, list[Run]]) -> dict[str, plots.Plot]:
    """One plot for each game, mode and number of levels: only those returns can be compared."""
    tasks: dict[tuple[str, str], dict[str, list[Run]]] = {}
    for label, members in groups.items():
        for run in members:
            for game in run.games:
                tasks.setdefault((run.task(game), game), {}).setdefault(label, []).append(run)
    found = {}
    for (task, game), settings in sorted(tasks.items()):
        lines = {
            label: ([run.curve(game) for run in runs], [run.curve(game, "test_return") for run in runs])
            for label, runs in settings.items()
        }
        published = _published(game, [run for runs in settings.values() for run in runs])
        if (plot := plots.seed_bands(task, lines, published, list(groups))).legend:
            found[f"curves-{slug(task)}"] = plot
    return found


def _published(game: str, runs: list[Run]) -> dict[str, list[Point]]:
    """Where the paper measured what one of these runs' curves shows."""
    alike = [run for run in runs if run.is_like_published]
    if alike and alike[0].num_levels == 0:
        return {"published PPO": ppo_returns(game, 0)}
    if any(run.curve(game, "test_return") for run in alike):
        return {"published PPO, on unseen levels": ppo_returns(game, alike[0].num_levels)}
    return {}

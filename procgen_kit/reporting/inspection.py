"""Writes the `inspect` page: how one or two policies' episodes ended, and replays that show why."""

from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from procgen_kit.config.loader import with_conditions
from procgen_kit.reporting.html import render
from procgen_kit.reporting.page import page_path
from procgen_kit.reporting.replays import SHEET_COLUMNS, replays
from procgen_kit.runs import checkpoint
from procgen_kit.scoring.examination import Examination
from procgen_kit.scoring.recording import Recorder
from procgen_kit.scoring.statistics import mean_interval
from procgen_kit.system.errors import Refused
from procgen_kit.system.files import write_atomic

OUTCOMES = ("completed", "died", "timeout")
MOST_DIFFERENT = 3
BINS = 12


def write_inspection(
    paths: list[Path], output: Path | None, episodes: int, seed: int, conditions: Mapping[str, Any]
) -> dict[str, Any]:
    output = page_path(output, "inspect.html")
    saved = list(map(checkpoint.find, paths))
    _check_same_levels(saved, conditions)
    with ExitStack() as stack:
        recorders = [stack.enter_context(Recorder(output.parent, with_frames=True)) for _ in saved]
        agents = [
            Examination.of(each, episodes, seed, conditions, r)
            for each, r in zip(saved, recorders, strict=True)
        ]
        returns = np.array([agent.result["returns"] for agent in agents])
        paired = _paired(returns[1] - returns[0]) if len(agents) == 2 else None
        chosen = [
            (f"Differs most, {rank}", index)
            for rank, index in enumerate(paired["largest"] if paired else [], 1)
        ]
        chosen += [(f"{kind}{' for A' * bool(paired)}", index) for kind, index in _examples(agents[0])]
        packed = replays(agents, list(dict.fromkeys(index for _, index in chosen)))
    results = [agent.result for agent in agents]
    summaries = [_summary(path, agent, results) for path, agent in zip(paths, agents, strict=True)]
    data = {"replays": packed, "actions": [agent.action_names for agent in agents], "columns": SHEET_COLUMNS}
    page = render(
        "inspect.html",
        agents=summaries,
        games=[episode.game for episode in agents[0].episodes],
        paired=paired,
        chosen=chosen,
        conditions=conditions,
        seed=seed,
        data=data,
        script=Path(__file__).with_name("inspect.js").read_text(encoding="utf-8"),
    )
    write_atomic(output, page.encode(errors="replace"))
    runs = [{key: each[key] for key in ("checkpoint", "shares", "mean_return", "ci95")} for each in summaries]
    return {
        "output": str(output),
        "runs": runs,
        "difference": paired and {key: paired[key] for key in ("mean", "ci95")},
    }


def _check_same_levels(saved: list[checkpoint.Checkpoint], conditions: Mapping[str, Any]) -> None:
    first, *_, last = [with_conditions(each.experiment, conditions) for each in saved * 2]
    ours, theirs = ({"env": each.env, **each.config.env_config} for each in (first, last))
    chosen = [key for key in ("num_levels", "start_level") if f"config.env_config.{key}" in conditions]
    for key in sorted((ours | theirs).keys() - (set() if chosen else {"num_levels", "start_level"})):
        if ours.get(key) != theirs.get(key):
            fix = (
                "Inspect each alone."
                if key == "env"
                else f"Give both the same, with --set config.env_config.{key}=VALUE."
            )
            raise Refused(
                f"The two cannot play the same levels: {key} is {ours.get(key)} and {theirs.get(key)}. {fix}"
            )


def _examples(agent: Examination) -> list[tuple[str, int]]:
    """Of equal returns, a completed level is better, and a quicker one."""
    played = [episode.played for episode in agent.episodes]
    playable = [index for index, episode in enumerate(agent.episodes) if len(episode.steps)]
    order = sorted(
        playable, key=lambda i: (played[i].total, played[i].outcome == "completed", -played[i].length)
    )
    return [("Worst", order[0]), ("Typical", order[len(order) // 2]), ("Best", order[-1])]


def _paired(differences: np.ndarray) -> dict[str, Any]:
    mean, interval = mean_interval(differences.tolist())
    order = np.argsort(-np.abs(differences), kind="stable")[:MOST_DIFFERENT]
    counts = Counter(np.sign(differences).tolist())
    largest = [index for index in order.tolist() if differences[index]]
    return {"mean": mean, "ci95": interval, "better": counts[1], "worse": counts[-1], "largest": largest}


def _summary(path: Path, agent: Examination, results: list[dict[str, Any]]) -> dict[str, Any]:
    result = agent.result
    outcomes = np.array(agent.result["outcomes"])
    spreads = {}
    for key in ("returns", "lengths"):
        values = np.array(result[key])
        edges = np.histogram_bin_edges([each[key] for each in results], BINS)
        counts = np.array([np.histogram(values[outcomes == outcome], edges)[0] for outcome in OUTCOMES])
        spreads[key] = {
            "bars": [dict(zip(OUTCOMES, bar, strict=True)) for bar in (100 * counts / counts.sum(0).max()).T],
            "edges": edges,
            "quartiles": np.percentile(values, [0, 25, 50, 75, 100]),
        }
    shares = {outcome: float(np.mean(outcomes == outcome)) for outcome in OUTCOMES}
    about = {"name": str(path), "checkpoint": str(agent.saved.path), "steps": agent.saved.counters.env_steps}
    return {**result, **about, "shares": shares, "spreads": spreads}

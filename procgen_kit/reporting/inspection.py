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
from procgen_kit.scoring.statistics import weighted_interval
from procgen_kit.system.errors import Refused
from procgen_kit.system.files import write_for_user

OUTCOMES = ("completed", "died", "timeout")
MOST_DIFFERENT = 3
BINS = 12
MOST_REPLAYS = 24  # in a page. With two agents, each level takes two.


def write_inspection(
    paths: list[Path],
    output: Path | None,
    episodes: int,
    seed: int,
    conditions: Mapping[str, Any],
    level: int | None = None,
) -> dict[str, Any]:
    output = page_path(output, "inspect.html")
    saved = list(map(checkpoint.find, paths))
    _check_same_levels(saved, conditions)
    with ExitStack() as stack:
        recorders = [stack.enter_context(Recorder(output.parent, with_obs=False)) for _ in saved]
        agents = [
            Examination.of(each, episodes, seed, conditions, recorder, level)
            for each, recorder in zip(saved, recorders, strict=True)
        ]
        paired = _paired(*agents) if len(agents) == 2 else None
        chosen = _chosen(agents, paired)
        packed = replays(agents, list(chosen))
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
    write_for_user(output, page)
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


def _chosen(agents: list[Examination], paired: dict[str, Any] | None) -> dict[int, str]:
    """The episodes to replay, each with its title. The failures come first, from the worst on."""
    played = [episode.played for episode in agents[0].episodes]
    playable = [index for index in range(len(played)) if all(len(agent.episodes[index]) for agent in agents)]
    # Of equal returns, a completed level is better, and a quicker one.
    order = sorted(
        playable, key=lambda i: (played[i].total, played[i].outcome == "completed", -played[i].length)
    )
    whose = " for A" if paired else ""
    differing = {
        index: "Differs most" for index in (paired["largest"] if paired else []) if index in playable
    }
    examples = {order[len(order) // 2]: f"Typical{whose}", order[-1]: f"Best{whose}"}
    failed = [
        index for index in order if any(each.episodes[index].played.outcome != "completed" for each in agents)
    ]
    room = MOST_REPLAYS // len(agents) - len(differing) - len(examples)
    failures = dict.fromkeys(failed[:room], "Failed") | {order[0]: f"Worst{whose}"}
    chosen = differing
    for index, title in (failures | examples).items():
        chosen.setdefault(index, title)
    return chosen


def _paired(first: Examination, second: Examination) -> dict[str, Any]:
    """Each game counts by itself, as in a rollout's interval."""
    differences = np.subtract(second.result["returns"], first.result["returns"])
    games = np.array([episode.game for episode in first.episodes])
    groups = [differences[games == game].tolist() for game in dict.fromkeys(games)]
    mean, interval = weighted_interval(groups, [1] * len(groups))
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

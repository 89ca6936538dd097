"""Compares settings by their normalised scores, as Agarwal et al. (2021) recommend."""

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from procgen_kit.reporting.runs import Run
from procgen_kit.scoring import statistics

Seeds = dict[str, float]  # one game's values, by the name of the run
Scores = dict[str, Seeds]  # by game
MAX_COMPARED = 6  # settings, the best ones, in the table of pairs


def by_game(runs: list[Run], value: Callable[[dict[str, Any]], float | None]) -> Scores:
    """A run that ended early is left out."""
    found: Scores = {}
    for run in runs:
        for game, score in run.scores.items():
            if not run.ended_early and (number := value(score)) is not None:
                found.setdefault(game, {})[run.name] = number
    return dict(sorted(found.items()))


def returns_of(runs: list[Run]) -> Scores:
    return by_game(runs, lambda score: score["mean_return"])


def scores_of(runs: list[Run]) -> Scores:
    return by_game(runs, lambda score: score["normalized_score"])


def arrays(games: Sequence[Seeds]) -> list[np.ndarray]:
    return [np.array(list(seeds.values())) for seeds in games]


def bootstrap(
    games: Sequence[Seeds], statistic: Callable[[Sequence[np.ndarray]], Any]
) -> tuple[Any, Any, Any]:
    return statistics.stratified_bootstrap(arrays(games), statistic, [list(seeds) for seeds in games])


def has_seeds(games: Sequence[Seeds]) -> bool:
    """With one seed of a game, a bootstrap sees none of its variation, and its interval is too narrow."""
    return min(map(len, games)) > 1


def aggregate(label: str, runs: list[Run]) -> dict[str, Any] | None:
    def gap(score: dict[str, Any]) -> float | None:
        trained_on = score.get("on_training_levels", {}).get("normalized_score")
        return None if trained_on is None else trained_on - score["normalized_score"]

    scores = scores_of(runs)
    gaps = list(by_game(runs, gap).values())
    if not (games := list(scores.values())):
        return None
    return {
        "label": label,
        "games": list(scores),
        "runs": len(set().union(*games)),
        "left_out": [run.name for run in runs if run.ended_early],
        "has_seeds": has_seeds(games),
        "mean": bootstrap(games, statistics.mean_of_games),
        "iqm": bootstrap(games, statistics.interquartile_mean),
        "gap": bootstrap(gaps, statistics.mean_of_games) if gaps else None,
    }


def profiles(scores: dict[str, Scores]) -> tuple[np.ndarray, dict[str, Any]]:
    """Thresholds, and for each setting the share of its runs above each, with a band if it has seeds."""
    values = np.concatenate([each for games in scores.values() for each in arrays(list(games.values()))])
    margin = 0.05 * (np.ptp(values) or 1)
    thresholds = np.linspace(values.min() - margin, values.max() + margin, 200)
    found = {}
    for label, games in scores.items():
        seeds = list(games.values())
        share, *band = bootstrap(seeds, lambda drawn: statistics.share_above(drawn, thresholds))
        found[label] = (share, *(band if has_seeds(seeds) else [share, share]))
    return thresholds, found


def ranked(scores: dict[str, Scores]) -> list[str]:
    return sorted(scores, key=lambda label: -statistics.mean_of_games(arrays(list(scores[label].values()))))


def improvements(scores: dict[str, Scores]) -> list[dict[str, Any]]:
    """For pairs of settings, the chance that a run of one beats one of the other, on the games they share."""
    found = []
    for first, second in combinations(ranked(scores)[:MAX_COMPARED], 2):
        if shared := [game for game in scores[first] if game in scores[second]]:
            both = [scores[label][game] for game in shared for label in (first, second)]
            chance = bootstrap(both, lambda drawn: statistics.improvement(drawn[::2], drawn[1::2]))
            found.append(
                {
                    "setting": first,
                    "over": second,
                    "games": shared,
                    "probability": chance,
                    "has_seeds": has_seeds(both),
                }
            )
    return found

"""Means with honest intervals."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

RESAMPLES = 2000
Estimate = tuple[float, list[float] | None]


def mean_interval(values: Sequence[float]) -> Estimate:
    """The mean and its 95% Student's t interval. One value gives no interval."""
    return weighted_interval([values], [1.0])


def weighted_interval(groups: Sequence[Sequence[float]], weights: Sequence[float]) -> Estimate:
    """The weighted mean of the groups' means, and its 95% interval (Welch-Satterthwaite)."""
    from scipy.special import stdtrit

    shares = np.asarray(weights, float) / sum(weights)
    mean = float(shares @ [np.mean(group) for group in groups])
    sizes = np.array([len(group) for group in groups])
    if sizes.min() < 2:
        return mean, None
    variances = shares**2 * [np.var(group, ddof=1) for group in groups] / sizes
    if variances.sum() == 0:
        return mean, [mean, mean]
    freedom = variances.sum() ** 2 / (variances**2 / (sizes - 1)).sum()
    half = float(stdtrit(freedom, 0.975) * np.sqrt(variances.sum()))
    return mean, [mean - half, mean + half]


def mean_of_games(games: Sequence[np.ndarray]) -> float:
    return float(np.mean([scores.mean() for scores in games]))


def interquartile_mean(games: Sequence[np.ndarray]) -> float:
    """The mean of the middle half of all runs."""
    scores = np.sort(np.concatenate(games))
    cut = len(scores) // 4
    return float(scores[cut : len(scores) - cut].mean())


def share_above(games: Sequence[np.ndarray], thresholds: np.ndarray) -> np.ndarray:
    """A performance profile: the share of runs that score above each threshold, averaged over the games."""
    return np.asarray(np.mean([(scores[:, None] > thresholds).mean(0) for scores in games], axis=0))


def improvement(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> float:
    """The chance that a run of the first beats one of the second, averaged over games. A tie counts half."""
    return float(
        np.mean([np.sign(a[:, None] - b).mean() for a, b in zip(first, second, strict=True)]) / 2 + 0.5
    )


def stratified_bootstrap(
    games: Sequence[np.ndarray], statistic: Callable[[Sequence[np.ndarray]], Any]
) -> tuple[Any, Any, Any]:
    """A statistic and its 95% interval, redrawing the runs of each game (Agarwal et al. 2021)."""
    rng = np.random.default_rng(0)
    drawn = [rng.choice(scores, (RESAMPLES, len(scores))) for scores in games]
    low, high = np.percentile(
        [statistic(each) for each in zip(*drawn, strict=True)], [2.5, 97.5], axis=0
    ).tolist()
    return statistic(games), low, high

"""Means with honest intervals."""

from collections.abc import Callable, Sequence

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


def stratified_bootstrap(
    games: Sequence[np.ndarray], statistic: Callable[[Sequence[np.ndarray]], float]
) -> tuple[float, float, float]:
    """A statistic and its 95% interval, redrawing the runs of each game (Agarwal et al. 2021)."""
    rng = np.random.default_rng(0)
    draws = [statistic([rng.choice(scores, len(scores)) for scores in games]) for _ in range(RESAMPLES)]
    low, high = np.percentile(draws, [2.5, 97.5])
    return statistic(games), float(low), float(high)

"""Means with honest intervals."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

RESAMPLES = 2000
WIN = 10.0  # several games pay this for a completed level, and nothing else
Estimate = tuple[float, list[float] | None]


def mean_interval(values: Sequence[float]) -> Estimate:
    """The mean and its 95% Student's t interval. One value gives no interval."""
    return weighted_interval([values], [1.0])


def return_interval(games: Sequence[Sequence[float]], weights: Sequence[float] | None = None) -> Estimate:
    """The weighted mean of some games' mean returns, and its 95% interval.

    Where returns are all or nothing, a t interval is too narrow near either end. Such a game gets the exact
    interval of Clopper and Pearson. The games' distances to each bound then add up as variances do.
    """
    weights = weights or [1.0] * len(games)
    mean, interval = weighted_interval(games, weights)
    if interval is None or not any(set(returns) <= {0, WIN} for returns in games):
        return mean, interval
    shares = np.asarray(weights, float) / sum(weights)
    reaches = np.array([np.subtract(_game_interval(returns), np.mean(returns)) for returns in games])
    below, above = np.sqrt(((shares[:, None] * reaches) ** 2).sum(0)).tolist()
    return mean, [mean - below, mean + above]


def _game_interval(returns: Sequence[float]) -> Any:
    from scipy.special import betaincinv

    if not set(returns) <= {0, WIN}:
        return mean_interval(returns)[1]
    wins = sum(value == WIN for value in returns)
    losses = len(returns) - wins
    low = betaincinv(wins, losses + 1, 0.025) if wins else 0.0
    high = betaincinv(wins + 1, losses, 0.975) if losses else 1.0
    return [WIN * low, WIN * high]


def difference_over_seeds(first: Sequence[Sequence[float]], second: Sequence[Sequence[float]]) -> Estimate:
    """The first method's lead, averaged over games, and its 95% interval. Each game has its seeds' scores.

    Seeds of one game are taken to vary as much in both methods, so one of them may have a single seed. If
    both have, the interval comes from how the lead varies between games. With one such game there is none.
    """
    pairs = [(np.asarray(a, float), np.asarray(b, float)) for a, b in zip(first, second, strict=True)]
    leads = [float(a.mean() - b.mean()) for a, b in pairs]
    freedoms = np.array([len(a) + len(b) - 2 for a, b in pairs])
    if freedoms.min() == 0:
        return mean_interval(leads)
    pooled = np.array([len(a) * a.var() + len(b) * b.var() for a, b in pairs]) / freedoms
    variances = pooled * [1 / len(a) + 1 / len(b) for a, b in pairs] / len(pairs) ** 2
    return _welch_interval(float(np.mean(leads)), variances, freedoms)


def weighted_interval(groups: Sequence[Sequence[float]], weights: Sequence[float]) -> Estimate:
    """The weighted mean of the groups' means, and its 95% interval (Welch-Satterthwaite)."""
    shares = np.asarray(weights, float) / sum(weights)
    mean = float(shares @ [np.mean(group) for group in groups])
    sizes = np.array([len(group) for group in groups])
    if sizes.min() < 2:
        return mean, None
    variances = shares**2 * [np.var(group, ddof=1) for group in groups] / sizes
    return _welch_interval(mean, variances, sizes - 1)


def _welch_interval(mean: float, variances: np.ndarray, freedoms: np.ndarray) -> Estimate:
    """For a sum of independent parts, each with its variance and its degrees of freedom."""
    from scipy.special import stdtrit

    if variances.sum() == 0:
        return mean, [mean, mean]
    freedom = variances.sum() ** 2 / (variances**2 / freedoms).sum()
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
    games: Sequence[np.ndarray],
    statistic: Callable[[Sequence[np.ndarray]], Any],
    runs: Sequence[Sequence[Hashable]] | None = None,
) -> tuple[Any, Any, Any]:
    """A statistic and its 95% interval, redrawing the runs of each game (Agarwal et al. 2021).

    `runs` names the run behind each score. One that played several games is redrawn whole.
    """
    rng = np.random.default_rng(0)
    runs = runs or [[(game, seed) for seed in range(len(scores))] for game, scores in enumerate(games)]
    played: dict[Hashable, dict[int, float]] = defaultdict(dict)
    for game, (names, scores) in enumerate(zip(runs, games, strict=True)):
        for name, score in zip(names, scores, strict=True):
            played[name][game] = score
    strata = defaultdict(list)
    for own in played.values():
        strata[tuple(own)].append(list(own.values()))
    parts: list[list[np.ndarray]] = [[] for _ in games]
    for their_games, rows in strata.items():
        resampled = np.array(rows)[rng.integers(len(rows), size=(RESAMPLES, len(rows)))]
        for column, game in enumerate(their_games):
            parts[game].append(resampled[..., column])
    drawn = [np.concatenate(each, axis=1) for each in parts]
    low, high = np.percentile(
        [statistic(each) for each in zip(*drawn, strict=True)], [2.5, 97.5], axis=0
    ).tolist()
    return statistic(games), low, high

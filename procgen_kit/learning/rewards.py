"""Brings the rewards of every game to one scale."""

import torch
from torch import Tensor

from procgen_kit.learning.averaging import average

LIMIT = 10  # of a scaled reward


class RewardScale:
    """Divides each game's rewards by the running deviation of its discounted return."""

    def __init__(self, device: torch.device, learners: int = 1, games: int = 1) -> None:
        self.learners = learners
        # Of 1, of the returns, and of their squares.
        self.sums = torch.zeros(3, games, dtype=torch.float64, device=device)

    def __call__(self, rewards: Tensor, returns: Tensor, games: Tensor) -> Tensor:
        returns = returns.double().reshape(-1, 1)
        in_game = games.reshape(-1, 1) == torch.arange(self.sums.shape[1], device=games.device)
        new = torch.stack([(in_game * returns**power).sum(0) for power in range(3)])
        average([new], self.learners)
        self.sums = self.sums + new * self.learners
        return (rewards / deviations(self.sums).float()[games]).clamp(-LIMIT, LIMIT)


def deviations(sums: Tensor) -> Tensor:
    _, mean, square = sums / sums[0]
    deviation: Tensor = ((square - mean**2).clamp(min=0) + 1e-8).sqrt()
    return deviation

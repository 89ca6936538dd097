"""A model that costs almost nothing, so that only the games and the plumbing are left to measure."""

from typing import Any

from torch import Tensor, nn


class Model(nn.Module):
    def __init__(self, observation_space: Any, action_space: Any) -> None:
        super().__init__()
        self.head = nn.Linear(observation_space.shape[-1], int(action_space.n) + 1)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        out = self.head(obs[:, 0, 0] / 255)
        return out[:, 1:], out[:, 0]

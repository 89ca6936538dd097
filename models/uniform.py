"""Gives every action the same chance. `RandomPolicy` uses it."""

from typing import Any

import torch
from torch import Tensor, nn


class Model(nn.Module):
    def __init__(self, observation_space: Any, action_space: Any) -> None:
        super().__init__()
        self.num_actions = int(action_space.n)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        logits = torch.zeros(len(obs), self.num_actions, device=obs.device)
        return logits, logits[:, 0]

"""Three strided convolutions: fast enough to learn on a laptop in minutes."""

from typing import Any

import torch
from torch import Tensor, nn

from models._heads import ActorCritic, Outputs, Past, frame_shape


class Model(ActorCritic):
    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        hidden: int = 256,
        auxiliary_value: bool = False,
        lstm_cell_size: int | None = None,
        lstm_use_prev_action_reward: bool = False,
    ) -> None:
        super().__init__()
        height, width, depth = frame_shape(observation_space)
        self.convolutions = nn.Sequential(
            nn.Conv2d(depth, 16, 4, stride=4),
            nn.ReLU(inplace=True),
            nn.Conv2d(16, 32, 4, stride=2, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(32, 32, 3),
            nn.ReLU(inplace=True),
            nn.Flatten(),
        )
        features = self.convolutions(torch.zeros(1, depth, height, width)).shape[1]
        self.dense = nn.Linear(features, hidden)
        self.add_heads(hidden, action_space.n, auxiliary_value, lstm_cell_size, lstm_use_prev_action_reward)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                is_head = layer in (self.policy, self.value, self.auxiliary_value)
                nn.init.orthogonal_(layer.weight, gain=0.01 if is_head else 2**0.5)
                nn.init.zeros_(layer.bias)

    def forward(self, obs: Tensor, past: Past = None) -> Outputs:
        frames = (obs.permute(0, 3, 1, 2) * (1 / 255)).sub_(0.5)
        features = self.dense(self.convolutions(frames)).relu_()
        return self.run_heads(features, past)

"""A stand-in for the IMPALA network with an eighth of its arithmetic, to try changes to a recipe on a CPU."""

import copy
from typing import Any

from torch import Tensor, nn

from agents import impala
from models._heads import ActorCritic, Outputs, Past
from procgen_kit import Batch


class Model(ActorCritic):
    """Three convolutions, then the recipes' global maximum and layer norm."""

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        width: int = 32,
        dropout: float = 0.0,
        auxiliary_value: bool = False,
        lstm_cell_size: int | None = None,
        lstm_use_prev_action_reward: bool = False,
    ) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv2d(observation_space.shape[-1], width, 4, stride=4), nn.ReLU(inplace=True)),
            *(nn.Conv2d(width, width, 3, padding=1), nn.MaxPool2d(2), nn.ReLU(inplace=True)),
            *(nn.Conv2d(width, 2 * width, 3, padding=1), nn.MaxPool2d(8), nn.ReLU(inplace=True)),
            *(nn.Flatten(), nn.LayerNorm(2 * width, elementwise_affine=False)),
            *(nn.Linear(2 * width, 128), nn.ReLU(), nn.Dropout(dropout)),
        )
        self.add_heads(128, action_space.n, auxiliary_value, lstm_cell_size, lstm_use_prev_action_reward)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.xavier_uniform_(layer.weight, gain=0.01 if layer is self.policy else 1.0)
                nn.init.zeros_(layer.bias)

    def forward(self, obs: Tensor, past: Past = None) -> Outputs:
        return self.run_heads(self.body(obs.permute(0, 3, 1, 2) / 255), past)


class Averaged(impala.Agent):
    """Scores a moving average of the weights, over about ten updates."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.scored_model = self.average = copy.deepcopy(self.model)

    def update(self, batch: Batch) -> None:
        super().update(batch)
        for mean, now in zip(self.average.parameters(), self.model.parameters(), strict=True):
            mean.data.lerp_(now.data, 0.1)

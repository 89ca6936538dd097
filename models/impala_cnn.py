"""The residual network of the IMPALA paper (Espeholt et al. 2018)."""

from collections.abc import Sequence
from typing import Any, Literal

from torch import Tensor, nn

from models._heads import ActorCritic, Outputs, Past, frame_shape


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, channels, 3, padding=1)
        self.second = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.second(self.first(x.relu()).relu_())
        return y.add_(x)


class Model(ActorCritic):
    """Each entry of `channels` is a stage that halves the picture.

    `pooling` takes the mean or the maximum of each last feature map, in place of flattening them.
    `layer_norm` standardises the result, which keeps a high learning rate from blowing up the logits.
    """

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        channels: Sequence[int] = (16, 32, 32),
        pooling: Literal["none", "average", "max"] = "none",
        hidden: int = 256,
        layer_norm: bool = False,
        auxiliary_value: bool = False,
        lstm_cell_size: int | None = None,
        lstm_use_prev_action_reward: bool = False,
    ) -> None:
        super().__init__()
        height, width, depth = frame_shape(observation_space)
        layers: list[nn.Module] = []
        for size in channels:
            layers += [nn.Conv2d(depth, size, 3, padding=1), nn.MaxPool2d(3, stride=2, padding=1)]
            layers += [Residual(size), Residual(size)]
            height = (height + 1) // 2
            width = (width + 1) // 2
            depth = size
        layers.append(nn.ReLU())
        if pooling != "none":
            layers.append(nn.AdaptiveAvgPool2d(1) if pooling == "average" else nn.MaxPool2d((height, width)))
            height = width = 1
        features = height * width * depth
        norm = nn.LayerNorm(features, elementwise_affine=False) if layer_norm else nn.Identity()
        layers += [nn.Flatten(), norm, nn.Linear(features, hidden), nn.ReLU()]
        self.body = nn.Sequential(*layers)
        self.add_heads(hidden, action_space.n, auxiliary_value, lstm_cell_size, lstm_use_prev_action_reward)
        self.initialize()

    def forward(self, obs: Tensor, past: Past = None) -> Outputs:
        # Permuting [N, H, W, C] gives torch's fast channels_last layout without moving a byte.
        features = self.body(obs.permute(0, 3, 1, 2) / 255)
        return self.run_heads(features, past)

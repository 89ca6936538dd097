"""A network for CPUs, with a fifth of the IMPALA network's arithmetic.

It finds one place in the frame, and reads the feature maps around it. What matters in most games is
where things are from the player, which a small network is slow to learn from a whole frame. Guessing
the previous action, from two stacked frames, teaches it that the place to look is the player.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from models._heads import ActorCritic, Outputs, Past, frame_shape

REACH = 3  # cells to each side of the focus: 12 pixels in the near maps, and 24 in the far ones
SHARPNESS = 2.0


class Model(ActorCritic):
    """The near maps have `width` channels, and a cell for 4x4 pixels. The far ones have twice both."""

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        width: int = 32,
        hidden: int = 256,
        auxiliary_value: bool = False,
        lstm_cell_size: int | None = None,
        lstm_use_prev_action_reward: bool = False,
    ) -> None:
        super().__init__()
        rows, columns, depth = frame_shape(observation_space)
        self.near = nn.Sequential(
            nn.Conv2d(depth, width, 6, 4, 1), nn.ReLU(True), *_convolution(width, width)
        )
        self.far = nn.Sequential(nn.MaxPool2d(2), *_convolution(width, 2 * width))
        self.whole = nn.Sequential(nn.MaxPool2d(2), *_convolution(2 * width, 2 * width), nn.MaxPool2d(2))
        self.focus = nn.Linear(width, 1)
        self.narrow_near = nn.Linear(width, 16)
        self.narrow_far = nn.Linear(2 * width, 12)
        self.view = nn.Linear((16 + 12) * (2 * REACH + 1) ** 2, hidden // 2)
        self.previous_action = nn.Linear(hidden // 2, action_space.n)
        self.dense = nn.Linear(hidden // 2 + 2 * width * (rows // 32) * (columns // 32), hidden)
        self.add_heads(hidden, action_space.n, auxiliary_value, lstm_cell_size, lstm_use_prev_action_reward)
        self.initialize()

    def forward(self, obs: Tensor, past: Past = None) -> Outputs:
        device = obs.device.type  # straight to the type of the convolutions, which saves a copy
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32
        near = self.near(obs.to(dtype, copy=True).sub_(128).mul_(1 / 128).permute(0, 3, 1, 2))
        far = self.far(near)
        scores = _standardized(self.focus(near.permute(0, 2, 3, 1)).flatten(1).float())
        focus = (scores * SHARPNESS).softmax(1).unflatten(1, near.shape[2:])
        rows = focus.sum(2)
        columns = focus.sum(1)
        halved = (each.unfold(1, 2, 2).sum(2) for each in (rows, columns))
        views = self.narrow_near(_around(near, rows, columns)), self.narrow_far(_around(far, *halved))
        view = _standardized(self.view(_standardized(torch.cat(views, 2).flatten(1))).relu_())
        features = self.dense(torch.cat([view, _standardized(self.whole(far).flatten(1))], 1)).relu_()
        return self.run_heads(features, past, previous_logits=self.previous_action(view))


def _convolution(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(True)]


def _standardized(x: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[1:])


def _around(maps: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """The `[N, cells, C]` window around a place, given as probabilities of each row and of each column."""
    _, channels, height, width = maps.shape
    rows, columns = (
        functional.pad(each, (REACH, REACH)).unfold(1, size, 1).to(maps.dtype).contiguous()
        for each, size in ((rows, height), (columns, width))
    )
    strips = rows.bmm(maps.permute(0, 2, 3, 1).flatten(2)).unflatten(2, (width, channels))
    return torch.bmm(columns, strips.transpose(1, 2).flatten(2)).view(-1, (2 * REACH + 1) ** 2, channels)

"""What follows a shipped model's features: an optional LSTM, then the policy and value heads."""

from typing import Any

import torch
from torch import Tensor, nn

from procgen_kit import Refused

Outputs = dict[str, Tensor]
Past = dict[str, Tensor] | None


def frame_shape(observation_space: Any) -> tuple[int, int, int]:
    if len(observation_space.shape) != 3:
        raise Refused(
            f"This model needs frames with a height, a width and channels, and the wrappers give the shape "
            f"{observation_space.shape}. GrayscaleObservation keeps a channel with `keep_dim: true`."
        )
    height, width, channels = observation_space.shape
    return height, width, channels


class ActorCritic(nn.Module):
    inner_outputs = ("features",)  # no head gives these, so Muon trains the layer that does
    memory_size: int | None = None  # the numbers that the kit keeps for each env, if the model is recurrent

    def add_heads(
        self, width: int, num_actions: int, auxiliary_value: bool, lstm_size: int | None, lstm_sees_past: bool
    ) -> None:
        self.num_actions = int(num_actions)
        self.lstm_sees_past = lstm_sees_past
        if lstm_size:
            self.lstm = nn.LSTMCell(width + (self.num_actions + 1) * lstm_sees_past, lstm_size)
            width = lstm_size
            self.memory_size = 2 * lstm_size
        self.policy = nn.Linear(width, self.num_actions)
        self.value = nn.Linear(width, 1)
        self.auxiliary_value = nn.Linear(width, 1) if auxiliary_value else None

    def initialize(self) -> None:
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                # A small head starts the policy uniform.
                nn.init.xavier_uniform_(layer.weight, gain=0.01 if layer is self.policy else 1.0)
                nn.init.zeros_(layer.bias)

    def run_heads(self, features: Tensor, past: Past, **others: Tensor) -> Outputs:
        # In 16 bits, logits and values would be too coarse for the small changes of one update.
        with torch.autocast(features.device.type, enabled=False):
            features = features.float()
            outputs = dict(others)
            if past is not None:
                features, outputs["memory"] = self.unroll(features, past)
            outputs["features"] = features
            outputs["logits"] = self.policy(features)
            if self.auxiliary_value is not None:  # PPG: only this head's gradient reaches the features
                outputs["aux_values"] = self.auxiliary_value(features).squeeze(-1)
                features = features.detach()
            outputs["values"] = self.value(features).squeeze(-1)
        return outputs

    def unroll(self, features: Tensor, past: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The LSTM of Espeholt et al. (2018) over B unrolls of T steps, and its state after them."""
        inputs = features.unflatten(0, past["starts"].shape)
        if self.lstm_sees_past:
            actions = past["prev_actions"][..., None] == torch.arange(self.num_actions, device=inputs.device)
            inputs = torch.cat([inputs, actions, past["prev_rewards"][..., None].clamp(-1, 1)], -1)
        hidden, cell = past["memory"].chunk(2, -1)
        outputs = []
        for step, carried in zip(inputs.unbind(1), (~past["starts"][..., None]).unbind(1), strict=True):
            hidden, cell = self.lstm(step, (hidden * carried, cell * carried))  # an episode starts from 0
            outputs.append(hidden)
        return torch.stack(outputs, 1).flatten(0, 1), torch.cat([hidden, cell], -1)

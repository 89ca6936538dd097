"""Phasic policy gradient (Cobbe et al. 2021), with a single network.

PPO updates fill a buffer. When it is full, an auxiliary phase fits the values again on all of it,
while a KL term holds the policy still.

As published, the values learn from detached features, and only an auxiliary value head shapes the
features. A model does that by returning `aux_values`: the shipped ones have `auxiliary_value: true`.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from agents import ppo
from procgen_kit import Batch, setting

STORED = ("obs", "actions", "targets", "memory", "starts", "prev_actions", "prev_rewards")


@dataclass
class Config(ppo.Config):
    num_sgd_iter: int = 1
    aux_buffer_steps: int = setting(
        131072, "Steps between auxiliary phases, rounded down to whole batches.", ge=1
    )
    aux_interval: int | None = setting(None, "Updates between them. It replaces `aux_buffer_steps`.", ge=1)
    aux_epochs: int = setting(3, "Passes over the buffer in each auxiliary phase.", ge=1)
    beta_clone: float = setting(1.0, "Weight of the KL term that holds the policy still.", ge=0)


class Agent(ppo.Agent):
    Config = Config

    @classmethod
    def stored_frames(cls, config: Any) -> int:
        batches = config.aux_interval or max(1, config.aux_buffer_steps // config.train_batch_size)
        return int(batches * config.train_batch_size)

    def update(self, batch: Batch) -> None:
        if self.is_full():  # the run was stopped in the middle of an auxiliary phase
            self.auxiliary_phase()
        steps = self.steps_with_targets(batch)
        self.fit(steps, self.loss, augmented=False)
        self.store({key: steps[key] for key in STORED if key in steps})
        if self.is_full():
            self.auxiliary_phase()

    def store(self, steps: Batch) -> None:
        """Appends to the buffer, in the frames' own uint8. A row is a step, or a recurrent model's unroll."""
        self.remember(steps, self.stored_frames(self.config) // steps["actions"][0].numel())

    def is_full(self) -> bool:
        rows = self.state.get("actions", torch.empty(0))[: int(self.state.get("filled", 0))]
        return rows.numel() == self.stored_frames(self.config)

    def auxiliary_phase(self) -> None:
        data = {key: self.state[key] for key in STORED if key in self.state}
        size = self.config.train_batch_size // data["actions"][0].numel()
        with torch.no_grad():  # a batch at a time, as the features of the whole buffer would be large
            parts = (
                {key: rows[i : i + size] for key, rows in data.items()}
                for i in range(0, len(data["obs"]), size)
            )
            data["logits"] = torch.cat([self.forward(part)["logits"] for part in parts])
        self.fit(data, self.auxiliary_loss, epochs=self.config.aux_epochs)
        self.state |= {key: self.state[key][:0] for key in STORED if key in self.state}
        self.state["filled"] = torch.tensor(0)

    def auxiliary_loss(self, logits: Tensor, values: Tensor, batch: Batch) -> dict[str, Tensor]:
        kl = self.kl_divergence(batch["logits"], logits)
        value_loss = 0.5 * (values - batch["targets"]) ** 2
        if "model/aux_values" in batch:
            value_loss = value_loss + 0.5 * (batch["model/aux_values"] - batch["targets"]) ** 2
        loss = value_loss + self.config.beta_clone * kl
        return {"loss": loss, "aux_value_loss": value_loss, "aux_kl": kl}

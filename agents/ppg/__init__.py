"""Phasic policy gradient (Cobbe et al. 2021), with a single network.

PPO updates fill a buffer. When it is full, an auxiliary phase fits the values again on all of it,
while a KL term holds the policy still.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from agents import ppo
from procgen_kit import Batch, setting


@dataclass
class Config(ppo.Config):
    num_sgd_iter: int = 1
    aux_buffer_steps: int = setting(
        131072, "Steps between auxiliary phases, rounded down to whole batches.", ge=1
    )
    aux_epochs: int = setting(3, "Passes over the buffer in each auxiliary phase.", ge=1)
    beta_clone: float = setting(1.0, "Weight of the KL term that holds the policy still.", ge=0)


class Agent(ppo.Agent):
    Config = Config

    @classmethod
    def stored_frames(cls, config: Any) -> int:
        return int(max(1, config.aux_buffer_steps // config.train_batch_size) * config.train_batch_size)

    def update(self, batch: Batch) -> None:
        if self.is_full():  # the run was stopped in the middle of an auxiliary phase
            self.auxiliary_phase()
        steps = self.steps_with_targets(batch)
        self.fit(steps, self.loss, augmented=False)
        self.store({key: steps[key] for key in ("obs", "actions", "targets")})
        if self.is_full():
            self.auxiliary_phase()

    def store(self, steps: Batch) -> None:
        """Appends to the buffer, which stays on the host, in the frames' own uint8."""
        start = int(self.state.get("filled", 0))
        end = start + len(steps["actions"])
        for key, tensor in steps.items():
            if key not in self.state:
                shape = (self.stored_frames(self.config), *tensor.shape[1:])
                self.state[key] = torch.zeros(shape, dtype=tensor.dtype)
            self.state[key][start:end] = tensor
        self.state["filled"] = torch.tensor(end)

    def is_full(self) -> bool:
        return int(self.state.get("filled", 0)) == self.stored_frames(self.config)

    def auxiliary_phase(self) -> None:
        data = {key: self.state[key] for key in ("obs", "actions", "targets")}
        data["logits"] = self.evaluate(data["obs"])[0]
        self.fit(data, self.auxiliary_loss, epochs=self.config.aux_epochs)
        self.state["filled"] = torch.tensor(0)

    def auxiliary_loss(self, logits: Tensor, values: Tensor, batch: Batch) -> dict[str, Tensor]:
        before = batch["logits"].log_softmax(-1)
        kl = (before.exp() * (before - logits.log_softmax(-1))).sum(-1)
        value_loss = 0.5 * (values - batch["targets"]) ** 2
        loss = value_loss + self.config.beta_clone * kl
        return {"loss": loss, "aux_value_loss": value_loss, "aux_kl": kl}

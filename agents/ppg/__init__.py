"""Phasic policy gradient (Cobbe et al. 2021), with a single network.

PPO updates fill a buffer. When it is full, an auxiliary phase fits the values again on all of it,
while a KL term holds the policy still.

As published, the values learn from detached features, and only an auxiliary value head shapes the
features. A model does that by returning `aux_values`, as the shipped ones do with `auxiliary_value: true`.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from agents import ppo
from agents._actor_critic import PAST, Terms, summed
from procgen_kit import Batch, setting

AUTHORS_INTERVAL = 32
STORED = ("obs", "actions", "targets", "previous", *PAST)


@dataclass
class Config(ppo.Config):
    num_sgd_iter: int = 1
    adam_epsilon: float | None = 1e-8
    vf_loss_coeff: float = 1.0  # the authors' 0.5 weighs the whole squared error
    vf_clip_param: float | None = None
    grad_clip: float | None = None
    aux_interval: int | None = setting(
        None, "Updates between auxiliary phases. `null` goes by `aux_buffer_steps`, or else uses 32.", ge=1
    )
    aux_buffer_steps: int | None = setting(
        None, "Agent steps between auxiliary phases, rounded down to whole batches.", ge=1
    )
    aux_epochs: int = setting(6, "Passes over the buffer in each auxiliary phase.", ge=1)
    aux_value_head: bool = setting(True, "Turns on the model's option `auxiliary_value`, if it has one.")
    beta_clone: float = setting(1.0, "Weight of the KL term that holds the policy still.", ge=0)

    def idle_keys(self) -> dict[str, str]:
        idle = super().idle_keys()
        if self.aux_interval:
            idle["aux_buffer_steps"] = "aux_interval sets the size of the buffer"
        return idle

    def model_options(self) -> dict[str, Any]:
        return super().model_options() | ({"auxiliary_value": True} if self.aux_value_head else {})


class Agent(ppo.Agent):
    Config = Config
    augments_loss = False  # only the auxiliary phase sees augmented frames

    @classmethod
    def stored_frames(cls, config: Any) -> int:
        batches = config.aux_interval or AUTHORS_INTERVAL
        if config.aux_buffer_steps and not config.aux_interval:
            batches = max(1, config.aux_buffer_steps // config.train_batch_size)
        return int(batches * config.train_batch_size)

    def update(self, batch: Batch) -> None:
        if self.is_full():  # the run was stopped in the middle of an auxiliary phase
            self.auxiliary_phase()
        super().update(batch)

    def fit_steps(self, steps: Batch) -> None:
        super().fit_steps(steps)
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

    def auxiliary_loss(self, logits: Tensor, values: Tensor, batch: Batch) -> Terms:
        kl = self.kl_divergence(batch["logits"], logits)
        value_loss = 0.5 * (values - batch["targets"]) ** 2
        if "model/aux_values" in batch:
            value_loss = value_loss + 0.5 * (batch["model/aux_values"] - batch["targets"]) ** 2
        terms = {"loss": value_loss + self.config.beta_clone * kl, "aux_value_loss": value_loss, "aux_kl": kl}
        return summed(terms, self.previous_action_terms(batch))  # or this phase would undo the model's focus

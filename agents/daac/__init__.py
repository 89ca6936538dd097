"""DAAC (Raileanu and Fergus 2021): the policy and the values get a network each.

A value depends on how far a level still goes, which invites memorising levels. An advantage does
not, so the policy's network predicts advantages, and a separate critic learns the values.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from agents import ppo
from procgen_kit import Batch, setting


@dataclass
class Config(ppo.Config):
    num_sgd_iter: int = 1
    value_epochs: int = setting(9, "The critic's passes over each batch.", ge=1)
    advantage_coeff: float = setting(0.25, "Weight of the squared error of the predicted advantage.", ge=0)

    def conflicts(self) -> list[tuple[str, str, str]]:
        found = super().conflicts()
        if self.model.is_recurrent:
            found.append(
                (
                    "model",
                    "the critic is given no memory of its own",
                    "Use a model without memory, or remove model.use_lstm.",
                )
            )
        return found


class Agent(ppo.Agent):
    Config = Config

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.critic = self.new_model()
        # The authors' advantage head is a linear layer on the features and the one-hot action.
        # That is the model's own value head, plus one number for each action.
        self.action_offsets = nn.Embedding(self.num_actions, 1)
        nn.init.zeros_(self.action_offsets.weight)
        self.policy_optimizer = self.new_optimizer(self.model, self.action_offsets)
        self.critic_optimizer = self.new_optimizer(self.critic)

    def update(self, batch: Batch) -> None:
        if not self.lag:  # otherwise `steps_with_targets` asks `reevaluate` itself
            batch |= self.critic_values(batch)
        steps = self.steps_with_targets(batch)
        self.fit(steps, self.loss, optimizer=self.policy_optimizer)
        self.fit(steps, self.critic_loss, self.config.value_epochs, optimizer=self.critic_optimizer)

    def reevaluate(self, batch: Batch, model: nn.Module | None = None) -> Batch:
        return super().reevaluate(batch, model) | self.critic_values(batch)

    def critic_values(self, batch: Batch) -> Batch:
        outputs = super().reevaluate(batch, self.critic)
        return {"values": outputs["values"], "last_value": outputs["last_value"]}

    def loss(self, logits: Tensor, values: Tensor, batch: Batch) -> dict[str, Tensor]:
        terms = super().loss(logits, batch["values"], batch)
        del terms["value_loss"]
        predicted = values + self.action_offsets(batch["actions"]).squeeze(-1)
        terms["advantage_loss"] = (predicted - batch["advantages"]) ** 2
        surrogate = terms["policy_loss"] - self.entropy_coeff * terms["entropy"]
        return {**terms, "loss": surrogate + self.config.advantage_coeff * terms["advantage_loss"]}

    def critic_loss(self, logits: Tensor, values: Tensor, batch: Batch) -> dict[str, Tensor]:
        value_loss = self.value_loss(values, batch["targets"], batch)
        return {"loss": value_loss, "value_loss": value_loss}

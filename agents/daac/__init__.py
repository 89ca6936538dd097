"""DAAC (Raileanu and Fergus 2021): the policy and the values get a network each.

A value depends on how far a level still goes, which invites memorising levels. An advantage does
not, so the policy's network predicts advantages, and a separate critic learns the values.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from agents import ppg, ppo
from agents._actor_critic import Terms, summed
from procgen_kit import Batch, Refused, setting


@dataclass
class Config(ppo.Config):
    num_sgd_iter: int = 1
    vf_loss_coeff: float = 1.0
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

    def idle_keys(self) -> dict[str, str]:
        reason = "DAAC's critic has an optimiser of its own, so its loss is weighed against no other"
        return super().idle_keys() | {"vf_loss_coeff": reason}


class Agent(ppo.Agent):
    Config = Config

    def __init_subclass__(cls) -> None:
        if issubclass(cls, ppg.Agent):
            raise Refused(
                "DAAC and PPG cannot be combined: DAAC's value head predicts advantages, and PPG's auxiliary "
                "phase would train it on values."
            )
        super().__init_subclass__()

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.critic = self.new_model()
        # The authors' advantage head is a linear layer on the features and the one-hot action.
        # That is the model's own value head, plus one number for each action.
        self.action_offsets = nn.Embedding(self.num_actions, 1)
        nn.init.zeros_(self.action_offsets.weight)
        self.policy_optimizer = self.new_optimizer(self.model, self.action_offsets)
        self.critic_optimizer = self.new_optimizer(self.critic)

    def fit_steps(self, steps: Batch) -> None:
        super().fit_steps(steps)
        self.fit(steps, self.critic_loss, self.config.value_epochs, self.augments_loss, self.critic_optimizer)

    def current_outputs(self, batch: Batch) -> Batch:
        critic = self.reevaluate(batch, self.critic)
        return super().current_outputs(batch) | {key: critic[key] for key in ("values", "last_value")}

    @torch.no_grad()
    def final_values(self, batch: Batch) -> Tensor:
        return self.forward(batch["final_obs"], self.critic)["values"]

    def value_terms(self, values: Tensor, batch: Batch) -> Terms:
        predicted = values + self.action_offsets(batch["actions"]).squeeze(-1)
        error = (predicted - batch["advantages"]) ** 2
        return {"loss": self.config.advantage_coeff * error, "advantage_loss": error}

    def critic_loss(self, logits: Tensor, values: Tensor, batch: Batch) -> Terms:
        return summed(super().value_terms(values, batch), self.previous_action_terms(batch))

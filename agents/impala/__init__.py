"""IMPALA (Espeholt et al. 2018): an actor-critic that corrects for policy lag with V-trace.

With `clip_param`, it is the shared actor-critic as it stands. This file adds the paper's plain V-trace,
which learns from whole unrolls, and takes its targets anew from each pass's own outputs.
"""

from dataclasses import dataclass

from torch import Tensor

from agents import _actor_critic
from agents._actor_critic import Terms
from procgen_kit import Batch, losses


@dataclass
class Config(_actor_critic.Config):
    @property
    def needs_whole_unrolls(self) -> bool:
        return self.clip_param is None or super().needs_whole_unrolls

    def idle_keys(self) -> dict[str, str]:
        idle = super().idle_keys()
        if self.clip_param is None:
            idle["advantage_memory"] = "without clip_param, IMPALA does not scale its advantages"
        return idle


class Agent(_actor_critic.ActorCritic):
    Config = Config

    def update(self, batch: Batch) -> None:
        if self.config.clip_param is not None:
            super().update(batch)
            return
        if self.config.previous_action_coeff:
            batch["previous"] = _actor_critic.previous_actions(batch)
        targets, _ = self.targets(batch["logits"], batch["values"], batch)
        self.log_explained_variance(batch["values"], targets)
        for epoch in range(self.config.num_sgd_iter):
            if self.lag or epoch:  # the bootstrap value came from older weights
                batch["last_value"] = self.current_last_value(batch)
            self.fit(batch, self.loss, epochs=1)

    def current_last_value(self, batch: Batch) -> Tensor:
        if "memory" in batch:
            return self.reevaluate(batch)["last_value"]
        _, values = self.evaluate(batch["last_obs"])
        return values

    def loss(self, logits: Tensor, values: Tensor, batch: Batch) -> Terms:
        if self.config.clip_param is None:
            targets, advantages = self.targets(logits, values, batch)
            batch = batch | {"targets": targets, "advantages": advantages}
        return super().loss(logits, values, batch)

    def policy_terms(self, logits: Tensor, batch: Batch) -> Terms:
        if self.config.clip_param is not None:
            return super().policy_terms(logits, batch)
        log_probs = self.log_prob(logits, batch["actions"])
        log_ratio = log_probs.detach() - self.log_prob(batch["logits"], batch["actions"])
        loss = -log_probs * batch["advantages"]
        return {"loss": loss, "policy_loss": loss, "approx_kl": losses.approx_kl(log_ratio)}

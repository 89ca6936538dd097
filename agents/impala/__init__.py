"""IMPALA (Espeholt et al. 2018): an actor-critic that corrects for policy lag with V-trace."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from agents import _actor_critic
from procgen_kit import Batch, Refused, losses, setting

UNKNOWN = -100  # the target that cross_entropy skips


@dataclass
class Config(_actor_critic.Config):
    clip_param: float | None = setting(
        None, "Trains on shuffled steps with a surrogate clipped to 1 ± this.", gt=0
    )
    advantage_memory: float = setting(
        0.0,
        "With `clip_param`: advantages and the value loss are divided by the deviation of advantages, "
        "in a running average that keeps this share at each update. 0 standardises each batch alone.",
        ge=0,
        lt=1,
    )
    previous_action_coeff: float = setting(
        0.0, "Weight of the loss of a model's `previous_logits`, which guess the action before a frame.", ge=0
    )

    @property
    def needs_whole_unrolls(self) -> bool:
        return self.clip_param is None or self.model.is_recurrent


class Agent(_actor_critic.ActorCritic):
    Config = Config

    def update(self, batch: Batch) -> None:
        if self.config.previous_action_coeff:
            batch["previous"] = batch["actions"].masked_fill(batch["dones"], UNKNOWN).roll(1, 1)
            batch["previous"][:, 0] = UNKNOWN
        if self.config.clip_param is not None:
            self.fit(self.steps_with_targets(batch), self.loss)
            return
        self.log_explained_variance(batch["values"], self.targets(batch["logits"], batch["values"], batch)[0])
        for epoch in range(self.config.num_sgd_iter):
            if (self.lag or epoch) and "memory" in batch:  # the bootstrap value came from older weights
                batch["last_value"] = self.reevaluate(batch)["last_value"]
            elif self.lag or epoch:
                batch["last_value"] = self.evaluate(batch["last_obs"])[1]
            self.fit(batch, self.loss, epochs=1)

    def scaled_advantages(self, advantages: Tensor) -> Tensor:
        """A batch without rewards has only noise for advantages. Standardised, it would move the policy."""
        if not (memory := self.config.advantage_memory):
            return super().scaled_advantages(advantages)
        mean, variance = self.moments(advantages)
        sums = torch.stack([variance, torch.ones_like(variance)])
        self.state["variance_sums"] = sums + memory * self.state.get("variance_sums", 0)
        return (advantages - mean) / self.advantage_deviation()

    def advantage_deviation(self) -> Tensor:
        return torch.div(*self.state["variance_sums"]).sqrt() + 1e-8

    def loss(self, logits: Tensor, values: Tensor, batch: Batch) -> dict[str, Tensor]:
        log_probs = self.log_prob(logits, batch["actions"])
        if (clip := self.config.clip_param) is None:
            targets, advantages = self.targets(logits, values, batch)
            log_ratio = log_probs - self.log_prob(batch["logits"], batch["actions"])
            terms = {"policy_loss": -log_probs * advantages}
        else:
            targets = batch["targets"]
            log_ratio = log_probs - batch["log_probs"]
            ratio = log_ratio.exp()
            terms = {"policy_loss": losses.clipped_surrogate(ratio, batch["advantages"], clip)}
            terms["clip_fraction"] = ((ratio - 1).abs() > clip).float()
        terms |= {"value_loss": self.value_loss(values, targets, batch), "entropy": self.entropy(logits)}
        terms["approx_kl"] = losses.approx_kl(log_ratio.detach())
        if (
            clip and self.config.advantage_memory
        ):  # so that neither loss drowns the other as advantages shrink
            terms["value_loss"] = terms["value_loss"] / self.advantage_deviation()
        loss = terms["policy_loss"] + self.config.vf_loss_coeff * terms["value_loss"]
        if weight := self.config.previous_action_coeff:
            if "model/previous_logits" not in batch:
                raise Refused(
                    "config.previous_action_coeff: the model gives no `previous_logits`. "
                    "Use focus_cnn, or set the key to 0."
                )
            guesses = batch["model/previous_logits"].movedim(-1, 1)
            terms["previous_action"] = functional.cross_entropy(guesses, batch["previous"], reduction="none")
            loss = loss + weight * terms["previous_action"]
        return {"loss": loss - self.entropy_coeff * terms["entropy"], **terms}

"""The actor-critic that IMPALA, PPO and the methods on top of them share.

An update turns a batch into steps with targets and advantages, and fits the clipped loss to them. A method
overrides one of those parts and calls `super()`, so several methods can be used together.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

import procgen_kit
from procgen_kit import Batch, Refused, losses, setting

Terms = dict[str, Tensor]  # a part's weighted "loss", and whatever else is to be logged
UNKNOWN = -100  # the target that cross_entropy skips
PAST = ("memory", "starts", "prev_actions", "prev_rewards")  # what a recurrent model gets beside frames


@dataclass
class Config(procgen_kit.Config):
    vtrace_clip_rho_threshold: float = setting(1.0, "Largest importance weight in value targets.", gt=0)
    vtrace_clip_pg_rho_threshold: float = setting(1.0, "Largest importance weight in advantages.", gt=0)
    clip_param: float | None = setting(None, "The policy's ratio is clipped to 1 ± this.", gt=0)
    advantage_memory: float = setting(
        0.0,
        "Advantages and the value loss are divided by a running average of the advantages' deviation, which "
        "keeps this share at each update. 0 standardises each batch's advantages by themselves.",
        ge=0,
        lt=1,
    )
    previous_action_coeff: float = setting(
        0.0, "Weight of the loss of a model's `previous_logits`, which guess the action before a frame.", ge=0
    )


class ActorCritic(procgen_kit.Agent):
    augments_loss = True  # whether `augment` changes the frames that `loss` sees
    policy_optimizer = None  # the default one

    def update(self, batch: Batch) -> None:
        self.fit_steps(self.steps_with_targets(batch))

    def steps_with_targets(self, batch: Batch) -> Batch:
        """Single steps, or a recurrent model's unrolls, with targets and advantages fixed for the update."""
        current = self.current_outputs(batch)
        batch["last_value"] = current["last_value"]
        targets, advantages = self.targets(current["logits"], current["values"], batch)
        self.log_explained_variance(current["values"], targets)
        steps = {
            "obs": batch["obs"],
            "actions": batch["actions"],
            "log_probs": self.log_prob(current["logits"], batch["actions"]),
            "values": current["values"],
            "targets": targets,
            "advantages": self.scaled_advantages(advantages),
        }
        if self.level_weights is not None:
            steps["levels"] = batch["levels"]
        if self.config.previous_action_coeff:
            steps["previous"] = previous_actions(batch)
        if "memory" in batch:
            return steps | {key: batch[key] for key in PAST}
        return {key: tensor.flatten(0, 1) for key, tensor in steps.items()}

    def fit_steps(self, steps: Batch) -> None:
        self.fit(steps, self.loss, augmented=self.augments_loss, optimizer=self.policy_optimizer)

    # Targets and advantages.

    def current_outputs(self, batch: Batch) -> Batch:
        """`logits`, `values` and `last_value` under the weights that the update starts from."""
        return self.reevaluate(batch) if self.lag else batch

    def targets(self, logits: Tensor, values: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """By V-trace, which on-policy is GAE."""
        return self.vtrace(
            logits,
            values,
            batch,
            clip_rho=self.config.vtrace_clip_rho_threshold,
            clip_pg_rho=self.config.vtrace_clip_pg_rho_threshold,
        )

    def scaled_advantages(self, advantages: Tensor) -> Tensor:
        """A batch without rewards has only noise for advantages. Standardised, it would move the policy."""
        memory = self.config.advantage_memory
        if not memory:
            return self.standardized(advantages)
        mean, variance = self.moments(advantages)
        total_and_weight = torch.stack([variance, torch.ones_like(variance)])
        self.state["variance_sums"] = total_and_weight + memory * self.state.get("variance_sums", 0)
        return (advantages - mean) / self.advantage_deviation()

    def advantage_deviation(self) -> Tensor:
        total, weight = self.state["variance_sums"]
        return torch.sqrt(total / weight) + 1e-8

    def log_explained_variance(self, values: Tensor, targets: Tensor) -> None:
        unexplained = (targets - values).var(correction=0) / targets.var(correction=0)
        self.log_metric("explained_variance", 1 - unexplained)

    # The loss, and its parts.

    def loss(self, logits: Tensor, values: Tensor, batch: Batch) -> Terms:
        return summed(
            self.policy_terms(logits, batch),
            self.value_terms(values, batch),
            self.previous_action_terms(batch),
            self.entropy_terms(logits),
        )

    def policy_terms(self, logits: Tensor, batch: Batch) -> Terms:
        clip = self.config.clip_param
        log_ratio = self.log_prob(logits, batch["actions"]) - batch["log_probs"]
        ratio = log_ratio.exp()
        loss = losses.clipped_surrogate(ratio, batch["advantages"], clip)
        return {
            "loss": loss,
            "policy_loss": loss,
            "approx_kl": losses.approx_kl(log_ratio.detach()),
            "clip_fraction": ((ratio - 1).abs() > clip).float(),
        }

    def value_terms(self, values: Tensor, batch: Batch) -> Terms:
        loss = self.value_loss(values, batch["targets"], batch)
        if self.config.advantage_memory:  # so that neither loss drowns the other as advantages shrink
            loss = loss / self.advantage_deviation()
        return {"loss": self.config.vf_loss_coeff * loss, "value_loss": loss}

    def value_loss(self, values: Tensor, targets: Tensor, batch: Batch) -> Tensor:
        return losses.value_loss(values, targets)

    def previous_action_terms(self, batch: Batch) -> Terms:
        weight = self.config.previous_action_coeff
        if not weight:
            return {}
        if "model/previous_logits" not in batch:
            raise Refused(
                "config.previous_action_coeff: the model gives no `previous_logits`. "
                "Use focus_cnn, or set the key to 0."
            )
        guesses = batch["model/previous_logits"].movedim(-1, 1)
        loss = functional.cross_entropy(guesses, batch["previous"], reduction="none")
        return {"loss": weight * loss, "previous_action": loss}

    def entropy_terms(self, logits: Tensor) -> Terms:
        entropy = self.entropy(logits)
        return {"loss": -self.entropy_coeff * entropy, "entropy": entropy}


def summed(first: Terms, *others: Terms) -> Terms:
    """The terms of all the parts, with their losses added up."""
    total = dict(first)
    for part in filter(None, others):
        total |= {**part, "loss": total["loss"] + part["loss"]}
    return total


def previous_actions(batch: Batch) -> Tensor:
    """The action that led to each frame. It is unknown at the start of an episode or of an unroll."""
    previous = batch["actions"].masked_fill(batch["dones"], UNKNOWN).roll(1, 1)
    previous[:, 0] = UNKNOWN
    return previous

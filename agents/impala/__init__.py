"""IMPALA (Espeholt et al. 2018): an actor-critic that corrects for policy lag with V-trace."""

from dataclasses import dataclass

import torch
from torch import Tensor

import procgen_kit
from procgen_kit import Batch, setting


@dataclass
class Config(procgen_kit.Config):
    vtrace_clip_rho_threshold: float = setting(1.0, "Largest importance weight in targets.", gt=0)
    vtrace_clip_pg_rho_threshold: float = setting(1.0, "The same in advantages.", gt=0)
    clip_param: float | None = setting(
        None, "Trains on shuffled steps with a surrogate clipped to 1 ± this.", gt=0
    )

    def conflicts(self) -> list[tuple[str, str, str]]:
        found = super().conflicts()
        splits_unrolls = (self.sgd_minibatch_size or 0) % self.rollout_fragment_length
        if self.clip_param is None and splits_unrolls:
            fix = "Use a multiple of rollout_fragment_length, or set clip_param."
            found.append(("sgd_minibatch_size", "splits an unroll, which V-trace needs whole", fix))
        return found


class Agent(procgen_kit.Agent):
    Config = Config

    def update(self, batch: Batch) -> None:
        if self.config.clip_param is not None:
            self.fit(self.steps_with_targets(batch), self.loss)
            return
        for epoch in range(self.config.num_sgd_iter):
            if self.lag or epoch:  # the runner's bootstrap value came from older weights
                batch["last_value"] = self.evaluate(batch["last_obs"])[1]
            self.fit(batch, self.loss, epochs=1)

    def loss(self, logits: Tensor, values: Tensor, batch: Batch) -> dict[str, Tensor]:
        log_probs = self.log_prob(logits, batch["actions"])
        if (clip := self.config.clip_param) is None:
            targets, advantages = self.targets(logits, values, batch)
            policy_loss = -log_probs * advantages
        else:
            targets, advantages = batch["targets"], batch["advantages"]
            ratio = (log_probs - batch["log_probs"]).exp()
            policy_loss = -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)
        value_loss, entropy = self.value_loss(values, targets, batch), self.entropy(logits)
        loss = policy_loss + self.config.vf_loss_coeff * value_loss - self.entropy_coeff * entropy
        return {"loss": loss, "policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}

    def value_loss(self, values: Tensor, targets: Tensor, batch: Batch) -> Tensor:
        return 0.5 * (values - targets) ** 2

    def targets(self, logits: Tensor, values: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        return self.vtrace(
            logits,
            values,
            batch,
            clip_rho=self.config.vtrace_clip_rho_threshold,
            clip_pg_rho=self.config.vtrace_clip_pg_rho_threshold,
        )

    def steps_with_targets(self, batch: Batch) -> Batch:
        """Single steps, with targets and standardised advantages fixed for the whole update."""
        logits, values = batch["logits"], batch["values"]
        if self.lag:
            logits, values = self.evaluate(batch["obs"].flatten(0, 1))
            logits, values = logits.view_as(batch["logits"]), values.view_as(batch["values"])
            batch["last_value"] = self.evaluate(batch["last_obs"])[1]
        targets, advantages = self.targets(logits, values, batch)
        steps = {
            "obs": batch["obs"],
            "actions": batch["actions"],
            "log_probs": self.log_prob(logits, batch["actions"]),
            "values": values,
            "targets": targets,
            "advantages": (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8),
        }
        return {key: tensor.flatten(0, 1) for key, tensor in steps.items()}

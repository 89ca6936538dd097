"""IMPALA (Espeholt et al. 2018): an actor-critic that corrects for policy lag with V-trace."""

from dataclasses import dataclass

import torch
from torch import Tensor

import procgen_kit
from procgen_kit import Batch, setting


@dataclass
class Config(procgen_kit.Config):
    vtrace_clip_rho_threshold: float = setting(1.0, "Largest importance weight in value targets.", gt=0)
    vtrace_clip_pg_rho_threshold: float = setting(1.0, "Largest importance weight in advantages.", gt=0)
    clip_param: float | None = setting(
        None, "Trains on shuffled steps with a surrogate clipped to 1 ± this.", gt=0
    )

    @property
    def needs_whole_unrolls(self) -> bool:
        return self.clip_param is None or self.model.use_lstm

    def conflicts(self) -> list[tuple[str, str, str]]:
        found = super().conflicts()
        splits_unrolls = (self.sgd_minibatch_size or 0) % self.rollout_fragment_length
        if splits_unrolls and self.needs_whole_unrolls and not found:
            problem = f"splits an unroll, which {'an LSTM' if self.model.use_lstm else 'V-trace'} needs whole"
            found.append(("sgd_minibatch_size", problem, self.sizes_that_fit()))
        return found


class Agent(procgen_kit.Agent):
    Config = Config

    def update(self, batch: Batch) -> None:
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

    def loss(self, logits: Tensor, values: Tensor, batch: Batch) -> dict[str, Tensor]:
        log_probs = self.log_prob(logits, batch["actions"])
        if (clip := self.config.clip_param) is None:
            targets, advantages = self.targets(logits, values, batch)
            log_ratio = log_probs - self.log_prob(batch["logits"], batch["actions"])
            ratio, terms = log_ratio.exp(), {"policy_loss": -log_probs * advantages}
        else:
            targets, advantages = batch["targets"], batch["advantages"]
            log_ratio = log_probs - batch["log_probs"]
            ratio = log_ratio.exp()
            clipped = ratio.clamp(1 - clip, 1 + clip)
            terms = {"policy_loss": -torch.minimum(ratio * advantages, clipped * advantages)}
            terms["clip_fraction"] = (clipped != ratio).float()
        terms |= {"value_loss": self.value_loss(values, targets, batch), "entropy": self.entropy(logits)}
        terms["approx_kl"] = (ratio - 1 - log_ratio).detach()
        loss = terms["policy_loss"] + self.config.vf_loss_coeff * terms["value_loss"]
        return {"loss": loss - self.entropy_coeff * terms["entropy"], **terms}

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
        """Single steps, or a recurrent model's unrolls, with targets and advantages fixed for the update."""
        now = self.reevaluate(batch) if self.lag else batch
        batch["last_value"] = now["last_value"]
        targets, advantages = self.targets(now["logits"], now["values"], batch)
        self.log_explained_variance(now["values"], targets)
        steps = {
            "obs": batch["obs"],
            "actions": batch["actions"],
            "log_probs": self.log_prob(now["logits"], batch["actions"]),
            "values": now["values"],
            "targets": targets,
            "advantages": self.standardized(advantages),
        }
        if "memory" in batch:
            return steps | {key: batch[key] for key in ("memory", "starts", "prev_actions", "prev_rewards")}
        return {key: tensor.flatten(0, 1) for key, tensor in steps.items()}

    def log_explained_variance(self, values: Tensor, targets: Tensor) -> None:
        unexplained = (targets - values).var(correction=0) / targets.var(correction=0)
        self.log_metric("explained_variance", 1 - unexplained)

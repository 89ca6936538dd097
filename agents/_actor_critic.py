"""What IMPALA and PPO share: from a batch to value targets and advantages."""

from dataclasses import dataclass

from torch import Tensor

import procgen_kit
from procgen_kit import Batch, losses, setting


@dataclass
class Config(procgen_kit.Config):
    vtrace_clip_rho_threshold: float = setting(1.0, "Largest importance weight in value targets.", gt=0)
    vtrace_clip_pg_rho_threshold: float = setting(1.0, "Largest importance weight in advantages.", gt=0)


class ActorCritic(procgen_kit.Agent):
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
            "advantages": self.scaled_advantages(advantages),
        }
        if "previous" in batch:
            steps["previous"] = batch["previous"]
        if "memory" in batch:
            return steps | {key: batch[key] for key in ("memory", "starts", "prev_actions", "prev_rewards")}
        return {key: tensor.flatten(0, 1) for key, tensor in steps.items()}

    def targets(self, logits: Tensor, values: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """By V-trace, which on-policy is GAE."""
        rho = self.config.vtrace_clip_rho_threshold
        pg_rho = self.config.vtrace_clip_pg_rho_threshold
        return self.vtrace(logits, values, batch, clip_rho=rho, clip_pg_rho=pg_rho)

    def scaled_advantages(self, advantages: Tensor) -> Tensor:
        return self.standardized(advantages)

    def value_loss(self, values: Tensor, targets: Tensor, batch: Batch) -> Tensor:
        return losses.value_loss(values, targets)

    def log_explained_variance(self, values: Tensor, targets: Tensor) -> None:
        unexplained = (targets - values).var(correction=0) / targets.var(correction=0)
        self.log_metric("explained_variance", 1 - unexplained)

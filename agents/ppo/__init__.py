"""PPO (Schulman et al. 2017), with the defaults of the Procgen paper (Cobbe et al. 2020)."""

from dataclasses import dataclass

from torch import Tensor

from agents import _actor_critic
from procgen_kit import Batch, losses, setting


@dataclass
class Config(_actor_critic.Config):
    rollout_fragment_length: int = 256
    train_batch_size: int = 16384
    sgd_minibatch_size: int | None = 2048
    num_sgd_iter: int = 3
    max_policy_lag: int = 0
    gamma: float = 0.999
    clip_param: float = setting(0.2, "The surrogate is clipped to 1 ± this.", gt=0)
    vf_clip_param: float | None = setting(
        0.2, "A value gains nothing by moving further than this in one update.", gt=0
    )


class Agent(_actor_critic.ActorCritic):
    Config = Config

    def update(self, batch: Batch) -> None:
        self.fit(self.steps_with_targets(batch), self.loss)

    def loss(self, logits: Tensor, values: Tensor, batch: Batch) -> dict[str, Tensor]:
        log_ratio = self.log_prob(logits, batch["actions"]) - batch["log_probs"]
        ratio = log_ratio.exp()
        clip = self.config.clip_param
        policy_loss = losses.clipped_surrogate(ratio, batch["advantages"], clip)
        value_loss = self.value_loss(values, batch["targets"], batch)
        entropy = self.entropy(logits)
        return {
            "loss": policy_loss + self.config.vf_loss_coeff * value_loss - self.entropy_coeff * entropy,
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": losses.approx_kl(log_ratio.detach()),
            "clip_fraction": ((ratio - 1).abs() > clip).float(),
        }

    def value_loss(self, values: Tensor, targets: Tensor, batch: Batch) -> Tensor:
        limit = self.config.vf_clip_param
        return losses.value_loss(values, targets, batch["values"] if limit else None, limit)

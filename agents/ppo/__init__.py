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
    normalize_rewards: bool = True
    normalize_rewards_gamma: float | None = 0.99
    clip_param: float = 0.2
    vf_clip_param: float | None = setting(
        0.2, "A value gains nothing by moving further than this in one update.", gt=0
    )


class Agent(_actor_critic.ActorCritic):
    Config = Config

    def value_loss(self, values: Tensor, targets: Tensor, batch: Batch) -> Tensor:
        limit = self.config.vf_clip_param
        return losses.value_loss(values, targets, batch["values"] if limit else None, limit)

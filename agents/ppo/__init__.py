"""PPO (Schulman et al. 2017), with the defaults of the Procgen paper (Cobbe et al. 2020).

On-policy, V-trace is GAE, so PPO is IMPALA's clipped mode without lag and with a clipped value loss.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from agents import impala
from procgen_kit import Batch, setting


@dataclass
class Config(impala.Config):
    rollout_fragment_length: int = 256
    train_batch_size: int = 16384
    sgd_minibatch_size: int | None = 2048
    num_sgd_iter: int = 3
    max_policy_lag: int = 0
    gamma: float = 0.999
    clip_param: float = 0.2
    vf_clip_param: float | None = setting(
        0.2, "A value gains nothing by moving further than this in one update.", gt=0
    )


class Agent(impala.Agent):
    Config = Config

    def value_loss(self, values: Tensor, targets: Tensor, batch: Batch) -> Tensor:
        loss = super().value_loss(values, targets, batch)
        if (limit := self.config.vf_clip_param) is None:
            return loss
        clipped = batch["values"] + (values - batch["values"]).clamp(-limit, limit)
        return torch.maximum(loss, super().value_loss(clipped, targets, batch))

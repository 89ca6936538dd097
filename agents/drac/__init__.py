"""DrAC (Raileanu et al. 2021): PPO, with a policy and values that must not change under augmentation.

PPO's ratio is taken on the frames that were played. Only the two extra terms see augmented ones.
"""

from dataclasses import dataclass

from torch import Tensor

from agents import ppo
from agents._actor_critic import Terms, summed
from procgen_kit import Batch, setting


@dataclass
class Config(ppo.Config):
    aug_coeff: float = setting(
        0.1, "Weight of the terms that ask for the same outputs on augmented frames.", ge=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.augment.translate or self.augment.cutout):
            self.augment.translate = 12  # the authors' random crop


class Agent(ppo.Agent):
    Config = Config
    augments_loss = False

    def loss(self, logits: Tensor, values: Tensor, batch: Batch) -> Terms:
        return summed(super().loss(logits, values, batch), self.augmentation_terms(logits, values, batch))

    def augmentation_terms(self, logits: Tensor, values: Tensor, batch: Batch) -> Terms:
        changed = self.forward({**batch, "obs": self.augmented(batch["obs"])})
        kl = self.kl_divergence(logits.detach(), changed["logits"])
        value_loss = 0.5 * (values.detach() - changed["values"]) ** 2
        return {"loss": self.config.aug_coeff * (kl + value_loss), "aug_kl": kl, "aug_value_loss": value_loss}

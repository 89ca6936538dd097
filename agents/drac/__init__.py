"""DrAC (Raileanu et al. 2021): PPO, with a policy and values that must not change under augmentation.

PPO's ratio is taken on the frames that were played. Only the two extra terms see augmented ones.
"""

from dataclasses import dataclass

from torch import Tensor

from agents import ppo
from procgen_kit import Batch, setting


@dataclass
class Config(ppo.Config):
    aug_coeff: float = setting(
        0.1, "Weight of the terms that ask for the same outputs on augmented frames.", ge=0
    )

    def __post_init__(self) -> None:
        if not (self.augment.translate or self.augment.cutout):
            self.augment.translate = 12  # the authors' random crop


class Agent(ppo.Agent):
    Config = Config

    def update(self, batch: Batch) -> None:
        self.fit(self.steps_with_targets(batch), self.loss, augmented=False)

    def loss(self, logits: Tensor, values: Tensor, batch: Batch) -> dict[str, Tensor]:
        terms = super().loss(logits, values, batch)
        changed = self.forward({**batch, "obs": self.augmented(batch["obs"])})
        terms["aug_kl"] = self.kl_divergence(logits.detach(), changed["logits"])
        terms["aug_value_loss"] = 0.5 * (values.detach() - changed["values"]) ** 2
        terms["loss"] = terms["loss"] + self.config.aug_coeff * (terms["aug_kl"] + terms["aug_value_loss"])
        return terms

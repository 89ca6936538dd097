"""Value targets and advantages. Tensors are `[B, T]`: unrolls by steps."""

import torch
from torch import Tensor

from procgen_kit.learning.averaging import average


@torch.no_grad()
def vtrace(
    log_rhos: Tensor,
    rewards: Tensor,
    discounts: Tensor,
    values: Tensor,
    last_value: Tensor,
    lambda_: float = 1.0,
    clip_rho: float = 1.0,
    clip_pg_rho: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """V-trace targets and policy-gradient advantages (Espeholt et al. 2018, section 4).

    `log_rhos` is log(pi / mu) of the actions taken, `discounts` is 0 where a step ended an episode,
    and `last_value` `[B]` is the value after each unroll. With `log_rhos` of 0, `targets - values`
    is the generalised advantage estimate.
    """
    shapes = {tensor.shape for tensor in (log_rhos, rewards, discounts, values)}
    if len(shapes) != 1 or values.dim() != 2 or last_value.shape != values.shape[:1]:
        raise ValueError(f"vtrace takes [B, T] tensors and [B], not {shapes}, {last_value.shape}")
    rhos = log_rhos.exp()
    values_tp1 = torch.cat([values[:, 1:], last_value[:, None]], dim=1)
    deltas = rhos.clamp(max=clip_rho) * (rewards + discounts * values_tp1 - values)
    decays = discounts * lambda_ * rhos.clamp(max=1.0)

    corrections = [torch.zeros_like(last_value)]
    for delta_t, decay_t in zip(deltas.unbind(1)[::-1], decays.unbind(1)[::-1], strict=True):
        corrections.append(torch.addcmul(delta_t, decay_t, corrections[-1]))
    correction = torch.stack(corrections[::-1], dim=1)

    targets_tp1 = values_tp1 + lambda_ * correction[:, 1:]
    advantages = rhos.clamp(max=clip_pg_rho) * (rewards + discounts * targets_tp1 - values)
    return values + correction[:, :-1], advantages


class RewardScale:
    """Divides rewards by the running deviation of the discounted return, and clips them to ±10."""

    def __init__(self, device: torch.device, learners: int = 1) -> None:
        self.learners = learners
        self.sums = torch.zeros(3, dtype=torch.float64, device=device)  # of 1, of returns, of their squares

    def __call__(self, rewards: Tensor, returns: Tensor) -> Tensor:
        returns = returns.double()
        new = torch.stack([returns.new_full((), returns.numel()), returns.sum(), returns.square().sum()])
        average([new], self.learners)
        self.sums = self.sums + new * self.learners
        _, mean, square = self.sums / self.sums[0]
        deviation: Tensor = ((square - mean**2).clamp(min=0) + 1e-8).sqrt()
        return (rewards / deviation.float()).clamp(-10, 10)

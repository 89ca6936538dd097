"""The terms of a loss, as pure functions of tensors. Each gives one number for each step."""

import torch
from torch import Tensor

__all__ = ["approx_kl", "clipped_surrogate", "entropy", "kl_divergence", "log_prob", "value_loss", "vtrace"]


def log_prob(logits: Tensor, actions: Tensor) -> Tensor:
    return logits.log_softmax(-1).gather(-1, actions[..., None]).squeeze(-1)


def entropy(logits: Tensor) -> Tensor:
    log_probs = _finite_log_probs(logits)
    return -(log_probs.exp() * log_probs).sum(-1)


def kl_divergence(logits: Tensor, other_logits: Tensor) -> Tensor:
    log_probs = _finite_log_probs(logits)
    return (log_probs.exp() * (log_probs - _finite_log_probs(other_logits))).sum(-1)


def approx_kl(log_ratio: Tensor) -> Tensor:
    """Estimates how far a policy has moved, from log(new / old) of the actions that the old one took."""
    return log_ratio.exp() - 1 - log_ratio


def clipped_surrogate(ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """PPO's policy loss (Schulman et al. 2017): a ratio gains nothing by leaving 1 ± `clip`."""
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def value_loss(
    values: Tensor, targets: Tensor, old_values: Tensor | None = None, clip: float | None = None
) -> Tensor:
    """Half the squared error. With `clip`, a value gains nothing by moving further from its old one."""
    loss = 0.5 * (values - targets) ** 2
    if old_values is None or clip is None:
        return loss
    return torch.maximum(loss, value_loss(old_values + (values - old_values).clamp(-clip, clip), targets))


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

    Tensors are `[B, T]`: unrolls by steps. `log_rhos` is log(pi / mu) of the actions taken, `discounts`
    is 0 where a step ended an episode, and `last_value` `[B]` is the value after each unroll. With
    `log_rhos` of 0, the advantages are generalised advantage estimates.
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


def _finite_log_probs(logits: Tensor) -> Tensor:
    return logits.log_softmax(-1).clamp(min=-1e4)  # a masked action has a logit of -inf

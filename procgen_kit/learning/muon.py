"""Muon (Jordan et al. 2024): momentum, with every direction of a weight matrix moved equally far.

Adam's steps follow a few strong directions, such as a frame's brightness, and small sprites are
learnt late. torch's own Muon takes no convolutions, and works in bfloat16, which most CPUs lack.
"""

from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.9
MIN_OUTPUTS = 16  # narrower layers are heads, whose directions should not be equalised
ADAM_STEP_SIZE = 0.2  # the root mean square of a typical Adam step, so that `lr` means much the same


class Muon(torch.optim.Adam):
    """Biases and heads are left to Adam."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for weight in group["params"]:
            if weight.grad is None or weight.dim() < 2 or len(weight) < MIN_OUTPUTS:
                continue
            state = self.state[weight]
            if not state:
                state.update(momentum=torch.zeros_like(weight), step=torch.zeros(()))  # Adam loads a `step`
            momentum = state["momentum"].lerp_(weight.grad, 1 - MOMENTUM)
            direction = orthogonalize(weight.grad.lerp(momentum, MOMENTUM).flatten(1))
            size = group["lr"] * ADAM_STEP_SIZE * max(direction.shape) ** 0.5
            weight.sub_(direction.reshape(weight.shape), alpha=size)
            weight.grad = None
        return super().step()


def orthogonalize(matrix: Tensor) -> Tensor:
    """Brings the singular values near 1 in five Newton-Schulz steps, taken on the small Gram matrix."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    gram, product = matrix @ matrix.T, torch.eye(len(matrix), device=matrix.device, dtype=matrix.dtype)
    for _ in range(5):
        factor = 2.0315 * gram @ gram - 4.775 * gram
        factor.diagonal().add_(3.4445)
        product, gram = factor @ product, factor @ gram @ factor
    return product @ matrix

"""Muon (Jordan et al. 2024): momentum, with every direction of a weight matrix moved equally far.

Adam's steps follow a few strong directions, such as a frame's brightness, and small sprites are
learnt late. torch's own Muon takes no convolutions, and works in bfloat16, which most CPUs lack.
"""

from collections import defaultdict

import torch
from torch import Tensor

from procgen_kit.system.threads import Threads

MOMENTUM = 0.9
MIN_OUTPUTS = 16  # a narrower layer has too few directions to even out
SPENT = 1e-12  # a dead unit's momentum would fade into subnormal numbers, 100 times slower on Intel CPUs
ADAM_STEP_SIZE = 0.2  # the root mean square of a typical Adam step, so that `lr` means much the same


def muon_step(
    weights: list[Tensor],
    gradients: list[Tensor],
    momenta: list[Tensor],
    lr: Tensor,
    decay: float,
    ok: Tensor,
    lanes: Threads,
) -> None:
    """Matrices of one shape move in one batch. Nothing moves unless `ok`, which stays on the device."""
    by_shape = defaultdict(list)
    for index, weight in enumerate(weights):
        by_shape[weight.shape].append(index)
    lr = lr * ok
    blend = (1 - MOMENTUM) * ok
    changes: dict[int, Tensor] = {}

    def find_changes(shape: torch.Size) -> None:
        group = by_shape[shape]
        gradient = torch.stack([gradients[index] for index in group]).nan_to_num_(0, 0, 0)
        momentum = torch.stack([momenta[index] for index in group]).lerp_(gradient, blend.to(gradient.dtype))
        momentum = torch.hardshrink(momentum, SPENT)
        torch._foreach_copy_([momenta[index] for index in group], momentum.unbind())
        direction = orthogonalize(gradient.lerp_(momentum, MOMENTUM).flatten(2))
        change = direction * (lr * (ADAM_STEP_SIZE * max(direction.shape[1:]) ** 0.5))
        changes.update(zip(group, change.reshape(-1, *shape).unbind(), strict=True))

    list(lanes.map(find_changes, sorted(by_shape, key=lambda shape: -shape.numel() * len(by_shape[shape]))))
    if decay:
        torch._foreach_mul_(weights, 1 - lr * decay)
    torch._foreach_sub_(weights, [changes[index] for index in range(len(weights))])


def orthogonalize(matrices: Tensor) -> Tensor:
    """Brings the singular values of each of `[N, rows, columns]` near 1, in five Newton-Schulz steps.

    Each step starts again from the matrix itself. Iterating on the smaller Gram matrix alone is
    cheaper, but it diverges when products are rounded as TF32 rounds them.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    x: Tensor = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x.bmm(x.mT)
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x

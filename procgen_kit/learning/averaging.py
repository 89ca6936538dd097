"""What the learners of one model share. All of it is torch.distributed's all-reduce."""

from collections.abc import Sequence

import torch
from torch import Tensor, distributed

from procgen_kit.system.errors import Failed


class PeerLost(Failed):
    """Another learner has failed or died, and has the true cause."""


@torch.no_grad()
def average(tensors: Sequence[Tensor], learners: int) -> None:
    """Replaces each tensor with its mean over the learners, in one exchange."""
    if learners == 1 or not tensors:
        return
    flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
    try:
        distributed.all_reduce(flat)
    except RuntimeError as error:
        raise PeerLost(f"It lost touch with another learner: {error}") from None
    parts = flat.div_(learners).split([tensor.numel() for tensor in tensors])
    torch._foreach_copy_(
        list(tensors), [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
    )


def moments(values: Tensor, learners: int) -> tuple[Tensor, Tensor]:
    """The mean and the variance of all the learners' values."""
    mean = values.mean()
    average([mean], learners)
    variance = (values - mean).square().mean()
    average([variance], learners)
    return mean, variance

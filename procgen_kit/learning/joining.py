"""Joins a recorded or compiled pass to the ordinary Python loss that follows it.

Such a pass gives every weight a gradient, if only of zeros, and momentum would then move the weights
of a head that the loss does not use. Here those get none, as in an eager pass.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from procgen_kit.learning.contract import autograd_nodes
from procgen_kit.learning.tensors import Batch

Reach = dict[str, set[Any]]  # for each output that has a gradient, the weights that it depends on
Backward = Callable[[Batch], Sequence[Tensor | None]]  # from the used outputs' gradients to the weights'


def reach_of(outputs: Batch) -> Reach:
    """From the outputs of an eager pass."""
    return {
        name: {getattr(node, "variable", None) for node in autograd_nodes([output])}
        for name, output in outputs.items()
        if output.requires_grad
    }


def joined(outputs: Batch, reach: Reach, parameters: Sequence[Tensor], backward: Backward) -> Batch:
    live = _Join.apply((outputs, reach, parameters, backward), *parameters) if reach else ()
    return outputs | dict(zip(reach, live, strict=True))


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: tuple[Any, ...], *parameters: Tensor) -> tuple[Tensor, ...]:
        outputs, reach, *_ = ctx.parts = parts
        ctx.set_materialize_grads(False)
        return tuple(outputs[name].detach().clone() for name in reach)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        _, reach, parameters, backward = ctx.parts
        used = {name: each for name, each in zip(reach, gradients, strict=True) if each is not None}
        reached = set().union(*(reach[name] for name in used))
        pairs = zip(parameters, backward(used), strict=True)
        return None, *(gradient if parameter in reached else None for parameter, gradient in pairs)

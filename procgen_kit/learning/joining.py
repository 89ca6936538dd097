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

Dependencies = dict[str, set[Any]]  # for each output that has a gradient, the weights that it depends on
Backward = Callable[[Batch], Sequence[Tensor | None]]  # from the used outputs' gradients to the weights'


def dependencies_of(outputs: Batch) -> Dependencies:
    """From the outputs of an eager pass."""
    return {
        name: {getattr(node, "variable", None) for node in autograd_nodes([output])}
        for name, output in outputs.items()
        if output.requires_grad
    }


def joined(
    outputs: Batch, dependencies: Dependencies, parameters: Sequence[Tensor], backward: Backward
) -> Batch:
    live = _Join.apply((outputs, dependencies, parameters, backward), *parameters) if dependencies else ()
    return outputs | dict(zip(dependencies, live, strict=True))


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: tuple[Any, ...], *parameters: Tensor) -> tuple[Tensor, ...]:
        outputs, dependencies, *_ = ctx.parts = parts
        ctx.set_materialize_grads(False)
        return tuple(outputs[name].detach().clone() for name in dependencies)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        _, dependencies, parameters, backward = ctx.parts
        used = {name: each for name, each in zip(dependencies, gradients, strict=True) if each is not None}
        reached = set().union(*(dependencies[name] for name in used))
        pairs = zip(parameters, backward(used), strict=True)
        return None, *(gradient if parameter in reached else None for parameter, gradient in pairs)

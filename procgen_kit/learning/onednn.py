"""Keeps a model's feature maps in oneDNN's own layout on a CPU, from each convolution for as long as it can.

torch pools ordinary tensors with slow kernels of its own, and oneDNN's tensors with oneDNN's. Few
operations take such tensors, so every other one gets an ordinary copy.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.utils import _pair
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

_KEEP_LAYOUT = {
    *(functional.max_pool2d, functional.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_),
    *(Tensor.add, Tensor.add_, Tensor.size, Tensor.dim, Tensor.shape.__get__),  # type: ignore[attr-defined]
}
Prepared = dict[tuple, tuple[Tensor, Tensor]]


class OneDnnLayout(TorchFunctionMode):
    """For one pass. A model that it does not suit raises an error, and never gives another result."""

    def __init__(self, prepared: Prepared | None = None) -> None:
        """`prepared` keeps weights as the kernels want them. For a few frames, that is half of the work."""
        super().__init__()
        self.pools = 0
        self.prepared = prepared
        self.copies: list[tuple[Tensor, int, Tensor, int]] = []  # originals and copies, with their versions

    @property
    def pays(self) -> bool:
        """A copy costs about what a pool saves."""
        return 0 < len(self.copies) < self.pools

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.conv2d:
            return self._convolve(*args, **kwargs)
        if func is functional.linear and len(args) > 1 and torch.is_autocast_enabled("cpu"):
            dtype = torch.get_autocast_dtype("cpu")
            weight = args[1]
            args = (args[0], self._weight(weight, lambda: weight.to(dtype), dtype), *args[2:])
        if func in _KEEP_LAYOUT and all(each.is_mkldnn for each in args if isinstance(each, Tensor)):
            self.pools += func is functional.max_pool2d
            return func(*args, **kwargs)
        if all(type(each) in (int, float) or getattr(each, "is_mkldnn", True) is False for each in args):
            return func(*args, **tree_map_only(Tensor, self._ordinary, kwargs) if kwargs else {})
        args, kwargs = tree_map_only(Tensor, self._ordinary, (args, kwargs))
        return func(*args, **kwargs)

    def finish(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        if any((a._version, b._version) != (then_a, then_b) for a, then_a, b, then_b in self.copies):
            raise RuntimeError("the model writes to feature maps that may share their memory")
        return {name: self._ordinary(output) for name, output in outputs.items()}

    def _ordinary(self, tensor: Tensor) -> Tensor:
        if not tensor.is_mkldnn:
            return tensor
        copy = tensor.to_dense()
        self.copies.append((tensor, tensor._version, copy, copy._version))
        return copy

    def _weight(self, weight: Tensor, prepare: Callable[[], Tensor], *use: object) -> Tensor:
        if self.prepared is None or not isinstance(weight, nn.Parameter):
            return weight
        if (key := (id(weight), weight._version, *use)) not in self.prepared:
            self.prepared[key] = (weight, prepare())  # held, so that no other tensor gets its id
        return self.prepared[key][1]

    def _convolve(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else weight.dtype
        maps = (
            input if input.is_mkldnn else input.to(dtype, memory_format=torch.contiguous_format).to_mkldnn()
        )
        sizes = (_pair(padding), _pair(stride), _pair(dilation), groups)

        def reordered() -> Tensor:
            plain = weight.to(dtype).contiguous().to_mkldnn()
            return torch.ops.aten.mkldnn_reorder_conv2d_weight(plain, *sizes)  # type: ignore[no-any-return]

        kernel = self._weight(weight, reordered, dtype, *sizes).to(dtype)
        return torch.mkldnn_convolution(maps, kernel, bias if bias is None else bias.to(dtype), *sizes)

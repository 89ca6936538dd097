"""Finds out whether a function would do the same if its kernels were replayed without its Python."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from procgen_kit.learning.tensors import Batch

_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}  # these wait only for a mask
_CHECKING = {"_linalg_check_errors", "prod", "cumprod"}  # torch hides from a trace that these wait


class Trace(TorchDispatchMode):
    """Notes each operation with its Python arguments, and the first that a graph cannot hold."""

    def __init__(self, inputs: Batch) -> None:
        super().__init__()
        self.device = next(iter(inputs.values())).device
        self.calls: list[Any] = []
        self.outer: dict[int, Any] = {}  # by address, all memory that it uses and did not make
        self.obstacle: str | None = None
        self.is_random = False
        self._own = {tensor.untyped_storage().data_ptr() for tensor in inputs.values()}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        leaves = tree_leaves((args, kwargs))
        given, made = (
            [each for each in tree if isinstance(each, Tensor)] for tree in (leaves, tree_leaves(result))
        )
        self.calls.append((func, [repr(each) for each in leaves if not isinstance(each, Tensor)]))
        for memory in (tensor.untyped_storage() for tensor in given):
            if memory.data_ptr() not in self._own:
                self.outer[memory.data_ptr()] = memory  # held, so that no other tensor gets its address
        self._own |= {tensor.untyped_storage().data_ptr() for tensor in made} - self.outer.keys()
        self.is_random |= torch.Tag.nondeterministic_seeded in func.tags
        if func is torch.ops.aten.lift_fresh.default or any(
            t.device != self.device for t in given + made[:1]
        ):
            self.obstacle = self.obstacle or f"it takes numbers from the host, or gives it some ({func})"
        elif _waits(func, args):
            self.obstacle = self.obstacle or f"it reads a tensor's values on the host ({func})"
        return result

    def difference(self, earlier: "Trace") -> str | None:
        if self.calls != earlier.calls:
            return "Python decides its operations or their numbers anew in each call"
        return None if self.outer.keys() == earlier.outer.keys() else "it reads other tensors in each call"


def _waits(func: Any, args: Any) -> bool:
    if (name := func.overloadpacket.__name__) in _INDEXING:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return name in _CHECKING or bool(tags & set(func.tags))


class Bindings:
    """Which tensors and numbers some modules hold now. A graph would keep to these for good."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.slots: list[Any] = [
            (home, name, value, value.detach() if isinstance(value, Tensor) else None)
            for module in modules
            for home in (vars(module), module._parameters, module._buffers)
            for name, value in home.items()
            if isinstance(value, Tensor | float | int | str | None) and name != "training"
        ]

    def change(self) -> str | None:
        for home, name, value, memory in self.slots:
            now = home.get(name)
            if memory is not None and (now is not value or value.data_ptr() != memory.data_ptr()):
                return f"its tensor `{name}` is bound anew. Change it in place, as with copy_()"
            if memory is None and now is not value and (isinstance(now, Tensor) or now != value):
                return f"its attribute `{name}` changes. Keep it in a buffer, and change that in place"
        return None

    def restore(self) -> None:
        for home, name, value, memory in self.slots:
            home[name] = value
            if memory is not None:
                value.data = memory

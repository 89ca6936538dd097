"""A stand-in GPU: memory on the CPU that says it is on cuda:0, and refuses what a GPU refuses.

It cannot see streams, races, a real capture, cuDNN, CUDA's own autocast, or NCCL.
"""

import threading
from contextlib import ExitStack, contextmanager
from importlib import import_module
from unittest.mock import MagicMock, patch

import torch
import torch._dynamo  # it must see the real torch.Generator
from tape import Tape, tensors
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from procgen_kit.system.threads import Threads

optimizer = import_module("torch.optim.optimizer")  # the package hides this name
GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
_UNTOUCHED = {
    "device",
    "_parse_to",
    "__get__",
    "__set__",
    "_has_compatible_shallow_copy_type",
    "untyped_storage",
}
_MAY_MIX = {"copy_", "_foreach_copy_", "to", "__setitem__"}
_call = threading.local()  # `on_gpu`: where the torch function under way puts what it makes


def is_on_gpu(tensor):
    with torch._C.DisableTorchFunction():
        return not tensor.is_mkldnn and getattr(tensor.untyped_storage(), "on_gpu", False)


def _names_device(value):
    return isinstance(value, torch.device) or (isinstance(value, str) and value.startswith(("cpu", "cuda")))


class _Rules(TorchFunctionMode):
    """Finds each call's device, and holds it to a GPU's rules."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = (
            getattr(func, "__name__", "").partition(".")[0],
            {k: v for k, v in (kwargs or {}).items() if k != "pin_memory"},
        )
        if name in _UNTOUCHED:
            return func(*args, **kwargs)
        given = tensors(args[:1] if name == "__deepcopy__" else (args, kwargs))
        places = list(map(is_on_gpu, given))
        named = [each for each in (*args, kwargs.get("device")) if _names_device(each)]
        if named or name == "cpu":
            on_gpu = name != "cpu" and torch.device(named[0]).type == "cuda"
            args, kwargs = tree_map(lambda each: CPU if _names_device(each) else each, (args, kwargs))
        elif name in ("__getitem__", "__setitem__", "copy_"):
            on_gpu = places[0]
        else:
            on_gpu = places[-1] if name == "to" else any(places)
        if name in ("numpy", "__array__") and on_gpu:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        is_mixed = any(places) and any(
            each.dim() and not place for each, place in zip(given, places, strict=True)
        )
        if is_mixed and name not in _MAY_MIX and not (name == "__getitem__" and on_gpu):
            raise RuntimeError(f"{name}: expected all tensors to be on the same device")
        if name == "__deepcopy__" and on_gpu:
            func, args = lambda tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad), args[:1]
        _call.on_gpu = on_gpu
        try:
            result = func(*args, **kwargs)
            if name in ("to", "cpu", "tensor", "as_tensor") and is_on_gpu(result) != on_gpu:
                result = result.clone()
        finally:
            _call.on_gpu = False
        return result


class _Marks(TorchDispatchMode):
    """Marks new memory, also that of a backward pass."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if getattr(_call, "on_gpu", False):
            old = [tensor.untyped_storage() for tensor in tensors((args, kwargs))]
            for memory in (tensor.untyped_storage() for tensor in tensors(result)):
                if not any(memory is each for each in old):
                    memory.on_gpu = True
        return result


@contextmanager
def stand_in():
    serve, generator, autocast = Threads._serve, torch.Generator, torch.autocast

    def serve_on_it(*arguments):
        with _Rules(), _Marks():
            serve(*arguments)

    def by_device(lists, *arguments, group=optimizer._group_tensors_by_device_and_dtype, **options):
        groups = group(lists, *arguments, **options)
        return {(found[0][0][0].device, dtype): found for (_, dtype), found in groups.items()}

    cuda = {name: MagicMock() for name in ("Stream", "stream", "set_stream", "current_stream", "synchronize")}
    cuda |= {
        "CUDAGraph": Tape,
        "graph": lambda graph, *_, **__: graph,
        "mem_get_info": lambda *_: (2**36, 2**36),
    }
    cuda |= {"get_device_name": lambda *_: "stand-in", "get_device_capability": lambda *_: (6, 0)}
    tensor = {"device": property(lambda t: GPU if is_on_gpu(t) else CPU), "is_cuda": property(is_on_gpu)}
    tensor |= {"record_stream": lambda *_: None, "pin_memory": lambda tensor: tensor}
    with ExitStack() as stack:
        for context in (
            patch.multiple(torch.cuda, **cuda),
            patch.multiple(Tensor, **tensor),
            patch.multiple(
                torch, Generator=lambda *_: generator(), autocast=lambda _, *a, **k: autocast("cpu", *a, **k)
            ),
            patch.object(optimizer, "_group_tensors_by_device_and_dtype", by_device),
            patch.object(Threads, "_serve", serve_on_it),
            patch("procgen_kit.system.machine.usable_gpus", lambda: 1),
            patch("procgen_kit.scoring.policy.usable_gpus", lambda: 1),
            _Rules(),
            _Marks(),
        ):
            stack.enter_context(context)
        yield

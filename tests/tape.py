"""What a CUDA graph does, on the CPU: the same operators on the same memory, with no Python in between."""

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only


class Tape(TorchDispatchMode):
    """Takes the place of `torch.cuda.CUDAGraph`. Like a capture, it refuses to wait for the device, leaves
    all memory as it was, fills no output, and does not record what the host computes."""

    def __init__(self):
        super().__init__()
        self.calls, self.before, self.made, self.indices = [], {}, {}, set()
        self.is_freed = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        given = tensors((args, kwargs))
        has_mask = "index" in func.__name__ and any(t.dtype == torch.bool for t in given[1:2])
        if (
            given
            and given[0].is_cuda
            and (has_mask or func.overloadpacket.__name__ in ("_local_scalar_dense", "nonzero"))
        ):
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        for memory in (tensor.untyped_storage() for tensor in given):
            if memory.data_ptr() not in self.made and memory.data_ptr() not in self.before:
                self.before[memory.data_ptr()] = (memory, memory.clone())
        # By address and shape as they are now, as a kernel takes them.
        arguments = tree_map_only(Tensor, fixed, (args, kwargs or {}))
        result = func(*args, **kwargs or {})
        memories = [tensor.untyped_storage() for tensor in tensors(result)]
        self.indices |= {each.data_ptr() for each in tensors(result) if each.dtype == torch.int64}
        self.made |= {each.data_ptr(): each for each in memories if each.data_ptr() not in self.before}
        if any(tensor.is_cuda for tensor in given + tensors(result)):
            self.calls.append((func, *arguments, list(map(fixed, tensors(result)))))
        return result

    def __exit__(self, *error):
        super().__exit__(*error)
        for memory, content in self.before.values():
            memory.copy_(content)
        for memory in self.made.values():  # indices stay valid, as recording a backward pass runs its kernels
            if getattr(memory, "on_gpu", False):
                memory.fill_(0 if memory.data_ptr() in self.indices else 255)

    def replay(self):
        assert not self.is_freed
        with (
            _disable_current_modes(),
            torch._C.DisableTorchFunction(),
            torch.no_grad(),
        ):  # the host launches none
            for func, args, kwargs, outputs in self.calls:
                for output, value in zip(outputs, tensors(func(*args, **kwargs)), strict=True):
                    if output.data_ptr() != value.data_ptr():
                        output.copy_(value)

    def pool(self):
        pass

    def reset(self):
        self.is_freed = True


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def fixed(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.new_empty(0).set_(
            tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        )

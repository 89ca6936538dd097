"""What a CUDA graph does, on the CPU: the same operators on the same memory, with no Python in between."""

from torch import Tensor, no_grad
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.before, self.made = [], {}, set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        for tensor in tensors((args, kwargs)):
            memory = tensor.untyped_storage()
            if memory.data_ptr() not in self.made and memory.data_ptr() not in self.before:
                self.before[memory.data_ptr()] = (memory, memory.clone())
        # By address and shape as they are now, as a kernel takes them.
        given = tree_map_only(Tensor, fixed, (args, kwargs or {}))
        result = func(*args, **kwargs or {})
        self.made |= {tensor.untyped_storage().data_ptr() for tensor in tensors(result)} - set(self.before)
        self.calls.append((func, *given, list(map(fixed, tensors(result)))))
        return result

    def replay(self):
        with _disable_current_modes(), no_grad():  # the host launches none of them
            for func, args, kwargs, outputs in self.calls:
                for output, value in zip(outputs, tensors(func(*args, **kwargs)), strict=True):
                    if output.data_ptr() != value.data_ptr():
                        output.copy_(value)


def record(work, after=None):
    """Takes the place of `graphs.record`. Like that, it leaves all memory as it was, and fills no output."""
    with Tape() as tape:
        result = work()
    for memory, content in tape.before.values():
        memory.copy_(content)
    for output in tensors(result):
        if output.is_floating_point() and output.untyped_storage().data_ptr() in tape.made:
            output.untyped_storage().fill_(255)
    return tape, result


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def fixed(tensor):
    return tensor.new_empty(0).set_(
        tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )

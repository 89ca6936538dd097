"""The one place where arrays become tensors, and where tensors are put on a device."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

CPU = torch.device("cpu")
Batch = dict[str, Tensor]


def to_tensor(*parts: np.ndarray, device: torch.device = CPU) -> Tensor:
    """Joins arrays along axis 0 into a tensor that is safe to write, with at most one host copy.

    One writable array is shared as it is. A read-only one, such as a view of Ray's object store,
    is copied: torch would otherwise write to memory that is not ours. The copy for a GPU is made
    in pinned memory, in the array's own type, so frames cross the bus as uint8 without blocking.
    """
    first = parts[0]
    if device.type == "cpu" and len(parts) == 1 and first.flags.writeable and first.flags.forc:
        return torch.from_numpy(first)
    joined = torch.empty(
        (sum(map(len, parts)), *first.shape[1:]),
        dtype=torch.from_numpy(np.empty(0, first.dtype)).dtype,
        pin_memory=device.type == "cuda",
    )
    np.concatenate(parts, out=joined.numpy())
    return joined.to(device, non_blocking=True)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Like `tensor.to(device)`, but the host does not wait for an upload."""
    if tensor.device.type == "cpu" and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class Allocator:
    """Gives empty tensors. On the host, where each fresh page costs a fault, it takes back the memory of
    the last one if nothing refers to that any more."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._memory = np.empty(0)
        self._lent: Callable[[], np.ndarray | None] = lambda: None

    def empty(self, shape: tuple[int, ...], dtype: np.typing.DTypeLike) -> Tensor:
        if self.device.type != "cpu":
            return torch.empty(shape, dtype=torch.from_numpy(np.empty(0, dtype)).dtype, device=self.device)
        if self._lent() is not None or (self._memory.shape, self._memory.dtype) != (shape, dtype):
            self._memory = np.empty(shape, dtype)  # NumPy's memory comes in huge pages
        view = self._memory.view()  # lives as long as the tensor's storage
        self._lent = weakref.ref(view)
        return torch.from_numpy(view)


def roomy_device(size: int, device: torch.device) -> torch.device:
    """Where a buffer of so many bytes belongs: on the GPU if it leaves half of what is free there."""
    return device if device.type == "cuda" and 2 * size < torch.cuda.mem_get_info(device)[0] else CPU


def use_own_stream(device: torch.device, urgent: bool = False) -> None:
    """Gives the calling thread a CUDA stream: graphs cannot be captured on the default one."""
    if device.type == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream(device, priority=-1 if urgent else 0))


def use_threads(count: int) -> None:
    """Sets the calling thread's own count of torch threads."""
    torch.get_num_threads()  # a thread's first use of torch would reset it
    torch.set_num_threads(count)


@contextmanager
def threads_at_most(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(min(before, count))
    try:
        yield
    finally:
        torch.set_num_threads(before)

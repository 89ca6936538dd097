"""The one place where arrays become tensors."""

import numpy as np
import torch

CPU = torch.device("cpu")


def to_tensor(*parts: np.ndarray, device: torch.device = CPU) -> torch.Tensor:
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

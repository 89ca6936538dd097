"""Frame stacks and differences on the model's device, so that a frame crosses the bus only once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from procgen_kit.learning.tensors import to_tensor

Wrappers = list[dict[str, dict[str, Any]]]


class Stack:
    """Does what the wrappers `frame_stack` and `frame_difference` do. With one frame, it only uploads."""

    def __init__(
        self, device: torch.device, frames: int = 1, keep: Sequence[int] | None = None, change: bool = False
    ) -> None:
        self.device, self.frames, self.change = device, frames, change
        self.keep = range(frames) if keep is None else keep
        self.history: list[Tensor] = []

    def push(self, obs: np.ndarray, starts: np.ndarray) -> Tensor:
        """The model's input after these new frames. An episode starts with copies of its first frame."""
        frame = to_tensor(obs, device=self.device)
        if self.frames == 1 and len(self.keep) == 1:
            return frame
        if starts.all():
            self.history = [frame.clone() for _ in range(self.frames)]
        else:
            self.history.append(self.history.pop(0).copy_(frame))
            if starts.any():
                rows = to_tensor(np.flatnonzero(starts), device=self.device)
                for older in self.history[:-1]:
                    older[rows] = frame[rows]
        parts = [self.history[index] for index in self.keep]
        if self.change:
            before, now = parts
            parts = [now, ((now.short() - before + 256) >> 1).byte()]
        if frame.is_cuda:
            return torch.cat(parts, -1)
        # A CPU is slow to join so short an axis, and three times as fast a channel at a time.
        return torch.from_numpy(np.stack([plane.numpy() for part in parts for plane in part.unbind(-1)], -1))


def split_wrappers(wrappers: Wrappers, device: torch.device) -> tuple[Wrappers, Stack]:
    """Those that stay on the host, and the device's stack: the last wrapper, if no other sees its frames."""
    seeing = [index for index, entry in enumerate(wrappers) if "merge_actions" not in entry]
    for index in seeing[-1:]:
        ((name, options),) = wrappers[index].items()
        stacks = {"frame_stack": {"frames": 4, **options}, "frame_difference": {"frames": 2, "change": True}}
        if name in stacks:
            return wrappers[:index] + wrappers[index + 1 :], Stack(device, **stacks[name])
    return wrappers, Stack(device)

"""The buffers of `Agent.remember`. Their rows lie in the agent's `state`, so a checkpoint holds them."""

import torch
from torch import Tensor

from procgen_kit.learning.tensors import Batch, roomy_device


class Buffers:
    """Rows with the same keys share a buffer. The first has its keys in `state` as they are, and a
    further one with the keys `a` and `b` has them as `a+b/a` and `a+b/b`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.first: str | None = None
        self._rooms: Batch = {}  # the whole of each tensor. `state` has the part that is filled.

    def add(self, state: Batch, rows: Batch, capacity: int) -> Batch:
        name = "+".join(sorted(rows))
        count = len(next(iter(rows.values())))
        # An earlier release's checkpoint does not name its one buffer.
        if self.first is None and (not state.get("filled", 0) or rows.keys() <= state.keys()):
            self.first = name
        prefix = "" if name == self.first else f"{name}/"
        filled = int(state.get(f"{prefix}filled", 0))
        if count > capacity:
            raise ValueError(f"remember() got {count} rows for a capacity of {capacity}. Raise the capacity.")
        start = filled % capacity
        fitting = min(count, capacity - start)
        for key, tensor in rows.items():
            room = self._room_for(prefix + key, state.get(prefix + key) if filled else None, tensor, capacity)
            room[start : start + fitting] = tensor[:fitting].detach()
            room[: count - fitting] = tensor[fitting:].detach()
            state[prefix + key] = room[: filled + count]
        state[f"{prefix}filled"] = torch.tensor(filled + count)
        return {key: state[prefix + key] for key in rows}

    def state_dict(self) -> dict[str, str | None]:
        return {"first": self.first}

    def load_state_dict(self, saved: dict[str, str | None]) -> None:
        self.first = saved["first"]

    def _room_for(self, key: str, held: Tensor | None, like: Tensor, capacity: int) -> Tensor:
        room = self._rooms.get(key)
        if room is not None and held is not None and len(room) != capacity:
            raise ValueError(
                f"remember() got the capacities {len(room)} and {capacity} for rows with the same keys, "
                "which share one buffer. Give a second buffer keys of its own."
            )
        is_resumed = room is not None and held is not None and not room[: len(held)].is_set_to(held)
        if room is None or len(room) != capacity or is_resumed:
            place = roomy_device(like[0].nbytes * capacity, self.device)
            room = self._rooms[key] = torch.empty(capacity, *like.shape[1:], dtype=like.dtype, device=place)
            if held is not None:
                room[: len(held)] = held
        return room

"""Turns nested Python data into tensors that a safetensors file can hold, and back. Nothing is pickled."""

import json
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

from procgen_kit.learning.tensors import CPU, Batch

LAYOUT = "json"  # the entry that holds all of the data but its tensors
_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "deque": deque, "dict": dict}
_PLAIN_TYPES = {*_CONTAINERS.values(), Counter, OrderedDict, defaultdict}


def encode(data: Any, exactly: bool = False) -> Batch:
    """Raises `TypeError` with the name of a type that it cannot hold.

    With `exactly`, that includes classes such as named tuples, which would come back as plain containers.
    """
    tensors: Batch = {}

    def encoded(value: Any) -> Any:
        if isinstance(value, Tensor | np.ndarray):
            key = str(len(tensors))
            if isinstance(value, np.ndarray):
                tensors[key] = torch.from_numpy(np.require(value, requirements=["C", "W"]))
                return {"array": key}
            tensors[key] = value.detach()
            return {"tensor" if value.device == CPU else "gpu tensor": key}
        if isinstance(value, np.generic | str | int | float | None):
            return value.item() if isinstance(value, np.generic) else value
        kind = next((name for name, each in _CONTAINERS.items() if isinstance(value, each)), None)
        if kind is None or (exactly and type(value) not in _PLAIN_TYPES):
            raise TypeError(type(value).__name__)
        if kind == "deque":
            return {kind: [encoded(list(value)), value.maxlen]}
        return {kind: [encoded(each) for each in (value.items() if kind == "dict" else value)]}

    layout = json.dumps(encoded(data))
    return {**tensors, LAYOUT: torch.frombuffer(bytearray(layout.encode()), dtype=torch.uint8)}


def decode(saved: Batch, device: torch.device = CPU) -> Any:
    """Tensors that were on a GPU go to `device`."""

    def decoded(node: dict[str, Any]) -> Any:
        ((kind, content),) = node.items()
        if kind == "array":
            return saved[content].cpu().numpy().copy()
        if kind in ("tensor", "gpu tensor"):
            return saved[content].to(CPU if kind == "tensor" else device, copy=True)
        return deque(*content) if kind == "deque" else _CONTAINERS[kind](content)

    return json.loads(saved[LAYOUT].numpy().tobytes(), object_hook=decoded)

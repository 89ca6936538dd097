"""Finds what an agent keeps in its attributes, and turns that into tensors for a checkpoint and back."""

import json
import logging
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from procgen_kit.learning.optimizer import Optimizer
from procgen_kit.learning.tensors import Batch
from procgen_kit.system.errors import Failed

log = logging.getLogger(__name__)
_KITS_OWN = {"config", "model", "scored_model", "state", "level_weights", "entropy_coeff", "lag", "_learner"}
_LAYOUT = "json"  # the entry that holds all of a `state_dict` but its tensors


def owned_by(agent: Any) -> dict[str, Any]:
    """Parameters and all that has a `state_dict`, also within lists and dicts, apart from the kit's own."""
    return {
        name: value
        for name, value in _attributes(agent)
        if (isinstance(value, nn.Parameter) or hasattr(value, "load_state_dict"))
        and not isinstance(value, Optimizer)
        and value is not agent.model
        and value is not agent.scored_model
    }


def tensors_of(name: str, owned: Any) -> Batch:
    if isinstance(owned, Tensor):
        return {"value": owned.detach()}
    if isinstance(owned, nn.Module):
        return owned.state_dict()
    tensors: Batch = {}

    def encoded(value: Any) -> Any:
        if isinstance(value, Tensor | np.ndarray):
            tensors[key := str(len(tensors))] = torch.as_tensor(value)
            return {"tensor" if isinstance(value, Tensor) else "array": key}
        if isinstance(value, dict):
            return {"dict": [encoded(list(item)) for item in value.items()]}
        if isinstance(value, list | tuple | deque):
            return {"tuple" if isinstance(value, tuple) else "list": list(map(encoded, value))}
        if isinstance(value, np.generic | str | int | float | None):
            return value.item() if isinstance(value, np.generic) else value
        raise Failed(
            f"The state_dict() of the agent's `{name}` holds a {type(value).__name__}, which no checkpoint "
            "can. Return tensors, arrays, numbers and text, in lists and dicts."
        )

    layout = json.dumps(encoded(owned.state_dict()))
    return {**tensors, _LAYOUT: torch.frombuffer(bytearray(layout.encode()), dtype=torch.uint8)}


def restore(owned: Any, saved: Batch) -> None:
    def decoded(node: dict[str, Any]) -> Any:
        ((kind, content),) = node.items()
        if kind in ("tensor", "array"):
            return saved[content].clone() if kind == "tensor" else saved[content].numpy().copy()
        return {"dict": dict, "list": list, "tuple": tuple}[kind](content)

    if isinstance(owned, Tensor):
        owned.detach().copy_(saved["value"])
    elif isinstance(owned, nn.Module):
        owned.load_state_dict(saved)
    elif _LAYOUT in saved:
        owned.load_state_dict(json.loads(bytes(saved[_LAYOUT].tolist()), object_hook=decoded))
    else:  # one of torch's optimisers, as releases up to 1.1 stored it
        entries: dict[int, Batch] = {}
        for key, tensor in saved.items():
            index, _, name = key.partition(".")
            entries.setdefault(int(index), {})[name] = tensor.clone()
        owned.load_state_dict({**owned.state_dict(), "state": entries})
    if isinstance(owned, torch.optim.Optimizer):  # fused kernels need each state in its weight's layout
        for weight, entry in owned.state.items():
            alike = {
                k: v
                for k, v in entry.items()
                if isinstance(v, Tensor) and v.dim() and v.shape == weight.shape
            }
            entry.update({key: torch.empty_like(weight).copy_(tensor) for key, tensor in alike.items()})


class ForgottenAttributes:
    """Warns once of each plain attribute that changes, and that a resumed run would start again."""

    def __init__(self, agent: Any) -> None:
        self.agent = agent
        self.told = set[str]()
        self.first = self._marks()

    def check(self) -> None:
        changed = {name for name, mark in self._marks().items() if mark != self.first.get(name)} - self.told
        for name in sorted(changed):
            log.warning(
                "The agent's attribute `%s` changes, and no checkpoint holds it, so a resumed run starts it "
                "again. Keep it as a tensor in self.state, or begin its name with _ if it may be lost.",
                name,
            )
        self.told |= changed

    def _marks(self) -> dict[str, list[Any]]:
        marks: dict[str, list[Any]] = {}
        for path, value in _attributes(self.agent):
            if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
                value = (value.data_ptr(), value._version)
            elif isinstance(value, np.ndarray):
                value = value.flat[:: 1 + value.size // 1000].tobytes()
            elif not isinstance(value, np.generic | str | int | float):
                continue
            if not path.startswith("_"):
                marks.setdefault(path.partition(".")[0], []).append(repr(value))
        return marks


def _attributes(agent: Any) -> Iterator[tuple[str, Any]]:
    todo = deque((name, value) for name, value in vars(agent).items() if name not in _KITS_OWN)
    while todo:
        name, value = todo.popleft()
        if isinstance(value, dict | list | tuple | deque) and not hasattr(value, "load_state_dict"):
            yield name, len(value)
            if len(value) <= 100 and name.count(".") < 3:  # a larger one is data, and too slow to search
                items = value.items() if isinstance(value, dict) else enumerate(value)
                todo.extend((f"{name}.{key}", item) for key, item in items)
        else:
            yield name, value

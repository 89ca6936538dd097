"""Finds what an agent keeps in its attributes, and turns that into tensors for a checkpoint and back."""

import logging
import random
import zlib
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from procgen_kit.learning.encoding import LAYOUT, decode, encode
from procgen_kit.learning.optimizer import Optimizer
from procgen_kit.learning.tensors import Batch
from procgen_kit.system.errors import Failed

log = logging.getLogger(__name__)
_KITS_OWN = {"config", "model", "scored_model", "state", "level_weights", "entropy_coeff", "lag", "progress"}
_GENERATORS = (np.random.Generator, torch.Generator, random.Random)


def owned_by(agent: Any) -> dict[str, Any]:
    """Parameters and all that has a `state_dict`, also within lists and dicts, apart from the kit's own."""
    return {
        name: value
        for name, value in _nested_attributes(agent)
        if _has_own_state(value)
        and not isinstance(value, Optimizer)
        and value is not agent.model
        and value is not agent.scored_model
    }


def tensors_of(name: str, owned: Any) -> Batch:
    if isinstance(owned, Tensor):
        return {"value": owned.detach()}
    if isinstance(owned, nn.Module):
        return owned.state_dict()
    return encoded_state(owned.state_dict(), f"the agent's `{name}`")


def encoded_state(state: Any, owner: str) -> Batch:
    try:
        return encode(state)
    except TypeError as error:
        raise Failed(
            f"The state_dict() of {owner} holds a {error}, which no checkpoint can. "
            "Return tensors, arrays, numbers and text, in lists and dicts."
        ) from None


def section(state: Batch, name: str) -> Batch:
    """The entries that were saved as `name/KEY`, by their keys."""
    prefix = f"{name}/"
    return {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}


def restore(owned: Any, saved: Batch) -> None:
    if isinstance(owned, Tensor):
        owned.detach().copy_(saved["value"])
    elif isinstance(owned, nn.Module):
        owned.load_state_dict(saved)
    elif LAYOUT in saved:
        owned.load_state_dict(decode(saved))
    else:  # one of torch's optimisers, as releases up to 1.1 stored it
        entries: dict[int, Batch] = {}
        for key, tensor in saved.items():
            index, _, name = key.partition(".")
            entries.setdefault(int(index), {})[name] = tensor.clone()
        owned.load_state_dict({**owned.state_dict(), "state": entries})
    if isinstance(owned, torch.optim.Optimizer):  # fused kernels need each state in its weight's layout
        for weight, entry in owned.state.items():
            for key, value in entry.items():
                if isinstance(value, Tensor) and value.dim() and value.shape == weight.shape:
                    entry[key] = torch.empty_like(weight).copy_(value)


class PlainAttributes:
    """An agent's numbers, text, tensors, arrays and random generators, and containers of them.

    Only those are saved that differ from what `__init__` made, so an edit to a constant reaches a resumed
    run.
    """

    def __init__(self, agent: Any) -> None:
        self.agent = agent
        self.initial = {name: _digest(value) for name, value in self._values().items()}
        self.warned: set[str] = set()

    def tensors(self) -> Batch:
        changed = {}
        for name, value in self._values().items():
            if _digest(value) == self.initial.get(name):
                continue
            if _encoded(value) is not None:
                changed[name] = value
            elif name not in self.warned:
                self.warned.add(name)
                log.warning(
                    "The agent's attribute `%s` changes, and no checkpoint can hold a %s like it, so a "
                    "resumed run starts it again. Give it a state_dict() and a load_state_dict(), or begin "
                    "its name with _ if it may be lost.",
                    name,
                    type(value).__name__,
                )
        return encode(changed) if changed else {}

    def restore(self, saved: Batch, device: torch.device) -> None:
        for name, value in (decode(saved, device) if saved else {}).items():
            made = vars(self.agent).get(name)
            if isinstance(made, _GENERATORS):
                _set_generator_state(made, value)
            elif isinstance(made, Tensor) and isinstance(value, Tensor) and _alike(made, value):
                made.detach().copy_(value)  # an optimiser or another attribute may refer to it
            elif isinstance(made, dict) and isinstance(value, dict):
                made.clear()  # it keeps its class, which may be a Counter or a defaultdict
                made.update(value)
            else:
                setattr(self.agent, name, value)

    def _values(self) -> dict[str, Any]:
        holders = {
            path.partition(".")[0] for path, each in _nested_attributes(self.agent) if _has_own_state(each)
        }
        return {
            name: _generator_state(value) if isinstance(value, _GENERATORS) else value
            for name, value in vars(self.agent).items()
            if name not in _KITS_OWN | holders and not name.startswith("_")
        }


def _has_own_state(value: Any) -> bool:
    return isinstance(value, nn.Parameter) or hasattr(value, "load_state_dict")


def _alike(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and first.dtype == second.dtype


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state() if isinstance(generator, torch.Generator) else generator.getstate()


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, torch.Generator):
        generator.set_state(state)
    else:
        generator.setstate(state)


def _encoded(value: Any) -> Batch | None:
    try:
        return encode(value, exactly=True)
    except (TypeError, RecursionError):
        return None


def _digest(value: Any) -> list[int]:
    """Changes when the value does. Of one that cannot be saved, it covers its length and its plain fields."""
    tensors = _encoded(value)
    if tensors is None:
        fields = [each for each in getattr(value, "__dict__", {}).values() if _encoded(each) is not None]
        tensors = encode([fields, len(value) if isinstance(value, dict | list | set | deque) else 0])
    return [
        zlib.crc32(each.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        for each in tensors.values()
    ]


def _nested_attributes(agent: Any) -> Iterator[tuple[str, Any]]:
    todo = deque((name, value) for name, value in vars(agent).items() if name not in _KITS_OWN)
    while todo:
        name, value = todo.popleft()
        if not isinstance(value, dict | list | tuple | deque) or hasattr(value, "load_state_dict"):
            yield name, value
        elif len(value) <= 100 and name.count(".") < 3:  # a larger one is data, and too slow to search
            items = value.items() if isinstance(value, dict) else enumerate(value)
            todo.extend((f"{name}.{key}", item) for key, item in items)

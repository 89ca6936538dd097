"""Collects what an update logs. The numbers stay on the device until the update ends."""

from collections import defaultdict
from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

from procgen_kit.learning.tensors import to_device


class Metrics:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._values: dict[str, list[Tensor]] = defaultdict(list)
        self._sources: dict[str, list[Hashable]] = defaultdict(list)  # the losses that give each term

    def add(self, name: str, value: Tensor | float) -> None:
        tensor = torch.as_tensor(value).detach().float()
        self._values[name].append(tensor.mean() if tensor.dim() else tensor.clone())

    def add_terms(self, source: Hashable, terms: Mapping[str, Tensor | float]) -> None:
        """A name that another loss or optimiser has given already gets a number: `loss_2`."""
        for name, value in terms.items():
            sources = self._sources[name]
            if source not in sources:
                sources.append(source)
            self.add(name if source == sources[0] else f"{name}_{sources.index(source) + 1}", value)

    def read(self) -> dict[str, float]:
        """The mean of each since the last call. It is an update's one wait for the device."""
        logged = self._values
        self._values = defaultdict(list)
        tensors = [to_device(tensor, self.device) for each in logged.values() for tensor in each]
        numbers = iter(torch.stack(tensors or [torch.zeros((), device=self.device)]).tolist())
        return {name: sum(next(numbers) for _ in each) / len(each) for name, each in logged.items()}

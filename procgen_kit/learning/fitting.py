"""Minimises a loss over minibatches. `fit` makes the passes, and `_step` is one minibatch."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from procgen_kit.config.keys import Augment, Config
from procgen_kit.learning import contract
from procgen_kit.learning.augment import augment
from procgen_kit.learning.metrics import Metrics
from procgen_kit.learning.network import Network
from procgen_kit.learning.optimizer import Optimizer
from procgen_kit.learning.tensors import Batch, to_device
from procgen_kit.system.errors import Failed

Loss = Callable[[Tensor, Tensor, Batch], dict[str, Tensor]]


class Fitter:
    def __init__(self, config: Config, network: Network) -> None:
        self.config = config
        self.network = network
        self.device = network.compute.device
        self.optimizers = [Optimizer(network, [], config)]
        self.metrics = Metrics(self.device)
        self.steps = 0  # of all optimisers
        self._networks = {network.model: network}
        self._chunk = threading.local()  # has `index` while a loss runs on this thread
        self.seed(0)

    @property
    def in_loss(self) -> bool:
        return hasattr(self._chunk, "index")

    def seed(self, seed: int) -> None:
        # Minibatches are drawn on the host, where a large buffer may be.
        self._shuffling = torch.Generator().manual_seed(seed)
        on_host = self.device.type == "cpu"
        self._augmenting = self._shuffling if on_host else torch.Generator(self.device).manual_seed(seed)

    def fit(
        self,
        data: Batch,
        loss: Loss,
        epochs: int,
        augmented: bool,
        optimizer: Optimizer | None,
        lr: Tensor | float | None,
        after_step: Callable[[], object] | None,
    ) -> Batch:
        if self.in_loss:
            raise Failed("fit() cannot be called in a loss. Call it in update(), or use forward() here.")
        if not isinstance(optimizer, Optimizer | None):
            raise Failed("fit() takes an optimiser from new_optimizer(). Step one of torch's own yourself.")
        optimizer = optimizer or self.optimizers[0]
        results = []
        with optimizer.training(lr):
            for _ in range(epochs):
                for minibatch in self._minibatches(data):
                    if augmented:
                        minibatch["obs"] = self.augment(minibatch["obs"])
                    results.append(self._step(minibatch, loss, optimizer))
                    if after_step:
                        after_step()
            names = dict.fromkeys(name for terms in results for name in terms)
            means = {
                name: torch.stack([each[name] for each in results if name in each]).mean() for name in names
            }
            if results:
                source = (getattr(loss, "__code__", None), optimizer)
                self.metrics.add_terms(source, means | {"lr": optimizer.lr})
        return means

    def network_of(self, model: nn.Module | None) -> Network:
        if model is not None and model not in self._networks:
            self._networks.setdefault(model, Network(model, self.network.spaces, self.network.compute))
        return self.network if model is None else self._networks[model]

    def new_optimizer(self, model: nn.Module, *others: nn.Module) -> Optimizer:
        for module in (model, *others):
            contract.place(module, self.device)
        self.optimizers.append(Optimizer(self.network_of(model), others, self.config))
        return self.optimizers[-1]

    def augment(self, frames: Tensor) -> Tensor:
        if self.config.augment == Augment():
            return frames
        rng = self._augmenting
        if self.in_loss:  # lanes run in any order, so each chunk has its own random numbers
            if self._chunk.rng is None:
                seed = hash((rng.initial_seed(), self.steps, self._chunk.index)) % 2**63
                self._chunk.rng = torch.Generator(self.device).manual_seed(seed)
            rng = self._chunk.rng
        flat = to_device(frames, self.device).reshape(-1, *frames.shape[-3:])
        return augment(flat, self.config.augment, rng).view(frames.shape)

    def _minibatches(self, data: Batch) -> Iterator[Batch]:
        """One pass over the shuffled rows, each of which is a step or an unroll."""
        shape = self.network.steps(data)
        count = shape[0]
        size = max(1, self.config.minibatch_size // self.network.compute.learners // shape[1:].numel())
        order = torch.randperm(count, generator=self._shuffling)
        if size >= count:
            yield {key: to_device(tensor, self.device) for key, tensor in data.items()}
            return
        orders = {device: to_device(order, device) for device in {each.device for each in data.values()}}
        for start in range(0, count, size):
            rows = {device: each[start : start + size] for device, each in orders.items()}
            yield {
                key: to_device(tensor.index_select(0, rows[tensor.device]), self.device)
                for key, tensor in data.items()
            }

    def _step(self, data: Batch, loss: Loss, optimizer: Optimizer) -> Batch:
        """One optimiser step, with its gradient summed over chunks that fit the cache or the GPU."""
        network = optimizer.network
        chunks = network.chunks(data)

        def differentiate(index: int) -> tuple:
            chunk = dict(data) if len(chunks) == 1 else {k: v[chunks[index]] for k, v in data.items()}
            outputs = network(chunk, training=True, graphed=True)
            logits = outputs.pop("logits")
            values = outputs.pop("values")
            chunk.update({f"model/{name}": output for name, output in outputs.items()})
            self._chunk.index = index
            self._chunk.rng = None
            try:
                terms = loss(logits, values, chunk)
            finally:
                del self._chunk.index
            if not isinstance(terms, dict) or "loss" not in terms:
                raise Failed('loss() must return a dict of tensors. Put the total under "loss".')
            share = len(logits) / len(data["obs"])
            means = torch.stack([term.float().mean() for term in terms.values()]) * share
            gradients = optimizer.differentiate(terms["loss"].mean() * share)
            return gradients, dict(zip(terms, means.detach(), strict=True))

        optimizer.clear()
        totals: Batch = {}
        each_chunk: Any = network.compute.lanes.map if optimizer.suits_lanes else map
        # Summed here in the chunks' order, so the result does not depend on which lane was first.
        with torch.enable_grad():
            for gradients, means in each_chunk(differentiate, range(len(chunks))):
                optimizer.add(gradients)
                totals |= {k: totals[k] + mean if k in totals else mean for k, mean in means.items()}
        network.compute.watchdog.beat()
        totals |= optimizer.step(totals["loss"])
        self.steps += 1
        return totals

"""Minibatches, passes and metrics: the work behind `Agent.fit` and `Agent.forward`."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor, nn

from procgen_kit.config.keys import Augment, Config
from procgen_kit.learning import contract
from procgen_kit.learning.augment import augment
from procgen_kit.learning.network import Network
from procgen_kit.learning.optimizer import Optimizer
from procgen_kit.learning.tensors import Batch, to_device
from procgen_kit.system.errors import Failed

log = logging.getLogger(__name__)
Loss = Callable[[Tensor, Tensor, Batch], dict[str, Tensor]]


class Fitter:
    def __init__(self, config: Config, network: Network) -> None:
        self.config, self.network, self.device = config, network, network.compute.device
        self.optimizers = [Optimizer(network, [], config)]
        self.steps = 0  # of all optimisers
        self._networks = {network.model: network}
        self._metrics: dict[str, list[Tensor]] = defaultdict(list)
        self._chunk = threading.local()  # has `index` while a loss runs on this thread
        self._told_no_gradient = False
        self.seed(0)

    def seed(self, seed: int) -> None:
        # Minibatches are drawn on the host, where a large buffer may be.
        self._shuffling = torch.Generator().manual_seed(seed)
        on_host = self.device.type == "cpu"
        self._augmenting = self._shuffling if on_host else torch.Generator(self.device).manual_seed(seed)

    @property
    def in_loss(self) -> bool:
        return hasattr(self._chunk, "index")

    def network_of(self, model: nn.Module | None) -> Network:
        if model is not None and model not in self._networks:
            self._networks.setdefault(model, Network(model, self.network.spaces, self.network.compute))
        return self.network if model is None else self._networks[model]

    def new_optimizer(self, model: nn.Module, *others: nn.Module) -> Optimizer:
        for module in (model, *others):
            contract.place(module, self.device)
        self.optimizers.append(Optimizer(self.network_of(model), others, self.config))
        return self.optimizers[-1]

    def fit(self, data: Batch, loss: Loss, epochs: int, augmented: bool, optimizer: Optimizer | None) -> None:
        if self.in_loss:
            raise Failed("fit() cannot be called in a loss. Call it in update(), or use forward() here.")
        if not isinstance(optimizer, Optimizer | None):
            raise Failed("fit() takes an optimiser from new_optimizer(). Step one of torch's own yourself.")
        optimizer = optimizer or self.optimizers[0]
        steps = self.network.steps(data)
        size = max(1, self.config.minibatch_size // self.network.compute.learners // steps[1:].numel())
        for _ in range(epochs):
            order = torch.randperm(steps[0], generator=self._shuffling)
            orders = {place: to_device(order, place) for place in {tensor.device for tensor in data.values()}}
            for start in range(0, steps[0], size):
                rows = {place: each[start : start + size] for place, each in orders.items()}
                part = {
                    key: to_device(v if size >= steps[0] else v.index_select(0, rows[v.device]), self.device)
                    for key, v in data.items()
                }
                if augmented:
                    part["obs"] = self.augment(part["obs"])
                self._step(part, loss, optimizer)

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

    def infer(self, frames: Tensor) -> Batch:
        if self.in_loss and torch.is_grad_enabled() and not self._told_no_gradient:
            self._told_no_gradient = True
            log.warning(
                "evaluate() gives no gradient. Use forward() if the loss should have one, or call "
                "evaluate() under torch.no_grad() to end this warning."
            )
        return self.network.infer({"obs": frames})

    def add_metric(self, name: str, value: Tensor | float) -> None:
        tensor = torch.as_tensor(value).detach().float()
        self._metrics[name].append(tensor.mean() if tensor.dim() else tensor.clone())

    def read_metrics(self) -> dict[str, float]:
        """The mean of each since the last call. It is an update's one wait for the device."""
        metrics, self._metrics = self._metrics, defaultdict(list)
        tensors = [to_device(tensor, self.device) for each in metrics.values() for tensor in each]
        values = iter(torch.stack(tensors or [torch.zeros((), device=self.device)]).tolist())
        return {name: sum(next(values) for _ in each) / len(each) for name, each in metrics.items()}

    def _step(self, data: Batch, loss: Loss, optimizer: Optimizer) -> None:
        """One optimiser step, with its gradient summed over chunks that fit the cache or the GPU."""
        network, count = optimizer.network, len(data["obs"])
        chunks = network.chunks(data)

        def differentiate(index: int) -> tuple:
            chunk = dict(data) if len(chunks) == 1 else {k: v[chunks[index]] for k, v in data.items()}
            outputs = network(chunk, training=True, graphed=True)
            logits, values = outputs.pop("logits"), outputs.pop("values")
            chunk.update({f"model/{name}": output for name, output in outputs.items()})
            self._chunk.index, self._chunk.rng = index, None
            try:
                terms = loss(logits, values, chunk)
            finally:
                del self._chunk.index
            if not isinstance(terms, dict) or "loss" not in terms:
                raise Failed('loss() must return a dict of tensors. Put the total under "loss".')
            means = torch.stack([term.float().mean() for term in terms.values()]) * (len(logits) / count)
            total = terms["loss"].mean() * (len(logits) / count)
            return optimizer.differentiate(total), dict(zip(terms, means.detach(), strict=True))

        optimizer.clear()
        totals: Batch = {}
        # Summed here in the chunks' order, so the result does not depend on which lane was first.
        with torch.enable_grad():
            for gradients, means in network.compute.lanes.map(differentiate, range(len(chunks))):
                optimizer.add(gradients)
                totals |= {k: totals[k] + mean if k in totals else mean for k, mean in means.items()}
        network.compute.pulse.beat()
        for name, value in (totals | optimizer.step(totals["loss"])).items():
            self._metrics[name].append(value)
        self.steps += 1

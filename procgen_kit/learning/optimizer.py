"""One optimiser step, with its gradient summed over chunks that fit the cache."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from procgen_kit.errors import Failed
from procgen_kit.learning import pulse
from procgen_kit.learning.config import Config
from procgen_kit.learning.muon import Muon
from procgen_kit.learning.network import Network

CACHE_BYTES = 16 * 2**20
Batch = dict[str, Tensor]
Loss = Callable[[Tensor, Tensor, Batch], dict[str, Tensor]]


class Optimizer:
    def __init__(self, network: Network, config: Config) -> None:
        self.network = network
        self.parameters = [p for p in network.model.parameters() if p.requires_grad]
        # Adam refuses an empty list, and a random policy has nothing to learn.
        learnt = self.parameters or [torch.nn.Parameter(torch.zeros(1))]
        kind, eps = (Muon, 1e-8) if config.optimizer == "muon" else (torch.optim.Adam, 1e-5)
        self.adam = kind(learnt, config.lr, eps=eps, foreach=True)
        self.scaler = torch.amp.GradScaler(network.device.type, enabled=config.precision == "float16")
        self.scaler.scale(torch.zeros((), device=network.device))  # sets it up before lanes race to
        self.grad_clip = config.grad_clip or math.inf
        cached = min(1024, max(64, CACHE_BYTES // network.activation_bytes))
        self.chunk_size = config.chunk_size or (cached if network.device.type == "cpu" else 2048)
        self.steps = 0

    def chunks(self, rows: int, frames_per_row: int) -> list[slice]:
        """Cuts rows into chunks of at most `chunk_size` frames, enough of them for every lane."""
        size = max(1, min(self.chunk_size // frames_per_row, math.ceil(rows / self.network.lanes)))
        return [slice(start, start + size) for start in range(0, rows, size)]

    def backward(self, data: Batch, loss: Loss) -> dict[str, Tensor]:
        """Sets the gradient of the mean loss over `data`, and returns the mean of every term."""
        shape = data["actions"].shape

        def differentiate(rows: slice) -> tuple[tuple[Tensor | None, ...], dict[str, Tensor]]:
            pulse.beat()
            chunk = {key: tensor[rows] for key, tensor in data.items()}
            steps = chunk["actions"].shape
            frames = chunk["obs"].flatten(0, len(steps) - 1).clone()
            logits, values = self.network(frames, training=True)
            terms = loss(logits.unflatten(0, steps), values.unflatten(0, steps), chunk)
            if not isinstance(terms, dict) or "loss" not in terms:
                raise Failed('loss() must return a dict of tensors. Put the total under "loss".')
            means = {name: term.mean() * (steps[0] / shape[0]) for name, term in terms.items()}
            scaled = self.scaler.scale(means["loss"])
            gradients = torch.autograd.grad(scaled, self.parameters, allow_unused=True)
            return gradients, {name: mean.detach() for name, mean in means.items()}

        self.adam.zero_grad()
        totals: dict[str, Tensor] = {}
        # Summed here in the chunks' order, so the result does not depend on which lane was first.
        chunks = self.chunks(shape[0], shape[1:].numel())
        for gradients, means in self.network.map(differentiate, chunks):
            for parameter, gradient in zip(self.parameters, gradients, strict=True):
                if gradient is None:
                    continue
                if parameter.grad is None:
                    parameter.grad = torch.empty_like(parameter).copy_(gradient)
                else:
                    parameter.grad.add_(gradient)
            totals = {name: mean + totals.get(name, 0) for name, mean in means.items()}
        return totals

    def step(self, data: Batch, loss: Loss) -> dict[str, float]:
        terms = self.backward(data, loss)
        self.scaler.unscale_(self.adam)
        terms["grad_norm"] = torch.nn.utils.clip_grad_norm_(self.parameters, self.grad_clip)
        # The step's one wait for the device.
        stats = dict(zip(terms, torch.stack(list(terms.values())).tolist(), strict=True))
        if self.scaler.is_enabled() and not math.isfinite(stats["grad_norm"]):
            del stats["grad_norm"]  # float16 overflowed: the scaler skips the step and scales down
        if not math.isfinite(stats["loss"] + stats.get("grad_norm", 0)):
            broken = ", ".join(f"{k} = {v}" for k, v in stats.items() if not math.isfinite(v))
            raise Failed(
                f"The loss or its gradient is non-finite ({broken}), and was not applied. "
                "Look for a division by zero or a log of zero in the model and the loss, or lower lr."
            )
        self.scaler.step(self.adam)
        self.scaler.update()
        self.steps += 1
        return stats

    def get_state(self) -> dict[str, Tensor]:
        state = {
            f"{index}.{name}": value
            for index, entry in self.adam.state_dict()["state"].items()
            for name, value in entry.items()
        }
        return {**state, "scale": torch.tensor(self.scaler.get_scale())}

    def set_state(self, state: dict[str, Tensor]) -> None:
        if self.scaler.is_enabled():
            self.scaler.update(float(state["scale"]))
        entries: dict[int, dict[str, Tensor]] = {}
        for key, value in state.items():
            index, _, name = key.partition(".")
            if name:
                like = self.parameters[int(index)] if value.dim() else value
                entries.setdefault(int(index), {})[name] = torch.empty_like(like).copy_(value)
        self.adam.load_state_dict({**self.adam.state_dict(), "state": entries})

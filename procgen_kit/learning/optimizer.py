"""One optimiser step: clip the gradient, then Adam or Muon. The host never waits for its result."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from procgen_kit.config.keys import Config
from procgen_kit.learning import contract, muon
from procgen_kit.learning.averaging import average
from procgen_kit.learning.network import Network
from procgen_kit.learning.tensors import Batch

FLOAT16_SCALE = 2.0**16
SCALE_GROWTH = 2 ** (1 / 2000)  # for each step that did not overflow


class Optimizer:
    """Trains the model of `network`, and `others`. Its tensors never move, so a graph can hold them."""

    def __init__(self, network: Network, others: Sequence[nn.Module], config: Config) -> None:
        self.network = network
        self.config = config
        device = network.compute.device
        modules = nn.ModuleList([network.model, *others])
        self.modules = modules
        self.others = list(nn.ModuleList(others).modules())
        # Lanes share the other modules, so these must keep no statistics and draw no random numbers.
        self.suits_lanes = not any(
            any(True for _ in each.buffers()) or "Dropout" in type(each).__name__ for each in self.others
        )
        self.parameters: list[Tensor] = [p for p in modules.parameters() if p.requires_grad]
        self.gradients = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.lr = torch.tensor(float(config.lr), device=device)
        # Small gradients vanish in float16, so the loss is scaled up for the backward pass.
        scaled = network.compute.precision == "float16"
        self.scale = torch.tensor(FLOAT16_SCALE, device=device) if scaled else None
        hidden = self._hidden_matrices() if config.optimizer == "muon" else set()
        self.state = [
            {
                name: torch.zeros_like(p)
                for name in (["momentum"] if p in hidden else ["exp_avg", "exp_avg_sq"])
            }
            | {"step": torch.zeros((), device=device)}
            for p in self.parameters
        ]
        self._used: set[int] = set()

    @contextmanager
    def training(self, lr: Tensor | float | None) -> Iterator[None]:
        """For one `fit`, at its own rate if it has one. `network` sets the model's mode for each pass."""
        modes = [module.training for module in self.others]
        scheduled = self.lr.clone()
        if lr is not None:
            self.lr.copy_(torch.as_tensor(lr).detach())
        self.others[0].train()
        try:
            yield
        finally:
            self.lr.copy_(scheduled)
            for module, mode in zip(self.others, modes, strict=True):
                module.training = mode

    def differentiate(self, loss: Tensor) -> Sequence[Tensor | None]:
        scaled = loss if self.scale is None else loss * self.scale
        return torch.autograd.grad(scaled, self.parameters, allow_unused=True)

    def clear(self) -> None:
        self._used.clear()

    def add(self, gradients: Sequence[Tensor | None]) -> None:
        """Adds the gradients of one chunk to those since `clear`."""
        given = {index: gradient for index, gradient in enumerate(gradients) if gradient is not None}
        for operation, indices in (
            (torch._foreach_add_, [index for index in given if index in self._used]),
            (torch._foreach_copy_, [index for index in given if index not in self._used]),
        ):
            if indices:
                operation([self.gradients[index] for index in indices], [given[index] for index in indices])
        self._used.update(given)

    def step(self, loss: Tensor) -> Batch:
        """Moves the weights that have a gradient, unless it or the loss is not finite."""
        used = tuple(sorted(self._used))
        if not used:
            return {}
        # With the loss, so that one learner's non-finite loss holds back every learner's step.
        loss = loss.clone()
        average([loss, *(self.gradients[index] for index in used)], self.network.compute.learners)
        work = partial(self._step, used)
        return self.network.compute.graphs.run((self, used), work, {"loss": loss}, self.modules)

    def state_dict(self) -> Batch:
        state = {f"{index}.{name}": v for index, entry in enumerate(self.state) for name, v in entry.items()}
        return state if self.scale is None else {**state, "scale": self.scale}

    def load_state_dict(self, saved: Batch) -> None:
        """What is missing starts afresh, as for a weight that has never had a gradient."""
        for key, tensor in self.state_dict().items():
            if key != "scale":
                tensor.copy_(saved[key]) if key in saved else tensor.zero_()
            elif saved.get(key, 1) != 1:
                tensor.copy_(saved[key])

    @torch.no_grad()
    def _step(self, used: tuple[int, ...], inputs: Batch) -> Batch:
        config = self.config
        gradients = [self.gradients[index] for index in used]
        if self.scale is not None:
            torch._foreach_div_(gradients, self.scale)
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients))).float()
        ok = (norm + inputs["loss"]).abs() < math.inf
        if config.grad_clip:
            torch._foreach_mul_(gradients, (config.grad_clip / (norm + 1e-6)).clamp(max=1))

        def columns(indices: list[int], *names: str) -> list[list[Tensor]]:
            own = [[tensors[index] for index in indices] for tensors in (self.parameters, self.gradients)]
            return own + [[self.state[index][name] for index in indices] for name in names]

        if matrices := [index for index in used if "momentum" in self.state[index]]:
            weights, gradients, momenta = columns(matrices, "momentum")
            lanes = self.network.compute.lanes
            muon.muon_step(weights, gradients, momenta, self.lr, config.weight_decay, ok, lanes)
        rest = [index for index in used if index not in matrices]
        weights, gradients, means, squares, steps = columns(rest, "exp_avg", "exp_avg_sq", "step")
        adam(
            *(weights, gradients, means, squares, [], steps),
            lr=self.lr,
            beta1=0.9,
            beta2=0.999,
            eps=config.adam_epsilon or (1e-8 if config.optimizer == "muon" else 1e-5),
            weight_decay=config.weight_decay,
            decoupled_weight_decay=True,
            found_inf=(~ok).float(),
            fused=True,
            capturable=self.lr.is_cuda,
            amsgrad=False,
            maximize=False,
        )
        if self.scale is None:
            return {"grad_norm": norm}
        # An overflow only skips a step, unless no scale is small enough to end it.
        self.scale.mul_(torch.where(ok, SCALE_GROWTH, 0.5))
        return {"grad_norm": torch.where(ok | (self.scale < 1 / FLOAT16_SCALE), norm, 0)}

    def _hidden_matrices(self) -> set[Tensor]:
        model = self.network.model
        inputs = contract.example_inputs(model, self.network.spaces, self.network.compute.device)
        wide: set[Tensor] = {p for p in model.parameters() if p.dim() > 1 and len(p) >= muon.MIN_OUTPUTS}
        return wide - contract.head_parameters(model, inputs)

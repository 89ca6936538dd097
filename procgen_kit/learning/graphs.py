"""CUDA graphs: a function's kernels are recorded once, and then launched with one call.

A function first runs eagerly a few times, on real data. That warms up cuDNN and the compiler, and
shows whether it can be recorded. Recording runs no kernel, so it moves no weight and no statistic.
"""

import logging
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from procgen_kit.learning.contract import autograd_nodes
from procgen_kit.learning.tensors import Batch

log = logging.getLogger(__name__)
Function = Callable[[Batch], Batch]
TRACED_CALLS, EAGER_CALLS = 2, 3
MAX_GRAPHS = 24  # each holds its activations, so ever new shapes must not fill the GPU


def record(work: Callable[[], Any], after: Any = None) -> tuple[Any, Any]:
    """A graph with `replay()`, and the tensors that each replay fills. It shares memory with `after`."""
    graph, pool = torch.cuda.CUDAGraph(), after.pool() if after else None
    # Only this thread's calls are checked, so that acting and learning can go on beside each other.
    with torch.cuda.graph(graph, pool, torch.cuda.current_stream(), capture_error_mode="thread_local"):
        return graph, work()


@dataclass
class _Entry:
    calls: int = 0
    trace: list[Any] | None = None
    captured: "_Captured | None" = None
    refused: bool = False


@dataclass
class Graphs:
    """The graphs of one run. If it is not `enabled`, every function is simply called."""

    enabled: bool = False
    entries: dict[Hashable, _Entry] = field(default_factory=dict)
    # torch lets no thread replay a graph while another records one.
    lock: Any = field(default_factory=threading.Lock)
    local: threading.local = field(default_factory=threading.local)
    told: bool = False

    @property
    def tracing(self) -> bool:
        return getattr(self.local, "tracing", False)

    def run(
        self, key: Hashable, function: Function, inputs: Batch, parameters: Sequence[Tensor] = ()
    ) -> Batch:
        """`function(inputs)`, with gradients for `parameters`. One `key` always means the same work."""
        if not self.enabled:
            return function(inputs)
        shapes = tuple((name, tensor.shape, tensor.dtype) for name, tensor in inputs.items())
        entry = self.entries.setdefault((key, shapes), _Entry())
        entry.calls += 1
        if entry.calls <= TRACED_CALLS and not entry.refused:
            return self._trace(entry, function, inputs)
        if entry.calls == EAGER_CALLS + 1 and not entry.refused:
            self._capture(entry, function, inputs, parameters)
        return entry.captured(inputs) if entry.captured else function(inputs)

    def _trace(self, entry: _Entry, function: Function, inputs: Batch) -> Batch:
        self.local.tracing = True
        try:
            with _Trace() as trace:
                outputs = function(inputs)
        finally:
            self.local.tracing = False
        if trace.obstacle:
            self._refuse(entry, trace.obstacle)
        elif entry.trace not in (None, trace.calls):
            self._refuse(entry, "Python decides its operations or their numbers anew in each call")
        entry.trace = trace.calls
        return outputs

    def _capture(
        self, entry: _Entry, function: Function, inputs: Batch, parameters: Sequence[Tensor]
    ) -> None:
        if sum(each.captured is not None for each in list(self.entries.values())) >= MAX_GRAPHS:
            return self._refuse(entry, f"it is called with more than {MAX_GRAPHS} shapes")
        try:
            with self.lock:
                entry.captured = _Captured(function, inputs, parameters, self.lock)
        except RuntimeError as error:
            self._refuse(entry, str(error).partition("\n")[0])

    def _refuse(self, entry: _Entry, reason: str) -> None:
        if not self.told:
            log.info("The model runs without a CUDA graph, which is slower: %s.", reason.rstrip("."))
        entry.refused = self.told = True


class _Trace(TorchDispatchMode):
    """Notes each operation with its Python arguments, and the first that a graph cannot hold."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Any] = []
        self.obstacle: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        given = tree_leaves((args, kwargs))
        self.calls.append((func, [repr(each) for each in given if not isinstance(each, Tensor)]))
        tensors = [each for each in (*given, *tree_leaves(result)) if isinstance(each, Tensor)]
        reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
        if func is torch.ops.aten.index.Tensor:  # only a mask makes the size of its result vary
            reads = (
                reads if any(index is not None and index.dtype == torch.bool for index in args[1]) else set()
            )
        if func is torch.ops.aten._to_copy.default and args[0].device != result.device:
            self.obstacle = self.obstacle or f"it copies a tensor from {args[0].device} to {result.device}"
        elif func is torch.ops.aten.lift_fresh.default or len({t.device for t in tensors if t.dim()}) > 1:
            self.obstacle = self.obstacle or "it takes numbers from the host, as torch.tensor(...) does"
        elif reads:
            self.obstacle = self.obstacle or f"it reads a tensor's values on the host ({func})"
        return result


class _Captured:
    """One graph for a function, and one for its gradients if it has parameters."""

    def __init__(self, function: Function, inputs: Batch, parameters: Sequence[Tensor], lock: Any) -> None:
        self.parameters, self.lock = parameters, lock
        self.inputs = {name: tensor.clone() for name, tensor in inputs.items()}
        self.forward, outputs = record(lambda: function(self.inputs))
        self.outputs = {name: output.detach() for name, output in outputs.items()}
        live = {name: output for name, output in outputs.items() if output.requires_grad}
        self.given = {name: torch.zeros_like(output) for name, output in live.items()}
        self.reaches = {
            name: {getattr(node, "variable", None) for node in autograd_nodes([output])}
            for name, output in live.items()
        }
        if live:
            arguments = (list(live.values()), parameters, list(self.given.values()))
            self.backward, self.gradients = record(
                lambda: torch.autograd.grad(*arguments, allow_unused=True), self.forward
            )

    def __call__(self, inputs: Batch) -> Batch:
        for name, tensor in inputs.items():
            self.inputs[name].copy_(tensor)
        with self.lock:
            self.forward.replay()
        outputs = {name: output.clone() for name, output in self.outputs.items() if name not in self.given}
        if self.given:
            outputs.update(zip(self.given, _Replayed.apply(self, *self.parameters), strict=True))
        return outputs


class _Replayed(torch.autograd.Function):
    """Joins a captured pass to the ordinary Python loss that follows it."""

    @staticmethod
    def forward(ctx: Any, captured: _Captured, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.captured = captured
        ctx.set_materialize_grads(False)
        return tuple(captured.outputs[name].clone() for name in captured.given)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        captured, reached = ctx.captured, set()
        for (name, given), gradient in zip(captured.given.items(), gradients, strict=True):
            if gradient is None:
                given.zero_()
            else:
                given.copy_(gradient)
                reached |= captured.reaches[name]
        with captured.lock:
            captured.backward.replay()
        # As without a graph, a weight that the loss does not use gets no gradient, and so no step.
        pairs = zip(captured.parameters, captured.gradients, strict=True)
        return None, *(gradient.detach() if parameter in reached else None for parameter, gradient in pairs)

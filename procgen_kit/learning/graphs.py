"""CUDA graphs: a function's kernels are recorded once, and then launched with one call.

A function first runs eagerly a few times, on real data. That warms up cuDNN and the compiler, and
shows whether it can be recorded. Its first replay is then compared with an eager pass.
"""

import logging
import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from procgen_kit.learning.joining import Dependencies, dependencies_of, joined
from procgen_kit.learning.tensors import Batch
from procgen_kit.learning.tracing import Bindings, Trace

log = logging.getLogger(__name__)
Function = Callable[[Batch], Batch]
TRACED_CALLS = 2
EAGER_CALLS = 3
MAX_GRAPHS = 24  # each holds its activations, so ever new shapes must not fill the GPU
TOLERANCE = 0.02  # of a result's norm: kernels add in any order, and in 16 bits


@dataclass
class _Entry:
    bindings: Bindings
    calls: int = 0
    trace: Trace | None = None
    dependencies: Dependencies = field(default_factory=dict)
    captured: "_Captured | None" = None
    refused: bool = False


@dataclass
class Graphs:
    """The graphs of one run. If it is not `enabled`, every function is simply called."""

    enabled: bool = False
    entries: dict[Hashable, _Entry] = field(default_factory=dict)
    # Dropping one graph frees the cuBLAS workspace that its stream's others use, so all live until `close`.
    recorded: list[Any] = field(default_factory=list)
    # torch lets no thread replay a graph while another records one.
    lock: Any = field(default_factory=threading.Lock)
    local: threading.local = field(default_factory=threading.local)
    notice: str | None = None

    @property
    def tracing(self) -> bool:
        return getattr(self.local, "tracing", False)

    def run(
        self,
        key: Hashable,
        function: Function,
        inputs: Batch,
        module: nn.Module,
        learnt: Sequence[Tensor] = (),
    ) -> Batch:
        """`function(inputs)`, with gradients for `learnt`. A `key` always means the same work."""
        if not self.enabled:
            return function(inputs)
        key = (key, *((name, tensor.shape, tensor.dtype) for name, tensor in inputs.items()))
        entry = self.entries.get(key) or self.entries.setdefault(key, _Entry(Bindings(module.modules())))
        entry.calls += 1
        if not entry.refused:
            self._refuse(entry, entry.bindings.change())
        if entry.calls <= TRACED_CALLS and not entry.refused:
            return self._trace(entry, function, inputs, learnt)
        if entry.calls == EAGER_CALLS + 1 and not entry.refused:
            self._refuse(entry, self._capture(entry, function, inputs, learnt))
        return entry.captured(inputs) if entry.captured else function(inputs)

    def record(self, work: Callable[[], Any], after: Any = None) -> tuple[Any, Any]:
        """A graph, and the tensors that each replay fills. It shares memory with `after`. No kernel runs."""
        self.recorded.append(graph := torch.cuda.CUDAGraph())
        # Only this thread's calls are checked, so that acting and learning can go on beside each other.
        options = {"stream": torch.cuda.current_stream(), "capture_error_mode": "thread_local"}
        with self.lock, torch.cuda.graph(graph, after.pool() if after else None, **options):  # type: ignore[arg-type]
            return graph, work()

    def close(self) -> None:
        """Frees the graphs now. The garbage collector might do so in the middle of the next run."""
        self.enabled = False
        while self.recorded:
            self.recorded.pop().reset()
        self.entries.clear()

    def _trace(self, entry: _Entry, function: Function, inputs: Batch, learnt: Sequence[Tensor]) -> Batch:
        self.local.tracing = True
        try:
            with Trace(inputs) as trace:
                outputs = function(inputs)
                entry.dependencies = dependencies_of(outputs)
                _gradients(outputs, _ones(outputs, entry.dependencies), learnt, retain_graph=True)
        finally:
            self.local.tracing = False
        self._refuse(
            entry, trace.obstacle or entry.bindings.change() or trace.difference(entry.trace or trace)
        )
        entry.trace = trace
        return outputs

    def _capture(
        self, entry: _Entry, function: Function, inputs: Batch, learnt: Sequence[Tensor]
    ) -> str | None:
        """Says why, if the function is to go on without a graph."""
        if sum(each.captured is not None for each in list(self.entries.values())) >= MAX_GRAPHS:
            return f"it is called with more than {MAX_GRAPHS} shapes"
        assert entry.trace
        try:
            captured = _Captured(self, function, inputs, learnt, entry.dependencies)
            cause = entry.bindings.change()
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            with suppress(RuntimeError):  # only a capture that ends well takes the generator out of its mode
                self.record(next(iter(inputs.values())).clone)
        if cause:
            entry.bindings.restore()  # what a capture binds was never filled
            return cause
        if not entry.trace.is_random and not captured.agrees_with(function, list(entry.trace.outer.values())):
            self.enabled = False
            return "its first replay differed from an eager pass"
        entry.captured = captured
        return None

    def _refuse(self, entry: _Entry, reason: str | None) -> None:
        if reason:
            entry.refused = True
            entry.captured = None
        if reason and not self.notice:
            self.notice = f"The model runs without a CUDA graph, which is slower: {reason.rstrip('.')}."
            log.info("%s", self.notice)


class _Captured:
    """One graph for a function, and one for its gradients if it has any."""

    def __init__(
        self,
        graphs: Graphs,
        function: Function,
        inputs: Batch,
        learnt: Sequence[Tensor],
        dependencies: Dependencies,
    ) -> None:
        self.lock = graphs.lock
        self.learnt = learnt
        self.dependencies = dependencies
        self.inputs = {name: tensor.clone() for name, tensor in inputs.items()}
        self.forward, outputs = graphs.record(lambda: function(self.inputs))
        self.outputs = {name: each.detach() for name, each in outputs.items()}
        self.given = _ones(outputs, dependencies)
        if dependencies:
            self.backward, self.gradients = graphs.record(
                lambda: _gradients(outputs, self.given, learnt), self.forward
            )

    def __call__(self, inputs: Batch) -> Batch:
        for name, tensor in inputs.items():
            self.inputs[name].copy_(tensor)
        with self.lock:
            self.forward.replay()
        outputs = {
            name: each if name in self.dependencies else each.clone() for name, each in self.outputs.items()
        }
        return joined(outputs, self.dependencies, self.learnt, self._differentiate)

    def agrees_with(self, function: Function, outer: list[Any]) -> bool:
        """Runs both from the same `outer` memory, such as the weights, and leaves that as it was."""
        before = [memory.clone() for memory in outer]
        results = []
        for run in (function, self):
            outputs = run(self.inputs)
            gradients = _gradients(outputs, _ones(outputs, self.dependencies), self.learnt)
            found = [_comparable([each]) for each in outputs.values()]
            # As one vector: a gradient that should be 0, as of a bias before a softmax, is only noise.
            if gradients := [each for each in gradients if each is not None]:
                found.append(_comparable(gradients))
            results.append(found)
            for memory, content in zip(outer, before, strict=True):
                memory.copy_(content)
        return all((a - b).norm() <= TOLERANCE * a.norm() + 1e-6 for a, b in zip(*results, strict=True))

    def _differentiate(self, used: Batch) -> list[Tensor | None]:
        for name, given in self.given.items():
            given.copy_(used[name]) if name in used else given.zero_()
        with self.lock:
            self.backward.replay()
        return [each if each is None else each.detach() for each in self.gradients]


def _comparable(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([each.detach().float().flatten() for each in tensors]).nan_to_num(0, 0, 0)


def _ones(outputs: Batch, dependencies: Dependencies) -> Batch:
    return {name: torch.ones_like(outputs[name]) for name in dependencies}


def _gradients(
    outputs: Batch, given: Batch, learnt: Sequence[Tensor], **options: bool
) -> Sequence[Tensor | None]:
    if not given:
        return ()
    live = [outputs[name] for name in given]
    return torch.autograd.grad(live, learnt, list(given.values()), allow_unused=True, **options)

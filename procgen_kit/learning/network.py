"""Runs a user's model fast: on the right device, in the right type, and on every core."""

import copy
import logging
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from procgen_kit.learning import contract
from procgen_kit.learning.graphs import Graphs
from procgen_kit.learning.joining import Dependencies, dependencies_of, joined
from procgen_kit.learning.onednn import OneDnnLayout, Prepared
from procgen_kit.learning.tensors import CPU, Batch, to_device, to_tensor, use_threads
from procgen_kit.system.threads import Threads, Watchdog

log = logging.getLogger(__name__)
Weights = dict[str, np.ndarray]
CACHE_BYTES = 16 * 2**20
GPU_CHUNK_SIZE = 2048
MIN_FRAMES_PER_LANE = 8


@dataclass
class Compute:
    """Where and how a job's models run.

    On a CPU, torch's own threads split each small convolution and mostly wait for each other. Here
    each of several threads ("lanes") takes whole chunks of the data instead, with one torch thread.
    """

    device: torch.device = CPU
    precision: str = "float32"
    compiled: bool = False
    graphs: Graphs = field(default_factory=Graphs)
    watchdog: Watchdog = field(default_factory=Watchdog)
    chunk_size: int | None = None
    learners: int = 1  # processes that share each batch, and average their gradients
    lanes: Threads = field(default_factory=lambda: Threads(0, Watchdog()))
    onednn: bool = False  # a CPU may keep feature maps in oneDNN's layout
    float32_fallback: bool = False  # a model that fails in 16 bits may run in float32
    has_fallen_back: bool = False  # one does, and the user has been told


class _Backend(NamedTuple):
    """One way to run a model."""

    precision: str
    onednn: bool


class Network:
    """A model, run on rows of steps: `[N, ...]` single ones, or `[B, T, ...]` unrolls."""

    def __init__(self, model: nn.Module, spaces: contract.Spaces, compute: Compute) -> None:
        self.model = model
        self.spaces = spaces
        self.compute = compute
        self.memory_size = contract.memory_size(model)
        self._compiled: Any = torch.compile(model, dynamic=False) if compute.compiled else None
        self._layers = list(model.modules())
        self._dependencies: Dependencies | None = None
        self._lane = threading.local()
        self._prepared: Prepared | None = None
        precisions = [compute.precision]
        if compute.float32_fallback and compute.precision != "float32":
            precisions.append("float32")
        layouts = [True, False] if compute.onednn and not compute.compiled else [False]
        # The fastest comes first.
        self._backends = [_Backend(precision, layout) for precision in precisions for layout in layouts]
        if len(self._backends) > 1:
            with suppress(Exception):  # a fault of the model's own shows in its first real pass
                self._first_that_works(self._rehearse)

    @property
    def precision(self) -> str:
        return self._backends[0].precision

    @classmethod
    def checked(
        cls, model: nn.Module, spaces: contract.Spaces, compute: Compute, threads: int | None = None
    ) -> "Network":
        """Tries the model, and fits the chunks and lanes of `compute` to it.

        With `threads`, it also sets the calling thread's torch threads. A model that draws random
        numbers or updates buffers while it trains gets these in place of lanes, to stay reproducible.
        """
        inputs = contract.example_inputs(model, spaces, compute.device)
        on_cpu = compute.device.type == "cpu"
        cached = min(1024, max(64, CACHE_BYTES // contract.check_outputs(model, inputs, int(spaces[1].n))))
        compute.chunk_size = compute.chunk_size or (cached if on_cpu else GPU_CHUNK_SIZE)
        if threads:
            splits = on_cpu and not compute.compiled and threads > 1 and contract.is_pure(model, inputs)
            compute.lanes = Threads(threads if splits else 0, compute.watchdog, partial(use_threads, 1))
            use_threads(1 if splits else threads)
        return cls(model, spaces, compute)

    def steps(self, data: Batch) -> torch.Size:
        """The shape `[N]` or `[B, T]` of some rows."""
        return data["obs"].shape[: data["obs"].dim() - len(self.spaces[0].shape)]

    def chunks(self, data: Batch, least_frames: int = 1) -> list[slice]:
        """Cuts rows into even chunks of at most `chunk_size` frames, and as many for each lane."""
        steps = self.steps(data)
        lanes = max(1, min(self.compute.lanes.width, steps.numel() // least_frames))
        most = (self.compute.chunk_size or steps.numel()) // steps[1:].numel()
        turns = max(1, math.ceil(steps[0] / lanes / max(1, most)))
        size = max(1, math.ceil(steps[0] / lanes / turns))
        return [slice(start, start + size) for start in range(0, steps[0], size)]

    def __call__(self, data: Batch, training: bool = False, graphed: bool = False) -> Batch:
        """One pass, with gradients if it is `training`. Its outputs have the shape of the rows."""
        steps = self.steps(data)
        compute = self.compute
        compute.watchdog.beat()
        inputs = {"obs": data["obs"].flatten(0, len(steps) - 1)}
        if self.memory_size is not None:
            if missing := [key for key in contract.PAST if key not in data]:
                raise ValueError(
                    f"A recurrent model runs on whole unrolls with their past, and {missing} is missing. "
                    "Pass the batch itself to forward() or fit(), not its frames or its single steps."
                )
            inputs |= {key: data[key] for key in contract.PAST}
        inputs = {key: to_device(tensor, compute.device) for key, tensor in inputs.items()}
        run = partial(self._pass, training=training)
        if graphed and compute.graphs.enabled:
            learnt = self._learnt()
            outputs = compute.graphs.run((self, *map(id, learnt)), run, inputs, self.model, learnt)
        else:
            outputs = run(inputs)
        if len(steps) == 1:
            return outputs
        return {k: v if k == "memory" else v.unflatten(0, steps) for k, v in outputs.items()}

    def infer(self, data: Batch, names: Collection[str] | None = None) -> Batch:
        """The outputs for any number of rows, without gradients. With `names`, others may be left out."""

        def infer(rows: slice) -> Batch:
            outputs = self({key: tensor[rows] for key, tensor in data.items()})
            return {name: output for name, output in outputs.items() if names is None or name in names}

        chunks = self.chunks(data, MIN_FRAMES_PER_LANE)
        if len(chunks) == 1:
            return self(data)
        parts = list(self.compute.lanes.map(infer, chunks))
        return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """For a span without gradients, in which nothing changes the weights: they are prepared once."""
        self._prepared = {}
        try:
            yield
        finally:
            self._prepared = None

    def get_weights(self) -> Weights:
        """One flat array for each data type, so a GPU is waited for once, not once a parameter."""
        return {
            dtype: torch.cat([tensor.reshape(-1) for tensor in group]).cpu().view(torch.uint8).numpy()
            for dtype, group in self._state_by_dtype().items()
        }

    def set_weights(self, weights: Weights) -> None:
        for dtype, group in self._state_by_dtype().items():
            flat = to_tensor(weights[dtype], device=self.compute.device).view(group[0].dtype)
            for tensor, part in zip(group, flat.split([t.numel() for t in group]), strict=True):
                tensor.copy_(part.view(tensor.shape))

    def copy_weights(self, source: "Network") -> None:
        """From device to device."""
        given = source._state_by_dtype()
        for dtype, group in self._state_by_dtype().items():
            torch._foreach_copy_(group, given[dtype])

    def _pass(self, inputs: Batch, training: bool) -> Batch:
        model = self.model_of_this_thread()
        if model.training != training:
            contract.set_mode(model, training)
        with torch.set_grad_enabled(training):
            compiles = training and self._compiled is not None and not inputs["obs"].requires_grad
            call = self._call_compiled if compiles else partial(contract.call, model)
            outputs = self._first_that_works(lambda backend: self._call(call, inputs, backend)[0])
        if "values" not in outputs:
            outputs["values"] = outputs["logits"].new_zeros(len(outputs["logits"]))
        return outputs if training else {k: v.detach() if v.requires_grad else v for k, v in outputs.items()}

    def _call(
        self, call: Callable[[Batch], Batch], inputs: Batch, backend: _Backend
    ) -> tuple[Batch, OneDnnLayout | None]:
        if backend.onednn and any(layer._forward_hooks or layer._forward_pre_hooks for layer in self._layers):
            raise RuntimeError("a hook might keep a tensor that nothing else can read")
        mixed = backend.precision != "float32"
        layout = OneDnnLayout(self._prepared) if backend.onednn else None
        dtype = getattr(torch, backend.precision) if mixed else None
        # Autocast's cache of cast weights would go stale in a graph.
        with torch.autocast(self.compute.device.type, dtype, mixed, False), layout or nullcontext():
            outputs = call(inputs)
        outputs = layout.finish(outputs) if layout else outputs
        return {k: v.float() if v.is_floating_point() else v for k, v in outputs.items()}, layout

    def _first_that_works(self, work: Callable[[_Backend], Any]) -> Any:
        """Gives up a faster way to run the model only if a slower one succeeds where it failed."""
        backends = self._backends
        cause = ""
        for index, backend in enumerate(backends):
            try:
                result = work(backend)
            except Exception as error:
                if backend == backends[-1]:
                    raise
                cause = cause if backend.onednn else str(error).strip().partition("\n")[0]
                continue
            if backend.precision != self.precision and not self.compute.has_fallen_back:
                self.compute.has_fallen_back = True
                log.info("The model cannot run in %s, so it runs in float32: %s", self.precision, cause)
            if index:
                self._backends = backends[index:]
            return result

    def _rehearse(self, backend: _Backend) -> None:
        """Forward and backward, in the mode that changes no statistic."""
        inputs = contract.example_inputs(self.model, self.spaces, self.compute.device)
        with torch.enable_grad():
            outputs, layout = self._call(partial(contract.call, self.model.eval()), inputs, backend)
            if live := [output.sum() for output in outputs.values() if output.requires_grad]:
                torch.autograd.grad(live, self._learnt(), allow_unused=True)
        kept = [
            value for layer in self._layers for value in vars(layer).values() if isinstance(value, Tensor)
        ]
        if layout and (not layout.pays or any(tensor.is_mkldnn for tensor in kept)):
            raise RuntimeError("oneDNN's layout would be slower, or would get out of the model")

    def _learnt(self) -> list[Tensor]:
        return [parameter for parameter in self.model.parameters() if parameter.requires_grad]

    def _call_compiled(self, inputs: Batch) -> Batch:
        if self._dependencies is None or self.compute.graphs.tracing:
            self._dependencies = dependencies_of(outputs := contract.call(self.model, inputs))
            return outputs
        from torch._functorch import config

        try:
            # By default, the backward pass of float32 heads would be compiled under autocast.
            with config.patch(backward_pass_autocast="off"):
                outputs = contract.call(self._compiled, inputs)
                learnt = self._learnt()
        except torch._dynamo.exc.TorchDynamoException as error:
            outputs = contract.call(self.model, inputs)  # a fault of the model's own is raised from here
            log.info("The model runs without torch.compile: %s", str(error).strip().partition("\n")[0])
            self._compiled = None
            return outputs

        def backward(used: Batch) -> tuple[Tensor, ...]:
            return torch.autograd.grad(
                [outputs[name] for name in used], learnt, list(used.values()), allow_unused=True
            )

        return joined(outputs, self._dependencies, learnt, backward)

    def model_of_this_thread(self) -> nn.Module:
        """A lane has its own copy of the module objects, and all share the parameters."""
        if not self.compute.lanes.inside:
            return self.model
        if not hasattr(self._lane, "model"):
            shared = {id(tensor): tensor for tensor in (*self.model.parameters(), *self.model.buffers())}
            self._lane.model = copy.deepcopy(self.model, shared)
        model: nn.Module = self._lane.model
        return model

    def _state_by_dtype(self) -> dict[str, list[Tensor]]:
        groups = defaultdict(list)
        for tensor in self.model.state_dict().values():
            groups[str(tensor.dtype)].append(tensor)
        return groups

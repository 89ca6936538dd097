"""Runs a user's model fast: on the right device, in the right type, and on every core."""

import copy
import logging
import math
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from procgen_kit.learning import contract
from procgen_kit.learning.graphs import Graphs
from procgen_kit.learning.tensors import CPU, Batch, to_device, to_tensor, use_threads
from procgen_kit.system.threads import Pulse, Threads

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
    pulse: Pulse = field(default_factory=Pulse)
    chunk_size: int | None = None
    learners: int = 1  # processes that share each batch, and average their gradients
    lanes: Threads = field(default_factory=lambda: Threads(0, Pulse()))


class Network:
    """A model, run on rows of steps: `[N, ...]` single ones, or `[B, T, ...]` unrolls."""

    def __init__(self, model: nn.Module, spaces: contract.Spaces, compute: Compute) -> None:
        self.model, self.spaces, self.compute = model, spaces, compute
        self.memory_size = contract.memory_size(model)
        self._compiled: Any = torch.compile(model, dynamic=False) if compute.compiled else None
        self._lane = threading.local()

    @classmethod
    def checked(
        cls, model: nn.Module, spaces: contract.Spaces, compute: Compute, threads: int | None = None
    ) -> "Network":
        """Tries the model, and fits the chunks and lanes of `compute` to it.

        With `threads`, it also sets the calling thread's torch threads. A model that draws random
        numbers or updates buffers while it trains gets these in place of lanes, to stay reproducible.
        """
        inputs, on_cpu = contract.example_inputs(model, spaces, compute.device), compute.device.type == "cpu"
        cached = min(1024, max(64, CACHE_BYTES // contract.check_outputs(model, inputs, int(spaces[1].n))))
        compute.chunk_size = compute.chunk_size or (cached if on_cpu else GPU_CHUNK_SIZE)
        if threads:
            splits = on_cpu and not compute.compiled and threads > 1 and contract.is_pure(model, inputs)
            compute.lanes = Threads(threads * splits, compute.pulse, partial(use_threads, 1))
            use_threads(1 if splits else threads)
        return cls(model, spaces, compute)

    def steps(self, data: Batch) -> torch.Size:
        """The shape `[N]` or `[B, T]` of some rows."""
        return data["obs"].shape[: data["obs"].dim() - len(self.spaces[0].shape)]

    def chunks(self, data: Batch, least_frames: int = 1) -> list[slice]:
        """Cuts rows into chunks of at most `chunk_size` frames, enough of them for every lane."""
        steps = self.steps(data)
        lanes = max(1, min(self.compute.lanes.width, steps.numel() // least_frames))
        most = (self.compute.chunk_size or steps.numel()) // steps[1:].numel()
        size = max(1, min(most, math.ceil(steps[0] / lanes)))
        return [slice(start, start + size) for start in range(0, steps[0], size)]

    def __call__(self, data: Batch, training: bool = False, graphed: bool = False) -> Batch:
        """One pass, with gradients if it is `training`. Its outputs have the shape of the rows."""
        steps, compute = self.steps(data), self.compute
        compute.pulse.beat()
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
            learnt = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
            outputs = compute.graphs.run((self, *map(id, learnt)), run, inputs, learnt)
        else:
            outputs = run(inputs)
        if len(steps) == 1:
            return outputs
        return {k: v if k == "memory" else v.unflatten(0, steps) for k, v in outputs.items()}

    def infer(self, data: Batch) -> Batch:
        """The outputs for any number of rows, without gradients."""
        chunks = self.chunks(data, MIN_FRAMES_PER_LANE)
        if len(chunks) == 1:
            return self(data)
        parts = list(self.compute.lanes.map(lambda rows: self({k: v[rows] for k, v in data.items()}), chunks))
        return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}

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
        model, compute = self._model_of_this_thread(), self.compute
        if model.training != training:
            model.train(training)
        mixed = compute.precision != "float32"
        dtype = getattr(torch, compute.precision) if mixed else None
        # Autocast's cache of cast weights would go stale in a graph.
        with torch.set_grad_enabled(training), torch.autocast(compute.device.type, dtype, mixed, False):
            compiles = training and self._compiled is not None and not compute.graphs.tracing
            outputs = self._call_compiled(inputs) if compiles else contract.call(model, inputs)
            outputs = {k: v.float() if v.is_floating_point() else v for k, v in outputs.items()}
        if "values" not in outputs:
            outputs["values"] = outputs["logits"].new_zeros(len(outputs["logits"]))
        return outputs if training else {k: v.detach() if v.requires_grad else v for k, v in outputs.items()}

    def _call_compiled(self, inputs: Batch) -> Batch:
        try:
            return contract.call(self._compiled, inputs)
        except torch._dynamo.exc.TorchDynamoException as error:
            outputs = contract.call(self.model, inputs)  # a fault of the model's own is raised from here
            log.info("The model runs without torch.compile: %s", str(error).strip().partition("\n")[0])
            self._compiled = None
            return outputs

    def _model_of_this_thread(self) -> nn.Module:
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

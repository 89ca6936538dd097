"""Runs a user's model fast: on the right device, in the right layout, on every core."""

import copy
import ctypes
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from procgen_kit.errors import Failed
from procgen_kit.learning.config import Precision
from procgen_kit.learning.tensors import CPU, to_tensor

Item = TypeVar("Item")
Result = TypeVar("Result")
Weights = dict[str, np.ndarray]


class Network:
    """A model, and the threads ("lanes") that run it.

    On a CPU, torch's own threads split each small convolution and mostly wait for each other.
    Here each lane takes whole chunks of the data instead, with one torch thread. A lane has its own
    copy of the module objects, and all share the parameters. A model that draws random numbers or
    updates buffers while it trains gets one lane and torch's threads, so it stays reproducible.
    """

    def __init__(
        self,
        model: nn.Module,
        example: np.ndarray,
        num_actions: int,
        device: torch.device = CPU,
        threads: int = 1,
        precision: Precision = "float32",
        compiled: bool = False,
    ) -> None:
        _keep_freed_memory()
        torch.set_num_threads(1)
        self.device, self.precision = device, precision
        self.model = model.to(device).eval()
        frames = to_tensor(np.stack([example, example]), device=device)
        outputs, self.activation_bytes = _probe(model, frames.clone())
        _check_outputs(model, outputs, num_actions)
        for weight in model.parameters():
            if weight.dim() == 4:
                weight.data = weight.data.contiguous(memory_format=torch.channels_last)
        if device.type == "cuda":
            torch.backends.cudnn.benchmark = True

        splits = device.type == "cpu" and not compiled and threads > 1 and _is_pure(model, frames)
        self.lanes = threads if splits else 1
        torch.set_num_threads(1 if splits else threads)
        self._call: Callable[[Tensor], Any] = torch.compile(model) if compiled else model
        self._lane = threading.local()
        self._pool = ThreadPoolExecutor(threads, "lane", self._start_lane) if splits else None

    def __call__(self, obs: Tensor, training: bool = False) -> tuple[Tensor, Tensor]:
        """Float32 logits and values. The model may overwrite `obs`, so pass a copy."""
        model = getattr(self._lane, "model", self.model)
        if model.training != training:
            model.train(training)
        mixed = self.precision != "float32"
        dtype = getattr(torch, self.precision) if mixed else None
        with torch.set_grad_enabled(training), torch.autocast(self.device.type, dtype, mixed):
            logits, values = (self._call if model is self.model else model)(obs)
        return logits.float(), values.float()

    def infer(self, obs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Logits and values for frames that stay the caller's, with one wait for the device."""
        frames = to_tensor(obs, device=self.device)
        shared = frames.data_ptr() == obs.ctypes.data
        logits, values = self(frames.clone() if shared else frames)
        both = torch.cat([logits, values[:, None]], dim=1).detach().cpu().numpy()
        return both[:, :-1], both[:, -1]

    def map(self, work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Spreads work over the lanes, and yields the results in the items' order."""
        if self._pool is None:
            yield from map(work, items)
            return
        futures = deque(self._pool.submit(work, item) for item in items)
        try:
            while futures:
                if futures[0].exception():
                    wait([future for future in futures if not future.cancel()])
                yield futures.popleft().result()
        finally:
            for future in futures:
                future.cancel()

    def get_weights(self) -> Weights:
        """One flat array for each data type, so a GPU is waited for once, not once a parameter."""
        return {
            dtype: torch.cat([tensor.reshape(-1) for tensor in group]).cpu().view(torch.uint8).numpy()
            for dtype, group in self._state_by_dtype().items()
        }

    def set_weights(self, weights: Weights) -> None:
        for dtype, group in self._state_by_dtype().items():
            flat = to_tensor(weights[dtype], device=self.device).view(group[0].dtype)
            for tensor, part in zip(group, flat.split([t.numel() for t in group]), strict=True):
                tensor.copy_(part.view(tensor.shape))

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(wait=False, cancel_futures=True)

    def _state_by_dtype(self) -> dict[str, list[Tensor]]:
        groups = defaultdict(list)
        for tensor in self.model.state_dict().values():
            groups[str(tensor.dtype)].append(tensor)
        return groups

    def _start_lane(self) -> None:
        torch.set_num_threads(1)
        shared = {id(tensor): tensor for tensor in (*self.model.parameters(), *self.model.buffers())}
        self._lane.model = copy.deepcopy(self.model, shared)


def sample_actions(logits: np.ndarray, rng: np.random.Generator, temperature: float = 1) -> np.ndarray:
    """Draws from softmax(logits / temperature), by the Gumbel-max trick."""
    actions: np.ndarray = (logits + temperature * rng.gumbel(size=logits.shape)).argmax(axis=1)
    return actions


def _probe(model: nn.Module, frames: Tensor) -> tuple[Any, int]:
    """The model's outputs, and the bytes that one frame and its layers' outputs take."""
    sizes = [frames.nbytes]

    def note(layer: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and not any(True for _ in layer.children()):
            sizes.append(output.nbytes)

    with torch.no_grad(), nn.modules.module.register_module_forward_hook(note):
        return model(frames), sum(sizes) // len(frames)


def _check_outputs(model: nn.Module, outputs: Any, num_actions: int) -> None:
    parts = outputs if isinstance(outputs, tuple | list) else [outputs]
    shapes = [list(part.shape) if isinstance(part, Tensor) else type(part).__name__ for part in parts]
    if shapes != [[2, num_actions], [2]]:
        raise Failed(
            f"{type(model).__module__}: for 2 frames, forward() must return (logits, values) of "
            f"shapes [2, {num_actions}] and [2], and it returned {shapes}. Size the policy head by "
            "action_space.n, and call .squeeze(-1) on the values."
        )


def _is_pure(model: nn.Module, frames: Tensor) -> bool:
    """Whether a training pass leaves the buffers and the random state as they were."""
    try:
        trial = copy.deepcopy(model).train()
    except (TypeError, RuntimeError):  # it holds a lock or a graph, so lanes could not copy it
        return False
    before = [torch.get_rng_state(), *model.buffers()]
    with torch.no_grad():
        trial(frames)
    return all(map(torch.equal, before, [torch.get_rng_state(), *trial.buffers()]))


def _keep_freed_memory() -> None:
    """Stops glibc from handing each activation back to the kernel, only to fault it in again."""
    trim_threshold, top_pad, mmap_threshold = -1, -2, -3
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 1 << 30)
        mallopt(top_pad, 64 << 20)

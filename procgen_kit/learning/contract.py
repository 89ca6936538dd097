"""What a model takes and gives, and what the kit finds out by trying it."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from procgen_kit.config.keys import ModelConfig
from procgen_kit.learning.tensors import Batch, to_tensor
from procgen_kit.system.errors import Failed
from procgen_kit.system.project import import_target, model_target

Spaces = tuple[Any, Any]  # of one env's observations and actions
PAST = ("memory", "starts", "prev_actions", "prev_rewards")  # what a recurrent model gets beside frames


def build_model(
    config: ModelConfig, spaces: Spaces, device: torch.device, load: Callable[[str], Any] = import_target
) -> nn.Module:
    return place(load(model_target(config.custom_model))(*spaces, **config.arguments), device)


def place(module: nn.Module, device: torch.device) -> nn.Module:
    for weight in module.to(device).parameters():
        if weight.dim() == 4:
            weight.data = weight.data.contiguous(memory_format=torch.channels_last)
    return module.eval()


def memory_size(model: nn.Module) -> int | None:
    """The numbers that a recurrent model keeps for each env, or None for any other model."""
    takes_past = "past" in inspect.signature(model.forward).parameters
    return getattr(model, "memory_size", None) if takes_past else None


def call(model: Any, inputs: Batch) -> Batch:
    """The model's outputs by name. It gets its own copy of the frames, and may overwrite them."""
    past = [{key: inputs[key] for key in PAST}] if "memory" in inputs else []
    outputs = model(inputs["obs"].clone(), *past)
    if isinstance(outputs, dict):
        return outputs
    is_pair = isinstance(outputs, tuple | list) and len(outputs) == 2
    if not is_pair:
        return {"no pair and no dict": outputs}
    return {"logits": outputs[0], "values": outputs[1]}


def freeze_statistics(layer: nn.Module) -> None:
    """Keeps a layer, such as a batch norm, in evaluation mode also while its model trains."""
    vars(layer)["_is_frozen"] = True


def set_mode(model: nn.Module, training: bool) -> nn.Module:
    model.train(training)
    for layer in model.modules():
        if vars(layer).get("_is_frozen"):
            layer.training = False
    return model


def no_past(count: int, size: int, device: torch.device) -> Batch:
    """The past of `count` envs at the first step of their episodes."""
    return {
        "memory": torch.zeros(count, size, device=device),
        "starts": torch.ones(count, 1, dtype=torch.bool, device=device),
        "prev_actions": torch.zeros(count, 1, dtype=torch.int64, device=device),
        "prev_rewards": torch.zeros(count, 1, device=device),
    }


def example_inputs(model: nn.Module, spaces: Spaces, device: torch.device) -> Batch:
    frames = to_tensor(np.zeros((2, *spaces[0].shape), spaces[0].dtype), device=device)
    size = memory_size(model)
    return {"obs": frames, **({} if size is None else no_past(2, size, device))}


def check_outputs(model: nn.Module, inputs: Batch, num_actions: int) -> int:
    """Returns the bytes that one frame and its layers' outputs take."""
    with torch.no_grad(), _layer_outputs(model) as layers:
        outputs = call(model, inputs)
    shapes = {k: list(v.shape) if isinstance(v, Tensor) else type(v).__name__ for k, v in outputs.items()}
    wanted: dict[str, Any] = {key: [2, *shape[1:]] for key, shape in shapes.items()}
    wanted |= {"logits": [2, num_actions]} | ({"values": [2]} if "values" in shapes else {})
    wanted |= {"memory": list(inputs["memory"].shape)} if "memory" in inputs else {}
    if shapes != wanted:
        memory = (
            f' A recurrent model adds "memory", of shape {wanted["memory"]}.' if "memory" in inputs else ""
        )
        raise Failed(
            f"{type(model).__module__}: for 2 frames, forward() must return (logits, values) of shapes "
            f"[2, {num_actions}] and [2], or a dict of these and other tensors with a row for each frame."
            f"{memory} It returned {shapes}. Size the policy head by action_space.n, and call "
            ".squeeze(-1) on the values."
        )
    return (inputs["obs"].nbytes + sum(output.nbytes for _, output, _ in layers)) // 2


def is_pure(model: nn.Module, inputs: Batch) -> bool:
    """Whether a training pass leaves the buffers and the random state as they were."""
    try:
        trial = set_mode(copy.deepcopy(model), training=True)
    except (TypeError, RuntimeError):  # it holds a lock or a graph, so lanes could not copy it
        return False
    before = [torch.get_rng_state(), *model.buffers()]
    with torch.no_grad():
        call(trial, inputs)
    return all(map(torch.equal, before, [torch.get_rng_state(), *trial.buffers()]))


def head_parameters(model: nn.Module, inputs: Batch, only: str | None = None) -> set[Tensor]:
    """The weights of the output layers: those that an output reaches through no other weight matrix."""
    with torch.enable_grad(), _layer_outputs(model.eval()) as layers:
        outputs = call(model, inputs)
    matrices = {node: layer for layer, _, node in layers if any(p.dim() > 1 for p in layer.parameters())}
    heads: set[Any] = set()
    names = [only] if only else outputs.keys() - {"memory", *getattr(model, "inner_outputs", ())}
    for node in autograd_nodes((outputs[name] for name in names), stop=matrices):
        heads.update(matrices[node].parameters() if node in matrices else [getattr(node, "variable", None)])
    return heads


def autograd_nodes(outputs: Iterable[Tensor], stop: Any = ()) -> set[Any]:
    """The operations behind some outputs, as far back as those in `stop`. A parameter's has `variable`."""
    found = set()
    todo = [output.grad_fn for output in outputs]
    while todo:
        if (node := todo.pop()) is not None and node not in found:
            found.add(node)
            todo += [] if node in stop else [before for before, _ in node.next_functions]
    return found


@contextmanager
def _layer_outputs(model: nn.Module) -> Iterator[list[tuple[nn.Module, Tensor, Any]]]:
    """Collects each innermost layer that runs, with its output and the operation that made it."""
    layers = []

    def note(layer: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            layers.append((layer, output, output.grad_fn))

    with ExitStack() as hooks:
        for layer in model.modules():
            if not any(True for _ in layer.children()) and not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_hook(note))
        yield layers

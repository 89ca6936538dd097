"""Starts a model from another run's weights, and freezes some of its own."""

import logging

from torch import Tensor, nn

from procgen_kit.learning import contract
from procgen_kit.runs.checkpoint import Tensors
from procgen_kit.system.errors import Refused, suggest
from procgen_kit.training.plan import Plan

log = logging.getLogger(__name__)


def start_from(source: Tensors, model: nn.Module, plan: Plan) -> None:
    own = model.state_dict()
    given = dict(source.model)
    left_out = {
        key: f"{_shape(given.get(key))} there, {_shape(own.get(key))} here"
        for key in own | given
        if _shape(given.get(key)) != _shape(own.get(key))
    }
    theirs = source.actions
    ours = plan.experiment.game_actions(int(plan.spaces[1].n))
    if theirs and ours and theirs != ours:
        shared = [action for action in ours if action in theirs]
        for key in _tied_to_actions(model, plan) & given.keys():
            rows = [(len(actions), *own[key].shape[1:]) for actions in (theirs, ours)]
            if [given[key].shape, own[key].shape] == rows and key.startswith("policy."):
                carried = own[key].to("cpu", copy=True)
                carried[list(map(ours.index, shared))] = given[key][list(map(theirs.index, shared))]
                given[key] = carried
                said = f"{len(shared)} of its {len(ours)} actions can be carried over by their meaning"
                left_out[key] = f"{left_out[key]}; {said}" if key in left_out else said
            else:
                del given[key]
                left_out.setdefault(key, "its actions mean others there")
    listed = "".join(f"\n  {key}: {reason}" for key, reason in left_out.items())
    if left_out and plan.experiment.config.initial_weights_strict:
        raise Refused(
            f"config.initial_weights: the weights in {source.path} do not fit this model:{listed}\n"
            "Use that run's model and wrappers, or set `initial_weights_strict: false` to load what fits."
        )
    fitting = {key: tensor for key, tensor in given.items() if _shape(tensor) == _shape(own.get(key))}
    if own and not fitting:
        raise Refused(
            f"config.initial_weights: none of the weights in {source.path} fits this model:{listed}"
        )
    model.load_state_dict(fitting, strict=False)
    if left_out:
        log.info("The weights in %s are loaded, apart from these:%s", source.path, listed)


def freeze(model: nn.Module, prefixes: list[str]) -> None:
    weights = dict(model.named_parameters())
    for prefix in prefixes:
        if not any(name.startswith(prefix) for name in weights):
            layers = dict.fromkeys(name.rpartition(".")[0] or name for name in weights)
            raise Refused(
                f"config.freeze: no parameter's name begins with `{prefix}`. {suggest(prefix, layers)}"
            )
    frozen = [name for name in weights if name.startswith(tuple(prefixes))]
    if frozen and len(frozen) == len(weights):
        raise Refused("config.freeze: it names every parameter, so nothing would learn. Leave some out.")
    for name in frozen:
        weights[name].requires_grad_(False)
    for name, layer in model.named_modules():
        has_statistics = any(True for _ in layer.buffers(recurse=False))
        if has_statistics and f"{name}.".startswith(tuple(prefixes)):
            contract.freeze_statistics(layer)
    if frozen:
        log.info("These do not learn: %s.", ", ".join(frozen))


def _tied_to_actions(model: nn.Module, plan: Plan) -> set[str]:
    """The layer that gives the logits, and that by which a shipped LSTM sees the last action."""
    head = contract.head_parameters(model, contract.example_inputs(model, plan.spaces, plan.device), "logits")
    names = {name for name, weight in model.named_parameters() if weight in head}
    return names | ({"lstm.weight_ih"} if getattr(model, "lstm_sees_past", False) else set())


def _shape(tensor: Tensor | None) -> list[int] | str:
    return "missing" if tensor is None else list(tensor.shape)

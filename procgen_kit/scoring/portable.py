"""Writes a policy as one ONNX file, with its wrappers, its memory and the game's own actions."""

import json
import logging
import math
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from procgen_kit.config.games import FRAME_SHAPE, NUM_ACTIONS
from procgen_kit.config.names import WRAPPERS
from procgen_kit.learning import contract
from procgen_kit.scoring.outside import CARRIED, GAME_KEY
from procgen_kit.scoring.policy import Policy
from procgen_kit.system import project
from procgen_kit.system.errors import Refused
from procgen_kit.system.files import check_writable, write_for_user


class GameStep(nn.Module):
    """From one frame of the game to logits over its 15 actions. All that must be kept is in one `state`."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.model = policy.model.cpu()
        self.rule = policy.rule
        self.config = policy.experiment.config
        self.wrappers = [pair for entry in self.config.wrappers for pair in entry.items()]
        self.memory_size = policy.network.memory_size
        self.actions = torch.tensor(policy.trained.game_actions(int(policy.network.spaces[1].n)))
        self.is_stateful = self.memory_size is not None or any(
            name != "merge_actions" for name, _ in self.wrappers
        )

    def forward(self, frames: Tensor, *carried: Tensor) -> tuple[Tensor, ...]:
        if not carried:
            outputs = contract.call(self.model, {"obs": frames})
            return self._over_all_actions(outputs), self._values(outputs)
        state, starts, prev_actions, prev_rewards = carried
        kept: list[Tensor] = []
        fresh = starts[:, None]

        def recall(size: int) -> Tensor:
            """The next part of the state. Its new value must then be appended to `kept`."""
            used = sum(part.shape[1] for part in kept)
            return torch.where(fresh, 0, state[:, used : used + size])

        # A wrapper outside action_repeat, and the model, work only on the frames on which the policy decides.
        decides = torch.ones_like(fresh)
        rewards = torch.where(fresh, 0, prev_rewards[:, None])
        obs = frames.float()
        for name, options in self.wrappers:
            if name == "action_repeat":
                waiting, earned = recall(2).split(1, 1)
                rewards = earned + rewards
                is_due = decides & (waiting == 0)
                waiting = torch.where(is_due, options.get("repeats", 2) - 1, waiting - decides.float())
                kept.append(torch.cat([waiting, torch.where(is_due, 0, rewards)], 1))
                decides = is_due
                rewards = torch.where(is_due, rewards, 0)
            elif name != "merge_actions":
                count = options.get("frames", 4) if name == "frame_stack" else 2
                now = obs.flatten(1)
                history = [
                    torch.where(fresh, now, each) for each in recall(now.shape[1] * count).chunk(count, 1)
                ]
                history = [
                    torch.where(decides, new, old)
                    for new, old in zip([*history[1:], now], history, strict=True)
                ]
                kept.append(torch.cat(history, 1))
                parts = [history[index] for index in options.get("keep") or range(count)]
                if name == "frame_difference":
                    parts = [parts[1], ((parts[1] - parts[0] + 256) / 2).floor()]
                obs = torch.cat([part.reshape(obs.shape) for part in parts], -1)
        inputs = {"obs": obs.to(torch.uint8)}
        if self.memory_size is not None:
            own = (prev_actions[:, None] == self.actions).long().argmax(1, keepdim=True)
            inputs |= {"memory": recall(self.memory_size), "starts": fresh, "prev_rewards": rewards}
            inputs["prev_actions"] = torch.where(fresh, 0, own)
        outputs = contract.call(self.model, inputs)
        if self.memory_size is not None:
            kept.append(torch.where(decides, outputs["memory"], inputs["memory"]))
        repeated = torch.where(prev_actions[:, None] == torch.arange(NUM_ACTIONS), 0, -math.inf)
        return (
            torch.where(decides, self._over_all_actions(outputs), repeated),
            self._values(outputs),
            torch.cat(kept, 1),
        )

    def _values(self, outputs: dict[str, Tensor]) -> Tensor:
        return outputs["values"] if "values" in outputs else outputs["logits"][:, 0] * 0

    def _over_all_actions(self, outputs: dict[str, Tensor]) -> Tensor:
        logits = self.rule(outputs, None) if self.rule else outputs["logits"]
        if temperature := self.config.evaluation_temperature:
            logits = logits / temperature
        else:
            logits = torch.where(
                logits.argmax(1, keepdim=True) == torch.arange(logits.shape[1]), 0, -math.inf
            )
        matches = torch.arange(NUM_ACTIONS)[:, None] == self.actions
        return torch.where(matches.any(1), logits[:, matches.long().argmax(1)], -math.inf)


def export_onnx(policy: Policy, target: Path) -> None:
    own = [name for entry in policy.experiment.config.wrappers for name in entry if name not in WRAPPERS]
    if not policy.experiment.games:
        own.append(policy.experiment.env)
    if own:
        raise Refused(
            f"An ONNX file cannot hold {own[0]}, only Procgen and the built-in wrappers. Export to a folder."
        )
    if target.exists():
        raise Refused(f"{target} exists, and nothing is overwritten. Choose a new name.")
    if not find_spec("onnxscript"):
        raise Refused(f"ONNX is not installed. {project.how_to_install('onnx')}")
    check_writable(target, "export")
    step = GameStep(policy).eval()
    inputs = [torch.zeros(2, *FRAME_SHAPE, dtype=torch.uint8)]
    if step.is_stateful:
        rest = [torch.ones(2, dtype=torch.bool), torch.zeros(2, dtype=torch.int64), torch.zeros(2)]
        roomy = torch.zeros(2, 1).expand(2, 2**31 - 1)  # a first call finds how much of it is needed
        inputs += [step(*inputs, roomy, *rest)[2].detach(), *rest]
    envs: Any = {0: torch.export.Dim.DYNAMIC}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            step,
            tuple(inputs),
            input_names=["frames", *CARRIED][: len(inputs)],
            output_names=["logits", "values", "next_state"] if step.is_stateful else ["logits", "values"],
            dynamic_shapes=(envs, (envs,) * len(CARRIED)) if step.is_stateful else (envs,),
            verbose=False,
        )
    assert program
    _forget_sources(program.model)
    game = {
        key: policy.experiment.config.env_config[key]
        for key in ("env_name", "distribution_mode", "num_levels")
    }
    program.model.metadata_props[GAME_KEY] = json.dumps(game)
    write_for_user(target, program.model_proto.SerializeToString())


def _forget_sources(model: Any) -> None:
    """The exporter notes each operator's stack trace, with the paths on the author's machine."""
    for graph in (*model.graphs(), *model.functions.values()):
        graph.metadata_props.clear()
        for node in graph:
            node.metadata_props.clear()
            node.doc_string = None

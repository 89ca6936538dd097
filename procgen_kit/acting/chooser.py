"""Turns frames into actions on the model's device, and keeps a recurrent model's past."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from procgen_kit.config.schema import Experiment
from procgen_kit.learning.contract import no_past
from procgen_kit.learning.network import Network
from procgen_kit.learning.tensors import Batch, to_tensor

Rule = Callable[[Batch, Tensor | None], Tensor]  # an agent's `action_logits`, with its config


def action_rule(experiment: Experiment) -> Rule:
    return partial(experiment.agent_class().action_logits, experiment.config)


class Chooser:
    """It trains if it has no `temperature`, and is scored at that temperature otherwise."""

    def __init__(
        self, network: Network, rule: Rule | None, seed: int, temperature: float | None = None
    ) -> None:
        self.network, self.rule, self.temperature = network, rule, temperature
        self.device, self.rng = network.compute.device, np.random.default_rng(seed)
        self.env_steps = torch.zeros((), device=self.device) if temperature is None else None
        self.past: Batch = {}  # empty unless the model is recurrent

    def reset(self, num_envs: int) -> None:
        if (size := self.network.memory_size) is not None:
            self.past = no_past(num_envs, size, self.device)

    def noise(self, *shape: int) -> Tensor:
        """What makes an argmax a draw from the softmax (the Gumbel-max trick), for any number of steps.

        It comes from the host, so no thread and no graph shares a generator with the learner.
        """
        noise = self.rng.gumbel(size=(*shape, int(self.network.spaces[1].n))).astype(np.float32)
        return to_tensor(noise * (1 if self.temperature is None else self.temperature), device=self.device)

    def look(self, obs: Tensor, noise: Tensor, rows: Tensor | None = None) -> Batch:
        """`actions`, `logits`, `values` and any `memory`, for all envs or some. It changes nothing."""
        inputs = {"obs": obs, **self.past}
        if rows is not None:
            return self._decide({**{key: tensor[rows] for key, tensor in inputs.items()}, "noise": noise})
        self.network.compute.pulse.beat()
        return self.network.compute.graphs.run(self, self._decide, {**inputs, "noise": noise})

    def choose(self, obs: Tensor, noise: Tensor, rows: Tensor | None = None) -> Batch:
        outputs = self.look(obs, noise, rows)
        if self.past:
            where = slice(None) if rows is None else rows
            self.past["memory"][where], self.past["prev_actions"][where, 0] = (
                outputs["memory"],
                outputs["actions"],
            )
        return outputs

    def observe(self, rewards: np.ndarray, ended: np.ndarray) -> None:
        """Takes note of what the chosen actions led to. Nothing is carried into a new episode."""
        if self.past:
            carried = np.where(ended, 0, rewards).astype(np.float32)
            self.past["starts"] = to_tensor(np.array(ended)[:, None], device=self.device)
            self.past["prev_rewards"] = to_tensor(carried[:, None], device=self.device)
            self.past["prev_actions"].masked_fill_(self.past["starts"], 0)

    @torch.no_grad()
    def _decide(self, inputs: Batch) -> Batch:
        outputs = self.network.infer(inputs)
        logits = self.rule(outputs, self.env_steps) if self.rule else outputs["logits"]
        kept: Batch = {key: outputs[key] for key in ("values", "memory") if key in outputs}
        return {"actions": (logits + inputs["noise"]).argmax(-1), "logits": logits, **kept}

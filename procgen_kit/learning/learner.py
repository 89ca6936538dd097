"""An agent as the trainer sees it: a batch goes in, metrics come out, and its state can be saved."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from procgen_kit.config.keys import Config, Schedule
from procgen_kit.learning.agent import Agent
from procgen_kit.learning.averaging import average
from procgen_kit.learning.fitter import Fitter
from procgen_kit.learning.network import Network
from procgen_kit.learning.returns import RewardScale
from procgen_kit.learning.tensors import CPU, Batch, roomy_device
from procgen_kit.system.errors import Failed, Refused


class Learner:
    def __init__(self, agent_class: type[Agent], config: Config, network: Network) -> None:
        self.config, self.network = config, network
        self.fitter = Fitter(config, network)
        self.agent = agent_class(config, self.fitter)
        self.reward_scale = RewardScale(self.fitter.device, network.compute.learners)
        for owned in self._owned().values():
            if isinstance(owned, nn.Module):
                owned.to(self.fitter.device)
            elif isinstance(owned, nn.Parameter):
                owned.data = owned.data.to(self.fitter.device)
        if network.compute.learners > 1:
            self._check_sharing()
            self._align()

    @property
    def scored_model(self) -> nn.Module:
        return self.network.model if self.agent.scored_model is None else self.agent.scored_model

    def learn(self, batch: Batch, env_steps: int, lag: int) -> dict[str, float]:
        config, agent, batch = self.config, self.agent, dict(batch)
        lr = _scheduled(config.lr_schedule, config.lr, env_steps)
        for optimizer in self.fitter.optimizers:
            optimizer.lr.fill_(lr)
        agent.entropy_coeff = _scheduled(config.entropy_coeff_schedule, config.entropy_coeff, env_steps)
        agent.lag = lag
        returns = batch.pop("discounted_returns")
        if config.normalize_rewards:
            batch["rewards"] = self.reward_scale(batch["rewards"], returns)
        agent.update(batch)
        if self.network.compute.learners > 1:
            self._align()
        metrics = self.fitter.read_metrics()
        if not math.isfinite(metrics.get("loss", 0) + metrics.get("grad_norm", 0)):
            broken = ", ".join(f"{k} = {v}" for k, v in metrics.items() if not math.isfinite(v))
            raise Failed(
                f"The loss or its gradient is non-finite ({broken}), and was not applied. "
                "Look for a division by zero or a log of zero in the model and the loss, or lower lr."
            )
        return {**metrics, "lr": lr, "entropy_coeff": agent.entropy_coeff}

    def state_dict(self) -> Batch:
        """All but the scored weights, which a checkpoint keeps in a file of their own."""
        agent, on_gpu = self.agent, self.fitter.device != CPU
        sections = {
            "agent": {k: v for k, v in agent.state.items() if not on_gpu or v.device != CPU},
            "agent-on-host": {k: v for k, v in agent.state.items() if on_gpu and v.device == CPU},
            "trained-model": {} if agent.scored_model is None else self.network.model.state_dict(),
            **{name: optimizer.state_dict() for name, optimizer in self._optimizers().items()},
            **{f"owned/{name}": _tensors_of(owned) for name, owned in self._owned().items()},
        }
        state = {f"{name}/{key}": v for name, section in sections.items() for key, v in section.items()}
        if agent.level_weights is not None:
            state["level_weights"] = agent.level_weights
        return {"reward_sums": self.reward_scale.sums, **state}

    def load_state_dict(self, state: Batch) -> None:
        def below(name: str) -> Batch:
            return {k.removeprefix(f"{name}/"): v for k, v in state.items() if k.startswith(f"{name}/")}

        agent, device = self.agent, self.fitter.device
        self.reward_scale.sums = state["reward_sums"].to(device, copy=True)
        for name, optimizer in self._optimizers().items():
            optimizer.load_state_dict(below(name))
        for name, owned in self._owned().items():
            if saved := below(f"owned/{name}"):
                _restore(owned, saved)
        if trained := below("trained-model"):
            self.network.model.load_state_dict(trained)
        if agent.level_weights is not None and "level_weights" in state:
            agent.level_weights = state["level_weights"].to(agent.level_weights.device, copy=True)
        # An entry goes where the new agent has put it, or else where it was, if there is room.
        places = dict.fromkeys(below("agent-on-host"), CPU) | {k: v.device for k, v in agent.state.items()}
        agent.state = {
            key: tensor.to(places.get(key) or roomy_device(tensor.nbytes, device), copy=True)
            for key, tensor in (below("agent") | below("agent-on-host")).items()
        }

    def _check_sharing(self) -> None:
        if self.agent.level_weights is not None:
            reason = "chooses levels by scores that each learner would keep for itself"
        elif any(isinstance(owned, torch.optim.Optimizer) for owned in self._owned().values()):
            reason = "steps one of torch's optimisers itself, whose gradients would not be averaged"
        else:
            return
        raise Refused(f"config.num_learners: this agent {reason}. Use `num_learners: 1`.")

    def _align(self) -> None:
        """Keeps the learners identical, even if their processors round apart or layers keep statistics."""
        models = [optimizer.network.model for optimizer in self.fitter.optimizers]
        tensors = [tensor for optimizer in self.fitter.optimizers for tensor in optimizer.parameters]
        tensors += [buffer for model in models for buffer in model.buffers() if buffer.is_floating_point()]
        average(list(dict.fromkeys(tensors)), self.network.compute.learners)

    def _optimizers(self) -> dict[str, Any]:
        return {f"optimizer{f'-{i}' if i else ''}": each for i, each in enumerate(self.fitter.optimizers)}

    def _owned(self) -> dict[str, Any]:
        """The agent's attributes that are modules, parameters or torch's optimisers."""
        return {
            name: value
            for name, value in vars(self.agent).items()
            if isinstance(value, nn.Module | nn.Parameter | torch.optim.Optimizer)
            and value is not self.network.model
            and value is not self.agent.scored_model
        }


def has_own_actions(agent_class: type[Agent]) -> bool:
    return agent_class.action_logits is not Agent.action_logits


def _tensors_of(owned: Any) -> Batch:
    if isinstance(owned, Tensor):
        return {"value": owned.detach()}
    if isinstance(owned, nn.Module):
        return owned.state_dict()
    entries = owned.state_dict()["state"].items()
    return {f"{i}.{k}": torch.as_tensor(v) for i, entry in entries for k, v in entry.items() if v is not None}


def _restore(owned: Any, saved: Batch) -> None:
    if isinstance(owned, Tensor):
        owned.detach().copy_(saved["value"])
    elif isinstance(owned, nn.Module):
        owned.load_state_dict(saved)
    else:
        parameters = [parameter for group in owned.param_groups for parameter in group["params"]]
        entries: dict[int, Batch] = {}
        for key, tensor in saved.items():
            index, _, name = key.partition(".")
            like = parameters[int(index)] if tensor.shape == parameters[int(index)].shape else tensor
            entries.setdefault(int(index), {})[name] = torch.empty_like(like).copy_(tensor)
        owned.load_state_dict({**owned.state_dict(), "state": entries})


def _scheduled(points: Schedule | None, constant: float, env_steps: int) -> float:
    if points is None:
        return constant
    steps, values = zip(*points, strict=True)
    return float(np.interp(env_steps, steps, values))

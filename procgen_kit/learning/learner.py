"""Makes an agent learn: it follows the schedules, prepares each batch's rewards, and checks the update."""

import logging
import math
from functools import partial

import torch
from torch import nn

from procgen_kit.config.keys import Config
from procgen_kit.config.schedules import scheduled_rates
from procgen_kit.config.schema import Stop
from procgen_kit.learning import saving
from procgen_kit.learning.agent import Agent, Progress
from procgen_kit.learning.averaging import average
from procgen_kit.learning.fitting import Fitter
from procgen_kit.learning.network import Network
from procgen_kit.learning.optimizer import Optimizer
from procgen_kit.learning.rewards import RewardScale
from procgen_kit.learning.tensors import CPU, Batch, roomy_device
from procgen_kit.system.errors import Failed, Refused

log = logging.getLogger(__name__)


class Learner:
    def __init__(
        self,
        agent_class: type[Agent],
        config: Config,
        network: Network,
        games: int = 1,
        budget: int = Stop.timesteps_total,
    ) -> None:
        self.config = config
        self.network = network
        self.budget = budget
        self.device = network.compute.device
        config.model.has_memory = network.memory_size is not None
        if config.model.has_memory and (conflicts := config.conflicts()):
            raise Refused("\n".join(f"config.{key}: {problem}. {fix}" for key, problem, fix in conflicts))
        self.reward_scale = RewardScale(self.device, network.compute.learners, games)
        self.fitter = Fitter(config, network)
        self.agent = agent_class(config, self.fitter)
        self._attributes = saving.PlainAttributes(self.agent)
        self._adopt()

    def learn(
        self, batch: Batch, env_steps: int, lag: int, updates: int = 0, time_share: float = 0
    ) -> dict[str, float]:
        """One update. `time_share` is how much of the run's time limit is spent."""
        lr, entropy_coeff = scheduled_rates(self.config, self.budget, env_steps, time_share)
        for optimizer in self.fitter.optimizers:
            optimizer.lr.fill_(lr)
        self.agent._begin_update(Progress(env_steps, updates), lag, entropy_coeff)
        self.agent.update(self._with_final_rewards(batch))
        self._align()
        metrics = self.fitter.metrics.read()
        _check_finite(metrics)
        return {**metrics, "lr": metrics.get("lr", lr), "entropy_coeff": self.agent.entropy_coeff}

    @property
    def scored_model(self) -> nn.Module:
        return self.network.model if self.agent.scored_model is None else self.agent.scored_model

    def state_dict(self) -> Batch:
        """All but the scored weights, which a checkpoint keeps in a file of their own."""
        agent = self.agent
        on_gpu = self.device != CPU
        sections = {
            "agent": {k: v for k, v in agent.state.items() if not on_gpu or v.device != CPU},
            "agent-on-host": {k: v for k, v in agent.state.items() if on_gpu and v.device == CPU},
            "attributes": self._attributes.tensors(),
            "trained-model": {} if agent.scored_model is None else self.network.model.state_dict(),
            **{name: optimizer.state_dict() for name, optimizer in self._named_optimizers().items()},
            **{
                f"owned/{name}": saving.tensors_of(name, each)
                for name, each in saving.owned_by(agent).items()
            },
        }
        state = {f"{name}/{key}": v for name, section in sections.items() for key, v in section.items()}
        if agent.level_weights is not None:
            state["level_weights"] = agent.level_weights
        return {"reward_sums": self.reward_scale.sums, **state}

    def load_state_dict(self, state: Batch) -> None:
        below = partial(saving.section, state)
        agent = self.agent
        self.reward_scale.sums = state["reward_sums"].reshape(3, -1).to(self.device, copy=True)
        for name, optimizer in self._named_optimizers().items():
            optimizer.load_state_dict(below(name))
        for name, owned in saving.owned_by(agent).items():
            if saved := below(f"owned/{name}"):
                saving.restore(owned, saved)
            elif isinstance(owned, torch.optim.lr_scheduler.LRScheduler):
                log.warning("The checkpoint does not hold the agent's `%s`, which starts again.", name)
        self._attributes.restore(below("attributes"), self.device)
        if trained := below("trained-model"):
            self.network.model.load_state_dict(trained)
        if agent.level_weights is not None and "level_weights" in state:
            agent.level_weights = state["level_weights"].to(agent.level_weights.device, copy=True)
        # An entry goes where the new agent has put it, or else where it was, if there is room.
        places = dict.fromkeys(below("agent-on-host"), CPU) | {k: v.device for k, v in agent.state.items()}
        agent.state = {
            key: tensor.to(places.get(key) or roomy_device(tensor.nbytes, self.device), copy=True)
            for key, tensor in (below("agent") | below("agent-on-host")).items()
        }

    def _with_final_rewards(self, batch: Batch) -> Batch:
        """Rewards are normalised. The last one of a truncated episode gets the value of what was cut off."""
        batch = dict(batch)
        returns = batch.pop("discounted_returns")
        if self.config.normalize_rewards:
            batch["rewards"] = self.reward_scale(batch["rewards"], returns, batch["games"])
        if "final_discounts" in batch:
            batch["rewards"] = batch["rewards"] + batch["final_discounts"] * self.agent.final_values(batch)
        return {key: tensor for key, tensor in batch.items() if not key.startswith("final_")}

    def _named_optimizers(self) -> dict[str, Optimizer]:
        return {f"optimizer-{i}" if i else "optimizer": each for i, each in enumerate(self.fitter.optimizers)}

    def _adopt(self) -> None:
        """Takes in what the agent has made for itself."""
        unshared = None if self.agent.level_weights is None else "keeps scores by which it chooses levels"
        for owned in saving.owned_by(self.agent).values():
            if isinstance(owned, nn.Module):
                owned.to(self.device)
            elif isinstance(owned, nn.Parameter):
                owned.data = owned.data.to(self.device)
            elif isinstance(owned, torch.optim.Optimizer):
                unshared = "steps one of torch's optimisers itself, whose gradients would not be averaged"
                owned.register_step_pre_hook(self._log_rate)
        if unshared and self.network.compute.learners > 1:
            raise Refused(f"config.num_learners: this agent {unshared}. Use `num_learners: 1`.")
        self._align()

    def _log_rate(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self.fitter.metrics.add_terms(optimizer, {"lr": optimizer.param_groups[0]["lr"]})

    def _align(self) -> None:
        """Keeps learners identical, even if their processors round apart or layers keep statistics."""
        if self.network.compute.learners > 1:
            optimizers = self.fitter.optimizers
            tensors = [tensor for optimizer in optimizers for tensor in optimizer.parameters]
            tensors += [b for each in optimizers for b in each.modules.buffers() if b.is_floating_point()]
            average(list(dict.fromkeys(tensors)), self.network.compute.learners)


def _check_finite(metrics: dict[str, float]) -> None:
    broken = {name: value for name, value in metrics.items() if not math.isfinite(value)}
    if {name.rstrip("_0123456789") for name in broken} & {"loss", "grad_norm"}:
        terms = ", ".join(f"{name} = {value}" for name, value in broken.items())
        raise Failed(
            f"The loss or its gradient is non-finite ({terms}), and was not applied. "
            "Look for a division by zero or a log of zero in the model and the loss, or lower lr."
        )

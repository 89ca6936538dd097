"""Makes an agent learn: `learn` is one update, `fit` the passes in it, and `_step` one minibatch."""

import logging
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from procgen_kit.config.keys import Augment, Config, Schedule
from procgen_kit.learning import contract, saving
from procgen_kit.learning.agent import Agent, Loss, Progress
from procgen_kit.learning.augment import augment
from procgen_kit.learning.averaging import average
from procgen_kit.learning.network import Network
from procgen_kit.learning.optimizer import Optimizer
from procgen_kit.learning.rewards import RewardScale
from procgen_kit.learning.tensors import CPU, Batch, roomy_device, to_device
from procgen_kit.system.errors import Failed, Refused

log = logging.getLogger(__name__)


class Learner:
    def __init__(self, agent_class: type[Agent], config: Config, network: Network, games: int = 1) -> None:
        self.config = config
        self.network = network
        self.device = network.compute.device
        config.model.has_memory = network.memory_size is not None
        if conflicts := config.conflicts() if config.model.has_memory else []:
            raise Refused("\n".join(f"config.{key}: {problem}. {fix}" for key, problem, fix in conflicts))
        self.optimizers = [Optimizer(network, [], config)]
        self.reward_scale = RewardScale(self.device, network.compute.learners, games)
        self.steps = 0
        self.progress = Progress()  # `steps` counts those of all optimisers
        self._networks = {network.model: network}
        self._metrics: dict[str, list[Tensor]] = defaultdict(list)
        self._sources: dict[str, list[Hashable]] = defaultdict(list)  # the losses that give each term
        self._chunk = threading.local()  # has `index` while a loss runs on this thread
        self._told_no_gradient = False
        self.seed(0)
        self.agent = agent_class(config, self)
        self._forgotten = saving.ForgottenAttributes(self.agent)
        self._adopt()

    def learn(self, batch: Batch, env_steps: int, lag: int, updates: int = 0) -> dict[str, float]:
        config = self.config
        agent = self.agent
        batch = dict(batch)
        lr = _scheduled(config.lr_schedule, config.lr, env_steps)
        for optimizer in self.optimizers:
            optimizer.lr.fill_(lr)
        agent.entropy_coeff = _scheduled(config.entropy_coeff_schedule, config.entropy_coeff, env_steps)
        agent.lag = lag
        self.progress.env_steps = env_steps
        self.progress.updates = updates
        returns = batch.pop("discounted_returns")
        if config.normalize_rewards:
            batch["rewards"] = self.reward_scale(batch["rewards"], returns, batch["games"])
        agent.update(batch)
        self._align()
        self._forgotten.check()
        metrics = self.read_metrics()
        broken = {name: value for name, value in metrics.items() if not math.isfinite(value)}
        if {name.rstrip("_0123456789") for name in broken} & {"loss", "grad_norm"}:
            terms = ", ".join(f"{name} = {value}" for name, value in broken.items())
            raise Failed(
                f"The loss or its gradient is non-finite ({terms}), and was not applied. "
                "Look for a division by zero or a log of zero in the model and the loss, or lower lr."
            )
        return {**metrics, "lr": metrics.get("lr", lr), "entropy_coeff": agent.entropy_coeff}

    def fit(
        self,
        data: Batch,
        loss: Loss,
        epochs: int,
        augmented: bool,
        optimizer: Optimizer | None,
        lr: Tensor | float | None,
        after_step: Callable[[], object] | None,
    ) -> Batch:
        if self.in_loss:
            raise Failed("fit() cannot be called in a loss. Call it in update(), or use forward() here.")
        if not isinstance(optimizer, Optimizer | None):
            raise Failed("fit() takes an optimiser from new_optimizer(). Step one of torch's own yourself.")
        optimizer = optimizer or self.optimizers[0]
        shape = self.network.steps(data)
        results = []
        size = max(1, self.config.minibatch_size // self.network.compute.learners // shape[1:].numel())
        with optimizer.training(lr):
            for _ in range(epochs):
                order = torch.randperm(shape[0], generator=self._shuffling)
                orders = {place: to_device(order, place) for place in {each.device for each in data.values()}}
                for start in range(0, shape[0], size):
                    rows = {place: each[start : start + size] for place, each in orders.items()}
                    part = {
                        key: to_device(
                            v if size >= shape[0] else v.index_select(0, rows[v.device]), self.device
                        )
                        for key, v in data.items()
                    }
                    if augmented:
                        part["obs"] = self.augment(part["obs"])
                    results.append(self._step(part, loss, optimizer))
                    if after_step:
                        after_step()
            names = dict.fromkeys(name for terms in results for name in terms)
            means = {
                name: torch.stack([each[name] for each in results if name in each]).mean() for name in names
            }
            if results:
                self._log_terms((getattr(loss, "__code__", None), optimizer), means | {"lr": optimizer.lr})
        return means

    def _step(self, data: Batch, loss: Loss, optimizer: Optimizer) -> Batch:
        """One optimiser step, with its gradient summed over chunks that fit the cache or the GPU."""
        network = optimizer.network
        count = len(data["obs"])
        chunks = network.chunks(data)

        def differentiate(index: int) -> tuple:
            chunk = dict(data) if len(chunks) == 1 else {k: v[chunks[index]] for k, v in data.items()}
            outputs = network(chunk, training=True, graphed=True)
            logits = outputs.pop("logits")
            values = outputs.pop("values")
            chunk.update({f"model/{name}": output for name, output in outputs.items()})
            self._chunk.index = index
            self._chunk.rng = None
            try:
                terms = loss(logits, values, chunk)
            finally:
                del self._chunk.index
            if not isinstance(terms, dict) or "loss" not in terms:
                raise Failed('loss() must return a dict of tensors. Put the total under "loss".')
            means = torch.stack([term.float().mean() for term in terms.values()]) * (len(logits) / count)
            total = terms["loss"].mean() * (len(logits) / count)
            return optimizer.differentiate(total), dict(zip(terms, means.detach(), strict=True))

        optimizer.clear()
        totals: Batch = {}
        each_chunk: Any = network.compute.lanes.map if optimizer.suits_lanes else map
        # Summed here in the chunks' order, so the result does not depend on which lane was first.
        with torch.enable_grad():
            for gradients, means in each_chunk(differentiate, range(len(chunks))):
                optimizer.add(gradients)
                totals |= {k: totals[k] + mean if k in totals else mean for k, mean in means.items()}
        network.compute.pulse.beat()
        totals |= optimizer.step(totals["loss"])
        self.steps += 1
        return totals

    # What else an agent asks for.

    @property
    def in_loss(self) -> bool:
        return hasattr(self._chunk, "index")

    def network_of(self, model: nn.Module | None) -> Network:
        if model is not None and model not in self._networks:
            self._networks.setdefault(model, Network(model, self.network.spaces, self.network.compute))
        return self.network if model is None else self._networks[model]

    def new_optimizer(self, model: nn.Module, *others: nn.Module) -> Optimizer:
        for module in (model, *others):
            contract.place(module, self.device)
        self.optimizers.append(Optimizer(self.network_of(model), others, self.config))
        return self.optimizers[-1]

    def augment(self, frames: Tensor) -> Tensor:
        if self.config.augment == Augment():
            return frames
        rng = self._augmenting
        if self.in_loss:  # lanes run in any order, so each chunk has its own random numbers
            if self._chunk.rng is None:
                seed = hash((rng.initial_seed(), self.steps, self._chunk.index)) % 2**63
                self._chunk.rng = torch.Generator(self.device).manual_seed(seed)
            rng = self._chunk.rng
        flat = to_device(frames, self.device).reshape(-1, *frames.shape[-3:])
        return augment(flat, self.config.augment, rng).view(frames.shape)

    def infer(self, frames: Tensor) -> Batch:
        if self.in_loss and torch.is_grad_enabled() and not self._told_no_gradient:
            self._told_no_gradient = True
            log.warning(
                "evaluate() gives no gradient. Use forward() if the loss should have one, or call "
                "evaluate() under torch.no_grad() to end this warning."
            )
        return self.network.infer({"obs": frames}, ("logits", "values"))

    def add_metric(self, name: str, value: Tensor | float) -> None:
        tensor = torch.as_tensor(value).detach().float()
        self._metrics[name].append(tensor.mean() if tensor.dim() else tensor.clone())

    def _log_terms(self, source: Hashable, terms: dict[str, Any]) -> None:
        """A name that another loss or optimiser has given already gets a number: `loss_2`."""
        for name, value in terms.items():
            if source not in (sources := self._sources[name]):
                sources.append(source)
            self.add_metric(f"{name}_{sources.index(source) + 1}" if source != sources[0] else name, value)

    def read_metrics(self) -> dict[str, float]:
        """The mean of each since the last call. It is an update's one wait for the device."""
        metrics = self._metrics
        self._metrics = defaultdict(list)
        tensors = [to_device(tensor, self.device) for each in metrics.values() for tensor in each]
        values = iter(torch.stack(tensors or [torch.zeros((), device=self.device)]).tolist())
        return {name: sum(next(values) for _ in each) / len(each) for name, each in metrics.items()}

    # What the trainer asks for.

    @property
    def scored_model(self) -> nn.Module:
        return self.network.model if self.agent.scored_model is None else self.agent.scored_model

    def seed(self, seed: int) -> None:
        # Minibatches are drawn on the host, where a large buffer may be.
        self._shuffling = torch.Generator().manual_seed(seed)
        on_host = self.device.type == "cpu"
        self._augmenting = self._shuffling if on_host else torch.Generator(self.device).manual_seed(seed)

    def state_dict(self) -> Batch:
        """All but the scored weights, which a checkpoint keeps in a file of their own."""
        agent = self.agent
        on_gpu = self.device != CPU
        sections = {
            "agent": {k: v for k, v in agent.state.items() if not on_gpu or v.device != CPU},
            "agent-on-host": {k: v for k, v in agent.state.items() if on_gpu and v.device == CPU},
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
        def below(name: str) -> Batch:
            return {k.removeprefix(f"{name}/"): v for k, v in state.items() if k.startswith(f"{name}/")}

        agent = self.agent
        self.reward_scale.sums = state["reward_sums"].reshape(3, -1).to(self.device, copy=True)
        for name, optimizer in self._named_optimizers().items():
            optimizer.load_state_dict(below(name))
        for name, owned in saving.owned_by(agent).items():
            if saved := below(f"owned/{name}"):
                saving.restore(owned, saved)
            elif isinstance(owned, torch.optim.lr_scheduler.LRScheduler):
                log.warning("The checkpoint does not hold the agent's `%s`, which starts again.", name)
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

    def _named_optimizers(self) -> dict[str, Optimizer]:
        return {f"optimizer{f'-{i}' if i else ''}": each for i, each in enumerate(self.optimizers)}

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
                owned.register_step_pre_hook(
                    lambda it, *_: self._log_terms(it, {"lr": it.param_groups[0]["lr"]})
                )
        if unshared and self.network.compute.learners > 1:
            raise Refused(f"config.num_learners: this agent {unshared}. Use `num_learners: 1`.")
        self._align()

    def _align(self) -> None:
        """Keeps learners identical, even if their processors round apart or layers keep statistics."""
        if self.network.compute.learners > 1:
            tensors = [tensor for optimizer in self.optimizers for tensor in optimizer.parameters]
            tensors += [
                b for each in self.optimizers for b in each.modules.buffers() if b.is_floating_point()
            ]
            average(list(dict.fromkeys(tensors)), self.network.compute.learners)


def _scheduled(points: Schedule | None, constant: float, env_steps: int) -> float:
    if points is None:
        return constant
    steps, values = zip(*points, strict=True)
    return float(np.interp(env_steps, steps, values))

"""The base class of every algorithm in `agents/`."""

from collections import defaultdict
from statistics import fmean
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from procgen_kit.learning import pulse
from procgen_kit.learning.augment import augment
from procgen_kit.learning.config import Augment, Config, Schedule
from procgen_kit.learning.network import Network
from procgen_kit.learning.optimizer import Batch, Loss, Optimizer
from procgen_kit.learning.returns import RewardScale, vtrace

__all__ = ["Agent", "Batch"]


class Agent:
    """An algorithm: a `Config` and a `loss`, and an `update` if it needs more than plain passes.

    A batch holds B unrolls of T steps: `obs` `[B, T, H, W, C]`; `actions`, `rewards`, `dones` and
    `values` `[B, T]`; `logits` `[B, T, A]`; and `last_obs` and `last_value` `[B, ...]`, which follow
    each unroll. Its logits and values are those of the policy that acted.
    """

    Config: ClassVar[type[Config]] = Config
    # Keys under `config:` that cannot matter to this agent. They are dropped, with a notice.
    ignored_keys: ClassVar[tuple[str, ...]] = ()

    def __init__(self, config: Any, network: Network, seed: int = 0) -> None:
        self.config = config
        self.entropy_coeff: float = config.entropy_coeff  # follows its schedule
        self.lag = 0  # updates between the policy that sampled this batch and the current one
        self.state: dict[str, Tensor] = {}  # the agent's own tensors, kept in checkpoints
        self._network = network
        self._optimizer = Optimizer(network, config)
        self._reward_scale = RewardScale()
        self._rng = torch.Generator(network.device).manual_seed(seed)
        self._stats: dict[str, list[float]] = defaultdict(list)

    # What an agent overrides.

    def loss(self, logits: Tensor, values: Tensor, batch: Batch) -> dict[str, Tensor]:
        """Terms for each step of some rows of a batch. The mean of "loss" is minimised.

        Every term's mean is logged. It is called from several threads: do not change `self`.
        """
        raise NotImplementedError(f"{type(self).__module__} must define loss(logits, values, batch)")

    def update(self, batch: Batch) -> None:
        """Learns from one batch."""
        self.fit(batch, self.loss)

    @classmethod
    def stored_frames(cls, config: Any) -> int:
        """How many frames `state` can hold, for the memory estimate."""
        return 0

    # What an agent calls.

    def fit(self, data: Batch, loss: Loss, epochs: int | None = None, augmented: bool = True) -> None:
        """Makes passes over `data` in minibatches of shuffled rows: unrolls, or single steps."""
        shape = data["actions"].shape
        size = max(1, self.config.minibatch_size // shape[1:].numel())
        for _ in range(epochs or self.config.num_sgd_iter):
            order = torch.randperm(shape[0], generator=self._rng, device=self._network.device)
            for rows in order.split(size):
                whole = size >= shape[0] and data["obs"].device == rows.device
                part = dict(data) if whole else self._take(data, rows)
                if augmented and self.config.augment != Augment():
                    frames = part["obs"].flatten(0, len(shape) - 1)
                    part["obs"] = augment(frames, self.config.augment, self._rng).view_as(part["obs"])
                for name, value in self._optimizer.step(part, loss).items():
                    self._stats[name].append(value)

    def evaluate(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """The current logits and values for `[N, H, W, C]` frames, without gradients."""

        def forward(rows: slice) -> tuple[Tensor, Tensor]:
            pulse.beat()
            return self._network(obs[rows].to(self._network.device, copy=True))

        logits, values = zip(*self._network.map(forward, self._optimizer.chunks(len(obs), 1)), strict=True)
        return torch.cat(logits), torch.cat(values)

    def vtrace(self, logits: Tensor, values: Tensor, batch: Batch, **clips: float) -> tuple[Tensor, Tensor]:
        """Value targets and advantages. With the batch's own logits and values, this is GAE."""
        actions = batch["actions"]
        log_rhos = self.log_prob(logits, actions) - self.log_prob(batch["logits"], actions)
        discounts = self.config.gamma * ~batch["dones"]
        rewards, last_value = batch["rewards"], batch["last_value"]
        return vtrace(log_rhos, rewards, discounts, values, last_value, self.config.lambda_, **clips)

    @staticmethod
    def log_prob(logits: Tensor, actions: Tensor) -> Tensor:
        return logits.log_softmax(-1).gather(-1, actions[..., None]).squeeze(-1)

    @staticmethod
    def entropy(logits: Tensor) -> Tensor:
        log_probs = logits.log_softmax(-1).clamp(min=-1e4)  # a masked action has a logit of -inf
        return -(log_probs.exp() * log_probs).sum(-1)

    # What the kit calls.

    def _learn(self, batch: Batch, env_steps: int, lag: int) -> dict[str, float]:
        config, self.lag = self.config, lag
        lr = _scheduled(config.lr_schedule, config.lr, env_steps)
        self._optimizer.adam.param_groups[0]["lr"] = lr
        self.entropy_coeff = _scheduled(config.entropy_coeff_schedule, config.entropy_coeff, env_steps)
        returns = batch.pop("discounted_returns")
        if config.normalize_rewards:
            batch["rewards"] = self._reward_scale(batch["rewards"], returns)
        self._stats.clear()
        self.update(batch)
        means = {name: fmean(values) for name, values in self._stats.items()}
        return {**means, "lr": lr, "entropy_coeff": self.entropy_coeff}

    def _get_state(self) -> dict[str, Tensor]:
        return {
            "reward_sums": self._reward_scale.sums,
            **{f"optimizer/{key}": value for key, value in self._optimizer.get_state().items()},
            **{f"agent/{key}": value for key, value in self.state.items()},
        }

    def _set_state(self, state: dict[str, Tensor]) -> None:
        def below(prefix: str) -> dict[str, Tensor]:
            return {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}

        self._reward_scale.sums = state["reward_sums"].clone()
        self._optimizer.set_state(below("optimizer/"))
        self.state = {key: value.clone() for key, value in below("agent/").items()}

    def _take(self, data: Batch, rows: Tensor) -> Batch:
        """Some rows on the learner's device. `data` may be on the host, as a large buffer is."""
        index = {device: rows.to(device) for device in {tensor.device for tensor in data.values()}}
        return {
            key: tensor.index_select(0, index[tensor.device]).to(self._network.device)
            for key, tensor in data.items()
        }


def _scheduled(points: Schedule | None, constant: float, env_steps: int) -> float:
    if points is None:
        return constant
    steps, values = zip(*points, strict=True)
    return float(np.interp(env_steps, steps, values))

"""The base class of every algorithm in `agents/`. docs/extending.md has an example of each part."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from procgen_kit.config.keys import Config
from procgen_kit.learning import averaging, contract
from procgen_kit.learning.fitter import Fitter, Loss
from procgen_kit.learning.optimizer import Optimizer
from procgen_kit.learning.returns import vtrace
from procgen_kit.learning.tensors import Batch, roomy_device
from procgen_kit.system.errors import Failed

__all__ = ["Agent", "Batch"]


class Agent:
    """An algorithm: a `Config` and a `loss`, and an `update` if it needs more than plain passes.

    A batch holds B unrolls of T steps: `obs` `[B, T, H, W, C]`; `actions`, `rewards`, `dones`,
    `levels` and `values` `[B, T]`; `logits` `[B, T, A]`; and `last_obs` and `last_value` `[B, ...]`,
    which follow each unroll. Its logits and values are those of the policy that acted.

    Checkpoints hold `state`, and every attribute that is a module, a parameter or an optimiser.
    """

    Config: ClassVar[type[Config]] = Config
    # Keys under `config:` that cannot matter to this agent. They are dropped, with a notice.
    ignored_keys: ClassVar[tuple[str, ...]] = ()

    def __init__(self, config: Any, fitter: Fitter, *_: Any, **__: Any) -> None:
        self.config = config
        self.model, self.device = fitter.network.model, fitter.device
        self.num_actions = int(fitter.network.spaces[1].n)
        self.entropy_coeff: float = config.entropy_coeff  # follows its schedule
        self.lag = 0  # updates between the policy that sampled this batch and the current one
        self.state: dict[str, Tensor] = {}  # the agent's own tensors
        self.scored_model: nn.Module | None = None  # a copy of the model, to be scored in its place
        self.level_weights: Tensor | None = None  # how likely each training level is to be played next
        self._fitter = fitter
        self._rooms: Batch = {}  # the whole of each tensor that `remember` fills

    # What an agent overrides.

    def loss(self, logits: Tensor, values: Tensor, batch: Batch) -> dict[str, Tensor]:
        """Terms for each step of some rows of a batch. The mean of "loss" is minimised.

        Every term's mean is logged. The model's other outputs are in `batch`, as "model/NAME".
        It is called from several threads: do not change `self`.
        """
        raise NotImplementedError(f"{type(self).__module__} must define loss(logits, values, batch)")

    def update(self, batch: Batch) -> None:
        """Learns from one batch."""
        self.fit(batch, self.loss)

    @staticmethod
    def action_logits(config: Any, outputs: Batch, env_steps: Tensor | None) -> Tensor:
        """The logits that actions are drawn from. `env_steps` is None when the policy is scored."""
        return outputs["logits"]

    @classmethod
    def stored_frames(cls, config: Any) -> int:
        """How many frames `state` can hold, for the memory estimate."""
        return 0

    # What an agent calls.

    def fit(
        self,
        data: Batch,
        loss: Loss,
        epochs: int | None = None,
        augmented: bool = True,
        optimizer: Optimizer | None = None,
    ) -> None:
        """Makes passes over `data` in minibatches of shuffled rows: unrolls, or single steps."""
        self._fitter.fit(data, loss, epochs or self.config.num_sgd_iter, augmented, optimizer)

    def forward(self, data: Tensor | Batch, model: nn.Module | None = None) -> Batch:
        """A model's named outputs for frames or a batch, with gradients unless under `torch.no_grad()`."""
        network, rows = self._fitter.network_of(model), {"obs": data} if isinstance(data, Tensor) else data
        return network(rows, training=True) if torch.is_grad_enabled() else network.infer(rows)

    def evaluate(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """The current logits and values for `[N, H, W, C]` frames, without gradients."""
        outputs = self._fitter.infer(obs)
        return outputs["logits"], outputs["values"]

    def reevaluate(self, batch: Batch, model: nn.Module | None = None) -> Batch:
        """A model's current `logits`, `values` and `last_value` for a batch, without gradients."""
        network, last = self._fitter.network_of(model), {"obs": batch["last_obs"]}
        outputs = network.infer({key: batch[key] for key in ("obs", *contract.PAST) if key in batch})
        if network.memory_size is not None:
            ended = batch["dones"][:, -1:]
            last |= {"memory": outputs["memory"], "starts": ended, "prev_rewards": batch["last_reward"]}
            last["prev_actions"] = batch["actions"][:, -1:] * ~ended
        last_value = network.infer(last)["values"]
        return {"logits": outputs["logits"], "values": outputs["values"], "last_value": last_value}

    def new_model(self) -> nn.Module:
        """Another model like the experiment's, with new weights."""
        return contract.build_model(self.config.model, self._fitter.network.spaces, self.device)

    def new_optimizer(self, model: nn.Module, *others: nn.Module) -> Optimizer:
        """An optimiser with the experiment's settings. With it, `fit` runs `model`, and trains them all."""
        return self._fitter.new_optimizer(model, *others)

    def augmented(self, frames: Tensor) -> Tensor:
        """The frames, changed at random as the experiment's `augment` says."""
        return self._fitter.augment(frames)

    def remember(self, rows: Batch, capacity: int) -> Batch:
        """Adds rows to a buffer in `state`, over the oldest once it is full. Returns all that it holds.

        `state["filled"]` counts the rows added: set it to 0 to start again. The buffer is on the GPU
        if it fits there, and `fit` and `forward` take it from either place.
        """
        count, filled = len(next(iter(rows.values()))), int(self.state.get("filled", 0))
        if count > capacity:
            raise ValueError(f"remember() got {count} rows for a capacity of {capacity}. Raise the capacity.")
        start = filled % capacity
        fitting = min(count, capacity - start)
        for key, tensor in rows.items():
            room = self._room_for(key, tensor, capacity)
            room[start : start + fitting] = tensor[:fitting].detach()
            room[: count - fitting] = tensor[fitting:].detach()
            self.state[key] = room[: filled + count]  # so a checkpoint holds no empty rows
        self.state["filled"] = torch.tensor(filled + count)
        return {key: self.state[key] for key in rows}

    def standardized(self, values: Tensor) -> Tensor:
        """With a mean of 0 and a deviation of 1 over the whole batch, also if several learners share it."""
        if self._fitter.in_loss:
            raise Failed(
                "standardized() needs the whole batch, and a loss sees a chunk. Call it in update()."
            )
        return averaging.standardized(values, self._fitter.network.compute.learners)

    def log_metric(self, name: str, value: Tensor | float) -> None:
        """Logs the mean of all that one update gives under this name, as learner/NAME."""
        self._fitter.add_metric(name, value)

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
        log_probs = _finite_log_probs(logits)
        return -(log_probs.exp() * log_probs).sum(-1)

    @staticmethod
    def kl_divergence(logits: Tensor, other_logits: Tensor) -> Tensor:
        log_probs = _finite_log_probs(logits)
        return (log_probs.exp() * (log_probs - _finite_log_probs(other_logits))).sum(-1)

    def _room_for(self, key: str, like: Tensor, capacity: int) -> Tensor:
        held, room = self.state.get(key), self._rooms.get(key)
        if room is None or (held is not None and not room[: len(held)].is_set_to(held)):  # new, or resumed
            place = roomy_device(like[0].nbytes * capacity, self.device)
            room = self._rooms[key] = torch.empty(capacity, *like.shape[1:], dtype=like.dtype, device=place)
            if held is not None:
                room[: len(held)] = held
        return room


def _finite_log_probs(logits: Tensor) -> Tensor:
    return logits.log_softmax(-1).clamp(min=-1e4)  # a masked action has a logit of -inf

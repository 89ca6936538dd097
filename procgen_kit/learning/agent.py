"""The base class of every algorithm in `agents/`. docs/extending.md has an example of each part."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from procgen_kit import losses
from procgen_kit.config.keys import Config
from procgen_kit.learning import averaging, combining, contract
from procgen_kit.learning.buffers import Buffers
from procgen_kit.learning.fitting import Fitter, Loss
from procgen_kit.learning.optimizer import Optimizer
from procgen_kit.learning.tensors import Batch
from procgen_kit.system.errors import Failed

__all__ = ["Agent", "Batch"]
log = logging.getLogger(__name__)


@dataclass
class Progress:
    """What came before the batch of this update, over all resumes."""

    env_steps: int = 0
    updates: int = 0


class Agent:
    """An algorithm: a `Config` and a `loss`, and an `update` if it needs more than plain passes.

    A batch holds B unrolls of T steps: `obs` `[B, T, H, W, C]`; `actions`, `rewards`, `dones`,
    `levels`, `games` and `values` `[B, T]`; `logits` `[B, T, A]`; and `last_obs` and `last_value` `[B, ...]`,
    which follow each unroll. Its logits and values are those of the policy that acted.

    Checkpoints hold `state`, and every other attribute that can be saved.
    """

    Config: ClassVar[type[Config]] = Config
    # Keys under `config:` that cannot matter to this agent. They are dropped, with a notice.
    ignored_keys: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        parents = [base for base in cls.__bases__ if issubclass(base, Agent)]
        if len(parents) > 1:
            combining.check_cooperation(cls, Agent)
            cls.Config = combining.combined_config([cls.Config, *(parent.Config for parent in parents)])

    def __init__(self, config: Any, fitter: Fitter) -> None:
        self.config = config
        self.model = fitter.network.model
        self.device = fitter.device
        self.num_actions = int(fitter.network.spaces[1].n)
        self.entropy_coeff: float = config.entropy_coeff  # follows its schedule
        self.progress = Progress()
        self.lag = 0  # updates between the policy that sampled this batch and the current one
        self.state: dict[str, Tensor] = {}  # the agent's own tensors
        self.scored_model: nn.Module | None = None  # a copy of the model, to be scored in its place
        self.level_weights: Tensor | None = None  # how likely each training level is to be played next
        self._fitter = fitter
        self._remembered = Buffers(self.device)
        self._has_warned_of_evaluate = False

    def _begin_update(self, progress: Progress, lag: int, entropy_coeff: float) -> None:
        self.progress = progress
        self.lag = lag
        self.entropy_coeff = entropy_coeff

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

    def final_values(self, batch: Batch) -> Tensor:
        """`[B, T]`: the values of `batch["final_obs"]`, the frames at which a custom env cut episodes off."""
        return batch["final_values"]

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
        *,
        lr: Tensor | float | None = None,
        after_step: Callable[[], object] | None = None,
    ) -> Batch:
        """Makes passes over `data` in minibatches of shuffled rows, and returns the mean of each term."""
        epochs = self.config.num_sgd_iter if epochs is None else epochs
        return self._fitter.fit(data, loss, epochs, augmented, optimizer, lr, after_step)

    def forward(self, data: Tensor | Batch, model: nn.Module | None = None) -> Batch:
        """A model's named outputs for frames or a batch, with gradients unless under `torch.no_grad()`."""
        network = self._fitter.network_of(model)
        rows = {"obs": data} if isinstance(data, Tensor) else data
        return network(rows, training=True) if torch.is_grad_enabled() else network.infer(rows)

    def evaluate(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """The current logits and values for `[N, H, W, C]` frames, without gradients."""
        if self._fitter.in_loss and torch.is_grad_enabled() and not self._has_warned_of_evaluate:
            self._has_warned_of_evaluate = True
            log.warning(
                "evaluate() gives no gradient. Use forward() if the loss should have one, or call "
                "evaluate() under torch.no_grad() to end this warning."
            )
        outputs = self._fitter.network.infer({"obs": obs}, ("logits", "values"))
        return outputs["logits"], outputs["values"]

    def reevaluate(self, batch: Batch, model: nn.Module | None = None) -> Batch:
        """A model's current `logits`, `values` and `last_value` for a batch, without gradients."""
        network = self._fitter.network_of(model)
        last = {"obs": batch["last_obs"]}
        rows = {key: batch[key] for key in ("obs", *contract.PAST) if key in batch}
        outputs = network.infer(rows, ("logits", "values", "memory"))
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
        """Adds rows to the buffer with their keys, over the oldest once it is full, and returns it whole.

        `state["filled"]` counts the rows added to the first buffer: set it to 0 to start again. A buffer
        is on the GPU if it fits there, and `fit` and `forward` take it from either place.
        """
        return self._remembered.add(self.state, rows, capacity)

    def moments(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the variance over the whole batch, also if several learners share it."""
        if self._fitter.in_loss:
            raise Failed(
                "standardized() and moments() need the whole batch, and a loss sees a chunk. "
                "Call them in update()."
            )
        return averaging.moments(values, self._fitter.network.compute.learners)

    def standardized(self, values: Tensor) -> Tensor:
        """With a mean of 0 and a deviation of 1 over the whole batch."""
        mean, variance = self.moments(values)
        return (values - mean) / (variance.sqrt() + 1e-8)

    def log_metric(self, name: str, value: Tensor | float) -> None:
        """Logs the mean of all that one update gives under this name, as learner/NAME."""
        self._fitter.metrics.add(name, value)

    def vtrace(self, logits: Tensor, values: Tensor, batch: Batch, **clips: float) -> tuple[Tensor, Tensor]:
        """Value targets and advantages. With the batch's own logits and values, this is GAE."""
        actions = batch["actions"]
        log_rhos = self.log_prob(logits, actions) - self.log_prob(batch["logits"], actions)
        discounts = self.config.gamma * ~batch["dones"]
        rewards = batch["rewards"]
        last_value = batch["last_value"]
        return losses.vtrace(log_rhos, rewards, discounts, values, last_value, self.config.lambda_, **clips)

    log_prob = staticmethod(losses.log_prob)
    entropy = staticmethod(losses.entropy)
    kl_divergence = staticmethod(losses.kl_divergence)

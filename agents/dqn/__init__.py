"""DQN (Mnih et al. 2015), with the double, dueling and n-step parts of Rainbow (Hessel et al. 2018).

Any model serves: its logits are the actions' advantages, and its value is added to them.
"""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import procgen_kit
from procgen_kit import Batch, setting


@dataclass
class Config(procgen_kit.Config):
    evaluation_temperature: float = 0.0
    train_batch_size: int = 2048
    num_sgd_iter: int = setting(4, "Steps that are replayed for each step that is played.", ge=1)
    sgd_minibatch_size: int | None = 256
    lr: float = 2.5e-4
    grad_clip: float | None = 10.0
    buffer_size: int = setting(250_000, "Steps in the replay buffer, rounded down to whole batches.", ge=1)
    n_step: int = setting(3, "Rewards before a target bootstraps. Fewer at the end of an unroll.", ge=1)
    target_network_update_freq: int = setting(8192, "Agent steps between copies to the target network.", ge=1)
    epsilon_timesteps: int = setting(250_000, "Game steps over which random actions become rare.", ge=1)
    final_epsilon: float = setting(0.01, "The share of random actions after `epsilon_timesteps`.", ge=0, le=1)

    def conflicts(self) -> list[tuple[str, str, str]]:
        found = super().conflicts()
        if self.model.is_recurrent:
            found.append(
                (
                    "model",
                    "replayed steps have no memory",
                    "Use a model without memory, or remove model.use_lstm.",
                )
            )
        return found


class Agent(procgen_kit.Agent):
    Config = Config
    ignored_keys = ("clip_param", "entropy_coeff", "entropy_coeff_schedule", "lambda", "vf_loss_coeff")

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.target = copy.deepcopy(self.model)
        self.state["target_age"] = torch.tensor(0)

    @classmethod
    def stored_frames(cls, config: Any) -> int:
        steps = max(1, config.buffer_size // config.train_batch_size) * config.train_batch_size
        return int(steps + steps // config.rollout_fragment_length)  # an unroll keeps its last frame too

    @staticmethod
    def action_logits(config: Any, outputs: Batch, env_steps: Tensor | None) -> Tensor:
        logits = outputs["logits"]
        if env_steps is None:
            return logits
        epsilon = (1 - env_steps / config.epsilon_timesteps).clamp(min=config.final_epsilon)
        best = logits.argmax(-1, keepdim=True) == torch.arange(logits.shape[-1], device=logits.device)
        return torch.log(epsilon / logits.shape[-1] + (1 - epsilon) * best)

    def update(self, batch: Batch) -> None:
        config = self.config
        length = self.config.rollout_fragment_length
        rows = {"obs": torch.cat([batch["obs"], batch["last_obs"][:, None]], 1), "actions": batch["actions"]}
        held = self.remember(rows | self.n_step_returns(batch), self.stored_frames(config) // (length + 1))
        for _ in range(config.num_sgd_iter):
            unroll, t = (torch.randint(end, (config.train_batch_size,)) for end in held["actions"].shape)
            steps = {key: tensor[unroll, t] for key, tensor in held.items()}
            steps["next_obs"] = held["obs"][unroll, (t + config.n_step).clamp(max=length)]
            self.fit(steps, self.loss, epochs=1, after_step=self.age_target)

    @torch.no_grad()
    def final_values(self, batch: Batch) -> Tensor:
        outputs = self.forward(batch["final_obs"], self.target)
        return outputs["values"] + outputs["logits"].amax(-1) - outputs["logits"].mean(-1)

    def age_target(self) -> None:
        """Each optimiser step stands for its share of the steps that were played."""
        config = self.config
        share = self.config.minibatch_size / self.config.num_sgd_iter
        age = self.state["target_age"].item() + share
        if age > config.target_network_update_freq - share / 1000:
            self.target.load_state_dict(self.model.state_dict())
            age = min(age - config.target_network_update_freq, share)
        self.state["target_age"] = torch.tensor(age, dtype=torch.float64)

    def n_step_returns(self, batch: Batch) -> Batch:
        """Each step's next n rewards, discounted, and the discount of the value that follows them."""
        rewards = batch["rewards"]
        step_discounts = self.config.gamma * ~batch["dones"]
        returns = rewards.clone()
        discounts = step_discounts.clone()
        for ahead in range(1, min(self.config.n_step, rewards.shape[1])):
            returns[:, :-ahead] += discounts[:, :-ahead] * rewards[:, ahead:]
            discounts[:, :-ahead] *= step_discounts[:, ahead:]
        return {"returns": returns, "discounts": discounts}

    def loss(self, logits: Tensor, values: Tensor, batch: Batch) -> dict[str, Tensor]:
        with torch.no_grad():  # the model picks the next action, and the target network values it
            best = self.forward(batch["next_obs"])["logits"].argmax(-1)
            later = self.forward(batch["next_obs"], self.target)
            targets = batch["returns"] + batch["discounts"] * q_of(best, later["logits"], later["values"])
        q = q_of(batch["actions"], logits, values)
        return {"loss": torch.nn.functional.huber_loss(q, targets, reduction="none"), "q": q}


def q_of(actions: Tensor, logits: Tensor, values: Tensor) -> Tensor:
    return values + logits.gather(-1, actions[:, None]).squeeze(-1) - logits.mean(-1)

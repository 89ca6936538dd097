"""A user's code, written against release 1.0.0, which also wrote the runs in release-1/."""

from dataclasses import dataclass

import torch
from torch import nn

import procgen_kit
from agents import impala, ppg, ppo, random_policy
from procgen_kit import setting


class Model(nn.Module):
    def __init__(self, observation_space, action_space, width: int = 16):
        super().__init__()
        self.hidden = nn.Linear(12, width)
        self.heads = nn.Linear(width, int(action_space.n) + 17)  # wide enough for that release's Muon

    def forward(self, obs):
        out = self.heads(self.hidden(obs.flatten(1).clamp(max=3).float()).tanh())
        return out[:, 17:], out[:, 0]


class Counting:
    def update(self, batch):
        self.state["seen"] = self.state.get("seen", torch.tensor(0)) + batch["actions"].numel()
        super().update(batch)

    def loss(self, logits, values, batch):
        terms = super().loss(logits, values, batch)
        size = logits.square().mean(-1)
        return {**terms, "loss": terms["loss"] + 0.01 * size, "logit_size": size}


class Impala(Counting, impala.Agent):
    pass


class Ppo(Counting, ppo.Agent):
    pass


class Ppg(Counting, ppg.Agent):
    pass


class Random(Counting, random_policy.Agent):
    pass


class Reinforce(Counting, procgen_kit.Agent):
    @dataclass
    class Config(procgen_kit.Config):
        boost: float = setting(2.0, "Scales the advantages.", gt=0)

    def loss(self, logits, values, batch):
        targets, advantages = self.vtrace(logits, values, batch)
        policy = -self.config.boost * advantages * self.log_prob(logits, batch["actions"])
        return {"loss": policy + (values - targets) ** 2 - self.entropy_coeff * self.entropy(logits)}

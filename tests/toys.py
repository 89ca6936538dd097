"""Envs, models and agents that make a behaviour of the kit visible."""

import json
import os
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space
from torch import nn

from agents import impala
from models._heads import ActorCritic
from procgen_kit.learning.rewards import RewardScale

EPISODE = 5


class Cues(VectorEnv):
    """Pays 1 for the action that the frame names. A frame is [cue, env's id, its step count], as bytes."""

    def __init__(self, config, num_envs, seed):
        self.config, self.num_envs, self.rng = config, num_envs, np.random.default_rng(seed)
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space = spaces.Box(0, 255, (1, 1, 12), np.uint8)
        self.single_action_space = spaces.Discrete(3)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.state = np.zeros((num_envs, 3), np.int32)
        self.state[:, 1] = self.rng.integers(2**31, size=num_envs)

    def frames(self):
        self.state[:, 0] = self.rng.integers(3, size=self.num_envs)
        return self.state.copy().view(np.uint8)[:, None, None]

    def reset(self, *, seed=None, options=None):
        return self.frames(), {}

    def step(self, actions):
        time.sleep(self.config.get("sleep", 0) + os.path.exists(self.config.get("brake", "")))
        if self.state[0, 2] == self.config.get("fail_at"):
            fault(self.config.get("how", "raise"))
        if tally := self.config.get("tally"):
            with open(tally, "a") as file:
                file.write(f"{os.getpid()} {self.num_envs}\n")
        rewards = (actions == self.state[:, 0]).astype(np.float32)
        self.state[:, 2] += 1
        ended = self.state[:, 2] % EPISODE == 0
        return self.frames(), rewards, ended, np.zeros_like(ended), {}


class Recall(Cues):
    """The cue shows only in an episode's first frame, and only its last action is paid."""

    def frames(self):
        starts = self.state[:, 2] % EPISODE == 0
        self.state[:, 0] = np.where(starts, self.rng.integers(3, size=self.num_envs), self.state[:, 0])
        frames = np.zeros((self.num_envs, 1, 1, 12), np.uint8)
        frames[starts, 0, 0, self.state[starts, 0]] = 1
        return frames

    def step(self, actions):
        obs, rewards, ended, *rest = super().step(actions)
        return obs, rewards * ended, ended, *rest


def recall(config, num_envs, seed):
    return Recall(config, num_envs, seed)


def cues(config, num_envs, seed):
    return Cues(config, num_envs, seed)


def tallied(path):
    """The process and the size of every step that the envs really played."""
    return [tuple(map(int, line.split())) for line in path.read_text().splitlines()] if path.exists() else []


def fault(how):
    if how == "raise":
        raise ValueError("the planted fault")
    if how == "crash":
        os.kill(os.getpid(), 9)
    while how == "hang":
        pass
    if how == "block":
        time.sleep(3600)


class Linear(nn.Module):
    def __init__(self, observation_space, action_space, fail_after=None, how="raise", ballast=0):
        super().__init__()
        self.table = nn.Parameter(torch.randn(3, 4) / 100)
        self.register_buffer("ballast", torch.zeros(ballast))
        self.left, self.how = fail_after, how

    def forward(self, obs):
        out = self.table[obs[:, 0, 0, 0].long()]
        if self.training and self.left is not None:
            self.left -= 1
            if self.left < 0:
                fault(self.how)
                out = out * torch.nan
        return out[:, :3], out[:, 3]


class Dense(ActorCritic):
    """The shipped models' heads, on one hidden layer."""

    def __init__(
        self,
        observation_space,
        action_space,
        auxiliary_value=False,
        lstm_cell_size=None,
        lstm_use_prev_action_reward=False,
    ):
        super().__init__()
        self.hidden = nn.Linear(3, 32)
        self.add_heads(32, action_space.n, auxiliary_value, lstm_cell_size, lstm_use_prev_action_reward)

    def forward(self, obs, past=None):
        return self.run_heads(self.hidden(4 * obs[:, 0, 0, :3].float()).tanh(), past)


class Vandal(Linear):
    def forward(self, obs):
        outputs = super().forward(obs)
        obs.zero_()
        return outputs


class Flipped(impala.Agent):
    def targets(self, logits, values, batch):
        targets, advantages = super().targets(logits, values, batch)
        return targets, -advantages


class BrokenLoss(impala.Agent):
    def loss(self, logits, values, batch):
        fault("raise")


class Spy(impala.Agent):
    """Logs what each update gets, as a line of JSON."""

    @dataclass
    class Config(impala.Config):
        log: str = ""
        pause: float = 0.0

    def update(self, batch):
        began = time.time()
        current = self.evaluate(batch["obs"].flatten(0, 1))[0]
        on_policy = torch.allclose(current, batch["logits"].flatten(0, 1), atol=1e-6)
        super().update(batch)
        time.sleep(self.config.pause)
        frames = batch["obs"].flatten(2)[..., :12].contiguous().view(torch.int32)
        entry = {"steps": frames.tolist(), "lag": self.lag, "on_policy": on_policy, "began": began}
        with open(self.config.log, "a") as file:
            file.write(json.dumps({**entry, "dtype": str(batch["obs"].dtype)}) + "\n")


def spied(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


class Skip(VectorWrapper):
    """Plays three game steps for each action, which the kit cannot know beforehand."""

    def step(self, actions):
        return [self.env.step(actions) for _ in range(3)][-1]


class Bribe(VectorWrapper):
    def step(self, actions):
        obs, rewards, *rest = self.env.step(actions)
        return obs, rewards + 1000, *rest


class LevelReader(VectorWrapper):
    def step(self, actions):
        result = self.env.step(actions)
        assert len(result[4]["level_seed"].tolist()) == self.num_envs
        return result


class Lonely(impala.Agent):
    """Only the second learner meets a fault, in its third update."""

    @dataclass
    class Config(impala.Config):
        how: str = "raise"

    def loss(self, logits, values, batch):
        terms = super().loss(logits, values, batch)
        if self._fitter.steps == 2 and torch.distributed.get_rank() == 1:
            fault(self.config.how)
            return {"loss": terms["loss"] + torch.inf}
        return terms


class Fixed(impala.Agent):
    """Learns from its share of made-up batches, whatever the number of learners, and logs its weights."""

    @dataclass
    class Config(impala.Config):
        log: str = ""

    def __init__(self, *args):
        super().__init__(*args)
        count = self._fitter.network.compute.learners
        self.rank, self.count = torch.distributed.get_rank() if count > 1 else 0, count
        self.scale = RewardScale(self.device, count)

    def update(self, batch):
        rng, shape = torch.Generator().manual_seed(self._fitter.steps), (8, 8)
        whole = {
            key: torch.randn(shape, generator=rng) * torch.arange(1, 9)[:, None]
            for key in ("rewards", "values")
        }
        whole |= {
            "actions": torch.randint(3, shape, generator=rng),
            "dones": torch.rand(shape, generator=rng) < 0.2,
        }
        whole["obs"] = torch.randint(3, (*shape, 1, 1, 12), generator=rng).byte()
        whole |= {"logits": torch.zeros(*shape, 3), "last_value": torch.zeros(8)}
        own = {key: tensor.chunk(self.count)[self.rank] for key, tensor in whole.items()}
        super().update(own | {"rewards": self.scale(own["rewards"], own["rewards"], batch["games"])})
        entry = {
            "rank": self.rank,
            "weights": self.model.table.tolist(),
            "envs": batch["obs"][:, 0, 0, 0, 4:8].tolist(),
        }
        with open(self.config.log, "a") as file:
            file.write(json.dumps({**entry, "pid": os.getpid(), "parent": os.getppid()}) + "\n")


class Notes:
    """A logger."""

    def __init__(self, run, experiment, how=None):
        self.path, self.how = run / "notes", how
        self.note("start", experiment["config"]["lr"])

    def note(self, *entry):
        with self.path.open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def log(self, row):
        if self.how == "slow":
            time.sleep(2)
        fault(self.how)
        self.note("log", row["env_steps"])

    def score(self, result, clip):
        self.note("score", result["episodes"])

"""State that a resume or a rollout must not drop, and episodes that are only cut off."""

import gymnasium
import numpy as np
import pytest
import torch
import toys
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorObservationWrapper, VectorWrapper
from helpers import LAPTOP, batch_of, experiment, to_the_end, toy, trainer_of
from torch import nn

from procgen_kit import load_policy
from procgen_kit.api.launch import train
from procgen_kit.runs.checkpoint import find
from procgen_kit.runs.export import export_folder


class Counting(VectorObservationWrapper):
    seen = 0

    def observations(self, frames):
        self.seen += len(frames)
        return frames

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def test_a_wrappers_state_is_resumed_scored_and_exported(tmp_path):
    def seen(path):
        envs = load_policy(path).make_envs(1, 0)
        while not isinstance(envs, Counting):
            envs = envs.env
        return envs.seen

    for steps in (64, 128):
        train(
            toy(steps=steps, learner_threads=1, wrappers=[f"{__name__}:Counting"]),
            tmp_path / "run",
            machine=LAPTOP,
        )
    export_folder(find(tmp_path / "run"), tmp_path / "export")
    assert seen(tmp_path / "run") == seen(tmp_path / "export") == 128 + 2 * 8  # with two resets of 8 envs


class Normed(toys.Linear):
    def __init__(self, *spaces):
        super().__init__(*spaces)
        self.frozen, self.free = nn.BatchNorm1d(3, affine=True), nn.BatchNorm1d(3)

    def forward(self, obs):
        logits, values = super().forward(obs)
        return self.free(self.frozen(logits + 1) + 1), values


def test_freeze_keeps_a_batch_norms_statistics():
    with trainer_of(toy(model=f"{__name__}:Normed", freeze=["frozen"], steps=128)) as trainer:
        model = to_the_end(trainer).replica.network.model
    assert not model.frozen.running_mean.any()
    assert model.free.running_mean.all()


class Endless(gymnasium.Env):
    """It pays 1 for ever, and shows the steps of its episode. Its time limit is 3."""

    observation_space = gymnasium.spaces.Box(0, 9, (1,), np.float32)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.full(1, self.steps, np.float32), 1.0, False, self.steps == 3, {}


def endless(config, num_envs, seed):
    envs = SyncVectorEnv([Endless] * num_envs, autoreset_mode=AutoresetMode(config["mode"]))
    if config.get("late"):  # as an env that cannot reset single ones
        envs = type("Opaque", (VectorWrapper,), {"unwrapped": None})(envs)
    return envs


class Doubled(VectorObservationWrapper):
    def observations(self, frames):
        return 2 * frames


class Constant(nn.Module):
    def __init__(self, observation_space, action_space, value: float = 0):
        super().__init__()
        self.out = nn.Parameter(torch.tensor([0, 0, value], dtype=torch.float32))

    def forward(self, obs):
        out = self.out.expand(len(obs), 3)
        return out[:, :2], out[:, 2]


def on_endless(env_config, value=0, run="IMPALA", **config):
    model = {"custom_model": f"{__name__}:Constant", "custom_model_config": {"value": value}}
    sizes = {"train_batch_size": 24, "rollout_fragment_length": 12, "gamma": 0.5, "num_workers": 0}
    top = {"env": f"{__name__}:endless", "run": run}
    return experiment(top=top, model=model, env_config=env_config, **sizes | config)


@pytest.mark.parametrize(
    "env_config", [{"mode": "SameStep"}, {"mode": "NextStep"}, {"mode": "NextStep", "late": True}]
)
def test_the_true_value_of_an_endless_task_is_its_own_target_at_a_time_limit(env_config):
    with trainer_of(on_endless(env_config, value=2)) as trainer:
        learner = trainer.replica.learner
        batch = learner._with_final_rewards(batch_of(trainer))
        targets, _ = learner.agent.vtrace(batch["logits"], batch["values"], batch)
    assert batch["dones"].any()
    torch.testing.assert_close(targets, torch.full_like(targets, 2))


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_the_last_observation_passes_through_the_wrappers(mode):
    wrappers = [f"{__name__}:Doubled", "toys:Bribe", {"frame_stack": {"frames": 2}}]
    with trainer_of(on_endless({"mode": mode}, wrappers=wrappers)) as trainer:
        batch = batch_of(trainer)
    assert batch["final_obs"][batch["dones"]].unique(dim=0).tolist() == [[4, 6]]

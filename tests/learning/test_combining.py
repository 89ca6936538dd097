"""Methods that are used together, and the recipe's keys in each of them."""

from dataclasses import dataclass

import pytest
import torch
from helpers import LAPTOP, ROOT, game, shrunk, to_the_end, toy, trainer_of
from learners import learner, network, random_batch, weights_of
from torch import nn

from agents import daac, dqn, drac, impala, plr, ppg, ppo
from procgen_kit import Refused
from procgen_kit.api import launch
from procgen_kit.config.loader import Draft
from procgen_kit.runs.progress import read_rows

SMALL = {"hidden": 16, "width": 4}


class Guessing(nn.Module):
    num_actions = 4

    def __init__(self, *spaces):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.heads = nn.Linear(3, 16), nn.Linear(16, 9)

    def forward(self, obs):
        out = self.heads(self.body(obs[:, 0, 0] / 255).tanh())
        return {"logits": out[:, :4], "values": out[:, 4], "previous_logits": out[:, 5:]}


@pytest.mark.parametrize("method", [impala, ppo, ppg, drac, daac, plr], ids=lambda module: module.__name__)
@pytest.mark.parametrize(
    "key", [{"advantage_memory": 0.9}, {"previous_action_coeff": 1}, {"clip_param": 1e-3}]
)
def test_each_key_of_the_recipe_has_its_effect_in_each_method(method, key):
    def trained(**config):
        options = {"clip_param": 0.2, "sgd_minibatch_size": 8, "lr": 0.01, **config}
        options["env_config"] = {"num_levels": 2, "start_level": 0}
        options["model"] = type(method.Config().model)(f"{__name__}:Guessing")
        mine = learner(method.Agent, network(model=Guessing()), **options)
        for seed in range(2):
            mine.learn(random_batch(seed=seed) | {"levels": torch.zeros(6, 4, dtype=torch.int64)}, 0, 0)
        return weights_of(mine)["body.weight"]

    assert torch.equal(trained(), trained())
    assert not torch.allclose(trained(), trained(**key), atol=1e-5)


@pytest.mark.parametrize("run", ["PPO", "PPG", "DrAC", "DAAC", "PLR", ["PPG", "PLR", "DrAC"]])
def test_every_method_takes_the_recipe(run):
    experiment, _ = Draft.read(ROOT / "experiments/cpu.yaml").with_values({"run": run}).check()
    assert (experiment.config.advantage_memory, experiment.config.previous_action_coeff) == (0.98, 0.2)


def test_methods_run_together_in_any_order_and_resume(tmp_path):
    def experiment(run, steps):
        options = {
            "aux_interval": 2,
            "aux_epochs": 1,
            "env_config.num_levels": 4,
            "env_config.env_name": "starpilot",
        }
        draft = shrunk("cpu", steps, **{"model.custom_model_config": SMALL}).draft
        return draft.with_values({"run": run, **{f"config.{key}": v for key, v in options.items()}}).check()[
            0
        ]

    launch.train(experiment(["PPG", "PLR", "DrAC"], 128), tmp_path, machine=LAPTOP)
    summary = launch.train(
        experiment("DrAC, PPO, PPG, PLR".replace("PPO, ", ""), 256), tmp_path, machine=LAPTOP
    )
    assert summary["updates"] == 2
    row = read_rows(tmp_path)[-1]
    assert all(row[f"learner/{name}"] > 0 for name in ("aux_kl", "levels_seen", "aug_kl", "previous_action"))


@pytest.mark.parametrize("parents", [(ppg, plr), (plr, ppg)])
def test_a_class_that_inherits_from_several_runs_them_all_with_each_ones_defaults(parents):
    @dataclass
    class Config(*(each.Config for each in parents)):
        mine: int = 1

    for body in ({}, {"Config": Config}):
        agent = type("Agent", tuple(each.Agent for each in parents), body)
        config = agent.Config()
        assert (config.num_sgd_iter, config.vf_clip_param, config.staleness_coeff) == (1, None, 0.1)
    assert config.mine == 1
    mine = learner(agent, aux_interval=1, env_config={"num_levels": 3, "start_level": 0})
    logged = mine.learn(random_batch() | {"levels": torch.ones(6, 4, dtype=torch.int64)}, 0, 0)
    assert (logged["levels_seen"], "aux_kl" in logged) == (1, True)


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        (["DAAC", "PPG"], "predicts advantages"),
        (["DQN", "PLR"], "would never run"),
        (["PPO", "RandomPolicy"], "would never run"),
        ([], "is empty"),
    ],
)
def test_a_combination_that_cannot_work_is_refused(run, reason):
    with pytest.raises(Refused, match=reason):
        toy({"run": run})


def test_a_parent_that_would_skip_anothers_step_is_refused():
    class Own(ppo.Agent):
        def update(self, batch):
            self.fit(self.steps_with_targets(batch), self.loss)

    for parents in ((Own, plr.Agent), (plr.Agent, Own), (ppg.Agent, dqn.Agent)):
        with pytest.raises(Refused, match="would never run"):
            type("Agent", parents, {})
    type("Agent", (Own, drac.Agent), {})  # it still calls `loss`


@pytest.mark.parametrize(
    ("run", "config"),
    [
        ("IMPALA", {"advantage_memory": 0.9}),
        ("DAAC", {"vf_loss_coeff": 3}),
        ("PPG", {"aux_buffer_steps": 128, "aux_interval": 2}),
        ("IMPALA", {"normalize_rewards_gamma": 0.9}),
    ],
)
def test_a_key_that_can_have_no_effect_is_refused(run, config):
    with pytest.raises(Refused, match=f"{next(iter(config))}: can have no effect"):
        toy({"run": run}, **config)


def test_bare_defaults_are_the_authors():
    bare = {run: game(top={"run": run}).config for run in ("PPO", "PPG")}
    assert all(
        (each.normalize_rewards, each.normalize_rewards_gamma) == (True, 0.99) for each in bare.values()
    )
    assert (bare["PPG"].aux_epochs, bare["PPG"].model.custom_model_config) == (6, {"auxiliary_value": True})
    assert ppg.Agent.stored_frames(bare["PPG"]) == 32 * 128
    with trainer_of(toy({"run": "PPG"}, steps=64)) as trainer:  # a model without that option
        assert to_the_end(trainer).counters.updates == 1

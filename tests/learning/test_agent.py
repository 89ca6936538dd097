"""What an agent may call and keep."""

import copy
from collections import Counter, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import LAPTOP, game, to_the_end, toy, trainer_of
from learners import learner, network, random_batch, weights_of
from torch import nn

from agents import daac, dqn, impala, ppo
from models import focus_cnn, impala_cnn, small_cnn
from procgen_kit.api import launch
from procgen_kit.system.errors import Failed, Refused


def resumed(first, agent, **config):
    second = learner(agent, **config)
    second.network.copy_weights(first.network)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    return second


def test_rows_with_other_keys_are_another_buffer():
    def fill(agent, start):
        numbers = torch.arange(start, start + 2)
        return agent.remember({"x": -numbers, "y": numbers}, 3)["x"].tolist(), agent.remember(
            {"x": numbers}, 5
        )["x"].tolist()

    first = learner(impala.Agent)
    assert first.agent.remember({"x": torch.tensor([9])}, 5)["x"].tolist() == [9]
    assert fill(first.agent, 1) == ([-1, -2], [9, 1, 2])
    assert fill(resumed(first, impala.Agent).agent, 3) == ([-4, -2, -3], [9, 1, 2, 3, 4])
    assert (first.agent.state["filled"], first.agent.state["x+y/filled"]) == (3, 2)
    with pytest.raises(ValueError, match="keys of its own"):
        first.agent.remember({"x": torch.tensor([9])}, 7)


@pytest.mark.parametrize("threads", [1, 2])
def test_extra_modules_train_in_train_mode(threads):
    class Mine(impala.Agent):
        def __init__(self, *args):
            super().__init__(*args)
            self.head = nn.Sequential(nn.BatchNorm1d(16), nn.Dropout(0.5))
            self.optimizer = self.new_optimizer(self.model, self.head)

        def update(self, batch):
            self.fit(batch, self.own_loss, optimizer=self.optimizer)

        def own_loss(self, logits, values, batch):
            out = self.head(batch["model/features"].flatten(0, 1)) + 0
            return {"loss": (out - 1).square(), "dropped": out == 0}

    mine = learner(Mine, network(threads))
    nn.init.ones_(mine.agent.head[0].bias)
    assert mine.learn(random_batch(), 0, 0)["dropped"] == pytest.approx(0.5, abs=0.1)
    assert (mine.agent.head[0].num_batches_tracked, mine.agent.head.training) == (threads, False)


def test_fit_takes_no_epochs_a_rate_and_a_hook_and_returns_its_terms():
    mine = learner(ppo.Agent, sgd_minibatch_size=8, lr=0.5)
    agent, before, seen = mine.agent, weights_of(mine), []
    steps = agent.steps_with_targets(random_batch())
    assert (agent.fit(steps, agent.loss, epochs=0), mine.fitter.steps) == ({}, 0)
    terms = agent.fit(steps, agent.loss, epochs=2, lr=0, after_step=lambda: seen.append(mine.fitter.steps))
    torch.testing.assert_close(weights_of(mine), before, atol=0, rtol=0)
    logged = mine.fitter.metrics.read()
    assert (seen, logged["lr"], logged["loss"]) == ([1, 2, 3, 4, 5, 6], 0, terms["loss"].item())
    agent.fit(steps, agent.loss, epochs=1)
    assert mine.fitter.metrics.read()["lr"] == 0.5


def test_terms_of_two_losses_are_logged_apart_and_each_is_checked():
    two = learner(daac.Agent, value_epochs=2)
    logged = two.learn(random_batch(), 0, 0)
    assert logged["loss_2"] == logged["value_loss"]
    assert logged["loss"] == pytest.approx(
        logged["policy_loss"] - 0.01 * logged["entropy"] + 0.25 * logged["advantage_loss"]
    )
    two.agent.value_loss = lambda values, *_: values * torch.nan if values.requires_grad else values
    with pytest.raises(Failed, match="loss_2 = nan"):
        two.learn(random_batch(), 0, 0)


class Recurrent(nn.Module):
    memory_size = 2

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(3))

    def forward(self, obs, past):
        return {"logits": self.logits.expand(len(obs), 3), "memory": past["memory"] + 1}


@pytest.mark.parametrize(
    ("agent", "minibatch", "said"),
    [("DAAC", 32, "no memory of its own"), ("DQN", 32, "have no memory"), ("PPO", 4, "splits an unroll")],
)
def test_a_users_recurrent_model_is_known_as_one(agent, minibatch, said):
    with pytest.raises(Refused, match=said):
        launch.train(
            toy({"run": agent}, f"{__name__}:Recurrent", sgd_minibatch_size=minibatch), machine=LAPTOP
        )


def test_an_agent_reads_the_steps_and_updates_so_far(tmp_path):
    seen = []
    for steps in (128, 192):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                impala.Agent,
                "update",
                lambda it, batch: seen.append((it.progress.env_steps, it.progress.updates)),
            )
            launch.train(toy(steps=steps), tmp_path, machine=LAPTOP)
    assert seen == [(0, 0), (64, 1), (128, 2)]


class Tally:
    def __init__(self):
        self.held = {}

    def state_dict(self):
        return self.held

    def load_state_dict(self, held):
        self.held = held


class Scheduling(ppo.Agent):
    def __init__(self, *args):
        super().__init__(*args)
        self.own, self.tally = torch.optim.Adam(self.model.parameters(), 1.0), Tally()
        schedulers = torch.optim.lr_scheduler
        self.schedules = [schedulers.ExponentialLR(self.own, 0.5), schedulers.MultiStepLR(self.own, [3])]

    def update(self, batch):
        self.own.step()
        for schedule in self.schedules:
            schedule.step()
        self.tally.held = {1: (np.arange(2), torch.ones(1)), "best": -np.inf, "counts": Counter("aab")}


def test_whatever_has_a_state_dict_is_saved_and_the_real_rate_is_logged(caplog):
    first = learner(Scheduling)
    rates = [first.learn(random_batch(), 0, 0)["lr"] for _ in range(2)]
    second = resumed(first, Scheduling)
    np.testing.assert_equal(second.agent.tally.held, first.agent.tally.held)
    rates += [second.learn(random_batch(), 0, 0)["lr"] for _ in range(2)]
    assert rates == pytest.approx([1, 0.5, 0.25, 0.0125])
    assert caplog.text == ""


def test_plain_attributes_resume_and_one_that_cannot_is_named_once(caplog):
    class Counting(impala.Agent):
        constant = 5

        def __init__(self, *args):
            super().__init__(*args)
            self.count, self.mean, self.fixed, self._scratch = 0, torch.zeros(()), self.constant, 0
            self.history, self.visits = deque(maxlen=2), Counter()
            self.rng, self.tally = np.random.default_rng(0), SimpleNamespace(total=0)

        def update(self, batch):
            self.count, self._scratch = self.count + 1, self._scratch + 1
            self.mean += 1
            self.history.append(self.rng.random())
            self.visits[1, "a"] += 1
            self.tally.total += 1

    first = learner(Counting)
    for _ in range(3):
        first.learn(random_batch(), 0, 0)
        saved = copy.deepcopy(first.state_dict())
    assert [record.args[0] for record in caplog.records] == ["tally"]
    Counting.constant = 6
    second = learner(Counting)
    second.load_state_dict(saved)
    for each in (first, second):
        each.learn(random_batch(), 0, 0)
    resumed = second.agent
    assert (resumed.count, resumed.mean, resumed.visits, resumed.visits["new"]) == (4, 4, {(1, "a"): 4}, 0)
    assert (resumed.history, resumed.fixed, resumed._scratch) == (first.agent.history, 6, 1)


@pytest.mark.parametrize("module", [focus_cnn, impala_cnn, small_cnn])
def test_a_shipped_model_gives_named_outputs(module):
    frames = torch.zeros(2, 64, 64, 3, dtype=torch.uint8)
    model = module.Model(frames[0], network().spaces[1], hidden=32)
    outputs = model(frames)
    torch.testing.assert_close(model.policy(outputs["features"]), outputs["logits"])


@pytest.mark.parametrize(("period", "copies"), [(30, 8), (8, 30), (48, 5)])
def test_dqns_target_period_is_not_rounded_to_batches(period, copies):
    value_based, made = (
        learner(dqn.Agent, target_network_update_freq=period, num_sgd_iter=1, sgd_minibatch_size=8),
        [],
    )
    value_based.agent.target.register_load_state_dict_post_hook(
        lambda *_: made.append(value_based.fitter.steps)
    )
    for _ in range(10):
        value_based.learn(random_batch(), 0, 0)
    assert len(made) == copies


def test_the_reward_normaliser_has_a_discount_of_its_own():
    sums = {}
    for gamma, own in ((0.9, None), (0.5, 0.9), (0.5, None)):
        with trainer_of(
            toy(steps=64, gamma=gamma, normalize_rewards=True, normalize_rewards_gamma=own)
        ) as trainer:
            sums[gamma, own] = to_the_end(trainer).replica.learner.reward_scale.sums.tolist()
    assert sums[0.9, None] == sums[0.5, 0.9] != sums[0.5, None]


def test_frozen_layers_stay_and_a_prefix_must_match():
    with trainer_of(game(freeze=["convolutions"], optimizer="muon", weight_decay=0.1)) as trainer:
        before, after = weights_of(trainer.replica.learner), weights_of(to_the_end(trainer).replica.learner)
    assert all(torch.equal(before[key], after[key]) == key.startswith("convolutions") for key in before)
    with pytest.raises(Refused, match="Did you mean `dense`"):
        launch.train(game(freeze=["dence"]), machine=LAPTOP)

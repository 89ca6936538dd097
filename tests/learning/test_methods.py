"""Each shipped method shows its mechanism on a toy task, beside a twin that lacks it."""

import copy

import numpy as np
import pytest
import torch
import toys
from helpers import LAPTOP, batch_of, game, shrunk, to_the_end, toy, trainer_of
from learners import learner, network, random_batch, weights_of

from agents import dqn, drac, impala, plr, ppg
from models import impala_cnn
from procgen_kit import load_policy, make_envs
from procgen_kit.api import launch
from procgen_kit.config.keys import Augment
from procgen_kit.runs import checkpoint
from procgen_kit.scoring.rollout import rollout
from procgen_kit.system.errors import Failed, Refused

LSTM = {"use_lstm": True, "lstm_cell_size": 16, "lstm_use_prev_action_reward": True}


def recalling(agent, lstm, **options):
    experiment = toy({"run": agent, "env": "toys:recall"}, "toys:Dense", learner_threads=1, **options)
    vars(experiment.config.model).update(LSTM if lstm else {})
    return experiment


@pytest.mark.parametrize("lstm", [True, False])
@pytest.mark.parametrize(
    ("agent", "steps", "lr", "options"),
    [("IMPALA", 40_960, 0.01, {}), ("PPO", 20_480, 0.005, {"sgd_minibatch_size": 128})],
)
def test_only_an_lstm_recalls_a_cue(tmp_path, agent, steps, lr, options, lstm):
    # At a constant rate the net can forget a cue in its last updates, on one processor and not on another.
    falling = [[0, lr], [steps, 0]]
    experiment = recalling(agent, lstm, steps=steps, lr_schedule=falling, train_batch_size=256, **options)
    assert launch.train(experiment, tmp_path, machine=LAPTOP)["error"] is None
    policy = load_policy(tmp_path)
    envs, total = policy.wrap(toys.recall({}, 50, 0)), 0
    obs, _ = envs.reset()
    for _ in range(2 * toys.EPISODE):
        obs, rewards, *_ = envs.step(policy.act(obs))
        total += rewards.mean() / 2
    for share in (total, rollout(tmp_path, 100)["mean_return"]):
        assert share > 0.8 if lstm else share < 0.5  # recalling two cues of the three gives 0.67


def test_memory_lasts_across_unrolls_and_ends_with_an_episode():
    with trainer_of(recalling("IMPALA", True)) as trainer:
        first, second, agent = batch_of(trainer), batch_of(trainer), trainer.replica.learner.agent
    assert second["starts"][0].tolist() == [step % toys.EPISODE == 0 for step in range(8, 16)]
    assert torch.equal(second["prev_actions"][:, 0], first["actions"][:, -1])
    assert torch.equal(second["prev_actions"][:, 1:], (second["actions"] * ~second["dones"])[:, :-1])
    for batch in (first, second):
        again = agent.reevaluate(batch)
        torch.testing.assert_close(again, {key: batch[key] for key in again})
    other_past = agent.reevaluate(second | {"memory": second["memory"] + 1})["logits"]
    assert [torch.equal(other_past[:, t], again["logits"][:, t]) for t in range(8)] == [False] * 2 + [
        True
    ] * 6
    with pytest.raises(ValueError, match="whole unrolls"):
        agent.evaluate(first["last_obs"])


def test_the_lstm_sees_the_previous_action_and_reward():
    experiment = recalling("IMPALA", True)
    experiment.env = "toys:cues"
    with trainer_of(experiment) as trainer:
        batch, agent = batch_of(trainer), trainer.replica.learner.agent
    assert torch.equal(batch["prev_rewards"][:, 1:], (batch["rewards"] * ~batch["dones"])[:, :-1])
    for key in ("prev_actions", "prev_rewards"):
        assert not torch.allclose(agent.reevaluate(batch | {key: 0 * batch[key]})["logits"], batch["logits"])


def tiny_model(**options):
    torch.manual_seed(0)
    return impala_cnn.Model(np.zeros((16, 16, 3)), network().spaces[1], (4,), hidden=16, **options)


@pytest.mark.parametrize("published", [True, False])
def test_ppg_lets_values_shape_the_features_only_in_its_auxiliary_phase(published):
    features = {}
    for weight in (0.0, 5.0):
        net = network(model=tiny_model(auxiliary_value=published))
        phasic = learner(ppg.Agent, net, vf_loss_coeff=weight, grad_clip=None, aux_interval=2, beta_clone=0)
        phasic.learn(random_batch(), 0, 0)
        features[weight] = net.model.body[0].weight.clone()
    assert torch.equal(*features.values()) == published
    phasic.agent.store({key: phasic.agent.state[key].clone() for key in ("obs", "actions", "targets")})
    phasic.agent.auxiliary_phase()
    assert not torch.equal(net.model.body[0].weight, features[5.0])


def test_ppg_holds_the_policy_still_and_takes_masked_actions():
    moved = {}
    for weight in (0.0, 100.0):
        model = tiny_model()
        model.policy.weight.data *= 100
        mask = torch.tensor([0, 0, 0, -torch.inf])
        model.policy.register_forward_hook(lambda module, inputs, logits, mask=mask: logits + mask)
        phasic = learner(ppg.Agent, network(model=model), aux_interval=1, aux_epochs=30, beta_clone=weight)
        batch = random_batch()
        moved[weight] = phasic.learn(batch | {"actions": batch["actions"] % 3}, 0, 0)["aux_kl"]
    assert 0 < moved[100] < moved[0] / 5


def test_drac_makes_outputs_invariant_and_takes_its_ratio_on_the_played_frames():
    change = {}
    for weight in (0.0, 10.0):
        options = {"aug_coeff": weight, "augment": Augment(translate=4), "num_sgd_iter": 1, "lr": 3e-3}
        regularised, batch = learner(drac.Agent, network(2, tiny_model()), **options), random_batch()
        regularised.network.model.policy.weight.data *= 100
        batch |= regularised.agent.reevaluate(batch)
        metrics = [regularised.learn(batch, 0, 0) for _ in range(40)]
        assert metrics[0]["approx_kl"] < 1e-6 < metrics[0]["aug_kl"]
        change[weight] = np.array([metrics[-1]["aug_kl"], metrics[-1]["aug_value_loss"]])
    assert (change[10] < change[0] / 4).all()


def test_augmentation_in_a_loss_is_the_same_on_every_run():
    twins = [learner(drac.Agent, network(3), num_sgd_iter=5) for _ in range(2)]
    for each in twins:
        each.learn(random_batch(), 0, 0)
    torch.testing.assert_close(*map(weights_of, twins), atol=0, rtol=0)


@pytest.mark.parametrize("weight", [0.25, 0.0])
def test_daac_trains_two_networks_apart(weight):
    options = {
        "sgd_minibatch_size": 32,
        "value_epochs": 3,
        "advantage_coeff": weight,
        "gamma": 0.5,
        "lr": 0.003,
    }
    with trainer_of(toy({"run": "DAAC"}, "toys:Dense", steps=1280, learner_threads=1, **options)) as trainer:
        agent, head = (
            trainer.replica.learner.agent,
            trainer.replica.learner.network.model.value.weight.clone(),
        )
        to_the_end(trainer)
    assert not set(agent.policy_optimizer.parameters) & set(agent.critic_optimizer.parameters)
    assert [each.state[0]["step"] for each in (agent.policy_optimizer, agent.critic_optimizer)] == [40, 120]
    # Only the advantage loss reaches the advantage head, and only the critic knows the values.
    assert (
        torch.equal(agent.model.value.weight, head) == (not agent.action_offsets.weight.any()) == (not weight)
    )
    frames = torch.zeros(1, 1, 1, 12, dtype=torch.uint8)
    assert agent.forward(frames, agent.critic)["values"] > 0.5 + agent.forward(frames)["values"]


def replayed(**options):
    """How often each of five levels is drawn over many updates, if the first always has the most to learn."""
    agent, rng = learner(plr.Agent, env_config={"num_levels": 5}, **options).agent, np.random.default_rng(0)
    agent.note_scores(torch.arange(2), torch.tensor([9.0, 1.0]))
    assert agent.next_level_weights()[2:].sum() / agent.next_level_weights().sum() == pytest.approx(3 / 5)
    agent.note_scores(torch.arange(5), torch.tensor([9.0, 1, 2, 3, 4]))
    counts = np.zeros(5)
    for _ in range(300):
        weights = agent.next_level_weights().double().numpy()
        counts[level := rng.choice(5, p=weights / weights.sum())] += 1
        agent.note_scores(torch.tensor([level]), agent.state["scores"][[level]])
    return counts


def test_plr_replays_high_scores_and_comes_back_to_stale_levels():
    assert replayed()[0] > 240
    assert replayed(replay_temperature=1e6)[0] < 90
    assert replayed().min() > 0
    assert replayed(staleness_coeff=0).min() == 0


def test_chosen_levels_are_played_and_no_others():
    experiment = game(
        levels=4, top={"run": "PLR"}, steps=10**6, rollout_fragment_length=64, train_batch_size=256
    )
    experiment.config.env_config["start_level"] = 50
    with trainer_of(experiment) as trainer:
        trainer.replica.learner.agent.level_weights = torch.tensor([0.0, 1, 0, 3])
        batches = [batch_of(trainer) for _ in range(8)]
        trainer.replica.learner.agent.level_weights = torch.zeros(4)
        with pytest.raises(Failed, match="not all 0"):
            batch_of(trainer)
    levels, dones = (torch.cat([batch[key] for batch in batches], 1) for key in ("levels", "dones"))
    assert levels.unique().tolist() == [51, 53]
    assert dones[:, :-1][levels[:, 1:] != levels[:, :-1]].all()
    assert (levels[:, 1:] != levels[:, :-1]).any()
    first = first_frame_of(int(levels[0, 0]))
    assert np.array_equal(batches[0]["obs"][0, 0], first)
    with pytest.raises(Refused, match="num_levels"):
        launch.train(game(top={"run": "PLR"}), machine=LAPTOP)


def first_frame_of(level):
    return make_envs({"env_name": "starpilot", "num_levels": 1, "start_level": level}, 1, 0).reset()[0][0]


def test_dqn_explores_in_training_and_is_greedy_when_scored(tmp_path):
    options = {
        "sgd_minibatch_size": 32,
        "final_epsilon": 0.6,
        "epsilon_timesteps": 1000,
        "lr": 0.02,
        "gamma": 0.5,
    }
    experiment = toy({"run": "DQN"}, steps=2560, target_network_update_freq=128, buffer_size=640, **options)
    summary = launch.train(experiment, tmp_path, machine=LAPTOP)
    assert summary["mean_return"] / toys.EPISODE == pytest.approx(0.4 + 0.6 / 3, abs=0.07)
    assert set(rollout(tmp_path, 50)["returns"]) == {toys.EPISODE}
    frames = checkpoint.find(tmp_path).tensors().training["agent/obs"]
    assert (frames.dtype, frames.shape[:2]) == (torch.uint8, (80, 9))


def test_dqns_targets_are_double_and_n_step():
    value_based = learner(dqn.Agent, gamma=0.5, target_network_update_freq=48)
    agent, dones = value_based.agent, torch.tensor([[False, True, False, False, False, False]])
    found = agent.n_step_returns({"rewards": torch.tensor([[1.0, 2, 4, 8, 16, 32]]), "dones": dones})
    assert found["returns"].tolist() == [[2, 2, 12, 24, 32, 32]]
    assert found["discounts"].tolist() == [[0, 0, 0.125, 0.125, 0.25, 0.5]]

    before = weights_of(value_based)
    value_based.learn(random_batch(), 0, 0)
    torch.testing.assert_close(agent.target.state_dict(), before, atol=0, rtol=0)
    value_based.learn(random_batch(), 0, 0)
    torch.testing.assert_close(agent.target.state_dict(), weights_of(value_based), atol=0, rtol=0)

    for model, logits in ((agent.model, [1.0, 0, 0, 0]), (agent.target, [0.5, 3, -3.5, 0])):
        for parameter in model.parameters():
            parameter.data.zero_()
        model.policy.bias.data = torch.tensor(logits)
    step = {"next_obs": random_batch()["last_obs"][:1], "actions": torch.tensor([0])}
    step |= {"returns": torch.zeros(1), "discounts": torch.ones(1)}
    assert (
        agent.loss(torch.zeros(1, 4), torch.zeros(1), step)["loss"] == 0.5 * 0.5**2
    )  # not the target's best, 3


def test_a_buffer_that_cannot_fit_is_refused():
    with pytest.raises(Refused, match=r"buffer of 12\d\.\d GiB"):
        launch.train(shrunk("dqn", buffer_size=10**7), machine=LAPTOP)


def test_a_buffer_overwrites_its_oldest_rows_and_resumes():
    first, second = learner(impala.Agent), learner(impala.Agent)
    assert first.agent.remember({"x": torch.arange(3)}, 5)["x"].tolist() == [0, 1, 2]
    second.load_state_dict(first.state_dict())
    assert second.agent.remember({"x": torch.arange(3, 7)}, 5)["x"].tolist() == [5, 6, 2, 3, 4]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lstm", "ppg", "drac", "daac", "plr", "dqn"])
def test_each_method_resumes_with_all_its_state(tmp_path, name):
    experiment = shrunk(name, 700, **({"aux_interval": 2} if name == "ppg" else {}))
    with trainer_of(experiment) as first, trainer_of(experiment.with_config(seed=1)) as second:
        for _ in range(3):
            first.step()
        first.save(tmp_path)
        second.load(checkpoint.Checkpoint(tmp_path))
        assert second.counters == first.counters
        batch, results = batch_of(first), []
        for each in (
            first.replica.learner,
            second.replica.learner,
        ):  # whatever was left out would change the next update
            torch.manual_seed(0)
            each.fitter.seed(0)
            each.fitter.steps = 0
            results.append(copy.deepcopy((each.learn(batch, 384, 0), weights_of(each), each.state_dict())))
        torch.testing.assert_close(*results, atol=0, rtol=0, equal_nan=True)
        assert to_the_end(second).counters.env_steps == second.counters.trained_steps == 640
    assert len(rollout(tmp_path, 2, conditions={"config.env_config.env_name": "bigfish"})["returns"]) == 2


def test_an_agents_own_torch_objects_are_saved():
    class Mine(impala.Agent):
        def __init__(self, *args):
            super().__init__(*args)
            self.probe, self.gain = torch.nn.Linear(4, 1), torch.nn.Parameter(torch.ones(()))
            self.optimizer = torch.optim.RMSprop([*self.probe.parameters(), self.gain])
            self.scored_model = copy.deepcopy(self.model)

        def update(self, batch):
            super().update(batch)
            self.optimizer.zero_grad()
            (self.gain * self.probe(batch["logits"])).square().mean().backward()
            self.optimizer.step()

    first, second = learner(Mine), learner(Mine)
    first.learn(random_batch(), 0, 0)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    for each in (first, second):
        each.learn(random_batch(), 0, 0)
    assert second.agent.gain == first.agent.gain != 1
    torch.testing.assert_close(weights_of(first), weights_of(second))
    assert first.scored_model is not first.network.model


@pytest.mark.parametrize("threads", [1, 2])
def test_whatever_a_loss_calls_works_or_says_what_to_use(caplog, threads):
    class Curious(impala.Agent):
        def loss(self, logits, values, batch):
            frames = batch["obs"].flatten(0, 1)
            without, named = self.evaluate(frames)[1], self.forward(frames)["values"]
            assert (without.requires_grad, named.requires_grad) == (False, True)
            self.log_metric("gap", (without - values.flatten()).abs())
            return super().loss(logits, values, batch)

    class Nested(impala.Agent):
        def loss(self, logits, values, batch):
            self.fit(batch, super().loss)

    assert learner(Curious, network(threads)).learn(random_batch(), 0, 0)["gap"] < 1e-5
    assert caplog.text.count("Use forward()") == 1
    with pytest.raises(Failed, match=r"Call it in update\(\)"):
        learner(Nested, network(threads)).learn(random_batch(), 0, 0)


def test_initial_weights(tmp_path):
    launch.train(game(), tmp_path / "source", machine=LAPTOP)
    source = load_policy(tmp_path / "source").model.state_dict()
    tuned = {"initial_weights": str(tmp_path / "source"), "lr": 0, "seed": 5}
    assert launch.train(game("bigfish", **tuned), tmp_path / "run", machine=LAPTOP)["env_steps"] == 256
    torch.testing.assert_close(load_policy(tmp_path / "run").model.state_dict(), source, atol=0, rtol=0)
    with pytest.raises(Refused, match=r"policy\.weight: \[15, 256\] there, \[11, 256\] here"):
        launch.train(game(wrappers=["merge_actions"], **tuned), machine=LAPTOP)
    (tmp_path / "source").rename(tmp_path / "gone")
    assert launch.train(game("bigfish", steps=384, **tuned), tmp_path / "run", machine=LAPTOP)["updates"] == 3

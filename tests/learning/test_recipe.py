"""What cpu.yaml adds to IMPALA."""

import pytest
import torch
from learners import learner, network, random_batch

from agents import impala
from models import focus_cnn
from procgen_kit import Refused


@pytest.mark.parametrize(("memory", "deviation"), [(0, 1), (0.98, 0.0014)])
def test_a_batch_of_faint_noise_is_not_blown_up_to_full_size(memory, deviation):
    agent = learner(impala.Agent, clip_param=0.2, advantage_memory=memory).agent
    signs = torch.tensor([1.0, -1.0])
    torch.testing.assert_close(agent.scaled_advantages(5 + 3 * signs), signs)
    assert agent.scaled_advantages(0.003 * signs)[0] == pytest.approx(deviation, rel=0.02)


def test_the_value_loss_is_scaled_as_the_advantages_are():
    plain, slow = (learner(impala.Agent, clip_param=0.2, advantage_memory=each) for each in (0, 0.5))
    batch = random_batch()
    deviation = plain.agent.targets(batch["logits"], batch["values"], batch)[1].std(correction=0).item()
    before, after = (each.learn(batch, 0, 0) for each in (plain, slow))
    assert after["value_loss"] == pytest.approx(before["value_loss"] / deviation)
    assert after["policy_loss"] == pytest.approx(before["policy_loss"], abs=1e-6)


class Guesser(torch.nn.Linear):
    """It reads the previous action from a frame's first pixel."""

    def forward(self, obs):
        logits = super().forward(obs[:, 0, 0] / 255)
        return {"logits": logits, "previous_logits": 30 * torch.eye(4)[obs[:, 0, 0, 0].long()]}


@pytest.mark.parametrize("clip", [None, 0.2])
def test_the_previous_action_is_asked_for_only_within_an_unroll_and_an_episode(clip):
    def error(shift):
        batch = random_batch()
        batch["obs"][:, :, 0, 0, 0] = (batch["actions"] + batch["dones"]).roll(shift, 1) % 4
        model = Guesser(3, 4)
        model.register_forward_pre_hook(lambda _, inputs: (inputs[0].clamp(max=3),))
        taught = learner(impala.Agent, network(model=model), clip_param=clip, previous_action_coeff=1)
        return taught.learn(batch, 0, 0)["previous_action"]

    assert error(1) < 1e-6
    assert error(0) > 5


def test_a_model_that_makes_no_guess_is_refused():
    with pytest.raises(Refused, match=r"previous_action_coeff.*focus_cnn"):
        learner(impala.Agent, previous_action_coeff=1).learn(random_batch(), 0, 0)


@pytest.mark.parametrize(("row", "column"), [(0, 9), (5, 4)])
def test_a_sharp_focus_cuts_out_the_window_around_it(row, column):
    maps = torch.randn(1, 2, 8, 10)
    window = focus_cnn._around(maps, torch.eye(8)[[row]], torch.eye(10)[[column]])
    expected = torch.nn.functional.pad(maps, [3] * 4)[..., row : row + 7, column : column + 7]
    torch.testing.assert_close(window.view(7, 7, 2).flip(0, 1), expected[0].permute(2, 1, 0))

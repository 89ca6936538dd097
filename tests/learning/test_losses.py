import math

import pytest
import torch

from procgen_kit import losses

LOGITS = torch.tensor([[0.25, 0.75, 0.0]]).log()  # the third action is masked


def test_the_terms_of_a_distribution():
    uniform = torch.zeros(1, 3)
    assert losses.log_prob(LOGITS, torch.tensor([1])).item() == pytest.approx(math.log(0.75))
    assert losses.entropy(LOGITS).item() == pytest.approx(0.25 * math.log(4) + 0.75 * math.log(4 / 3))
    assert losses.kl_divergence(LOGITS, uniform).item() == pytest.approx(
        math.log(3) - losses.entropy(LOGITS).item()
    )
    assert losses.approx_kl(torch.tensor([1.0, 2.0]).log()).tolist() == pytest.approx([0, 1 - math.log(2)])


def test_the_clipped_surrogate_is_the_worse_of_two():
    ratios, advantages = torch.tensor([2.0, 2.0, 0.5, 0.5, 1.1]), torch.tensor([1.0, -1, 1, -1, 3])
    assert losses.clipped_surrogate(ratios, advantages, 0.2).tolist() == pytest.approx(
        [-1.2, 2, -0.5, 0.8, -3.3]
    )


def test_the_value_loss():
    values, targets = torch.tensor([0.5, -1.0]), torch.ones(2)
    assert losses.value_loss(values, targets).tolist() == [0.125, 2]
    assert losses.value_loss(values, targets, torch.zeros(2), 0.2).tolist() == pytest.approx([0.32, 2])


def test_vtrace_on_two_steps():
    log_rhos, rewards, values = torch.tensor([[[0.5, 2.0]], [[1.0, 2.0]], [[3.0, 1.0]]])
    found = losses.vtrace(log_rhos.log(), rewards, torch.full((1, 2), 0.5), values, torch.tensor([4.0]))
    assert [each.tolist() for each in found] == [[[3, 4]], [[0, 3]]]

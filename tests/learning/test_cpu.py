"""bfloat16 and oneDNN's layout."""

import copy
from dataclasses import replace

import pytest
import torch
from helpers import LAPTOP, game, trainer_of
from learners import learner, network, random_batch, weights_of
from torch import nn

from agents import impala
from models import small_cnn
from procgen_kit.api import launch
from procgen_kit.scoring.rollout import rollout
from procgen_kit.training.plan import make_plan

WITH_BFLOAT16 = replace(LAPTOP, cpu_bfloat16=True)


def pooling(change=lambda x: x):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.conv, self.heads = nn.Conv2d(3, 4, 3, padding=1), nn.Linear(4, 5)
            self.pools = nn.Sequential(
                nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(2), nn.MaxPool2d(2), nn.MaxPool2d(2)
            )

        def forward(self, obs):
            out = self.heads(self.pools(change(self.conv(obs.permute(0, 3, 1, 2) / 255))).flatten(1))
            return out[:, 1:], out[:, 0]

    return Model()


def doubles_a_view(x):
    x[:, 0].mul_(2)
    return x


@pytest.mark.parametrize(
    ("make", "is_used"),
    [
        (lambda: network().model, True),
        (pooling, True),
        (lambda: pooling(lambda x: x.relu_() + x), True),
        (lambda: pooling(doubles_a_view), False),
        (lambda: pooling(nn.functional.gelu), False),
    ],
)
def test_onednns_layout_changes_no_result_and_is_used_where_it_pays(make, is_used):
    plain, fast = (learner(impala.Agent, network(2, make(), onednn=on)) for on in (False, True))
    for each in (plain, fast) * 2:
        each.learn(random_batch(), 0, 0)
    torch.testing.assert_close(weights_of(fast), weights_of(plain), atol=2e-5, rtol=0)
    assert fast.network._backends[0].onednn == is_used


def test_a_hook_gets_ordinary_tensors():
    net, kept = network(1, pooling(), onednn=True), []
    net.model.conv.register_forward_hook(lambda module, inputs, output: kept.append(output))
    net.infer({"obs": random_batch()["last_obs"]})
    assert [each.is_mkldnn for each in kept] == [False]


def test_auto_takes_bfloat16_only_where_it_is_native():
    assert [make_plan(game(), each).experiment.config.precision for each in (LAPTOP, WITH_BFLOAT16)] == [
        "float32",
        "bfloat16",
    ]


class Wide(small_cnn.Model):
    """NumPy has no bfloat16."""

    def __init__(self, observation_space, action_space, when: str):
        super().__init__(observation_space, action_space)
        self.when = when

    def run_heads(self, features, past):
        if self.when == "always" or (self.when == "training" and self.training):
            features.detach().numpy()
        if self.when == "backward" and features.requires_grad:
            features.register_hook(lambda gradient: torch.from_numpy(gradient.numpy()))
        return super().run_heads(features, past)


@pytest.mark.parametrize("when", ["always", "training", "backward"])
def test_a_model_that_cannot_run_in_bfloat16_still_trains_under_auto(tmp_path, caplog, when):
    model = {"custom_model": f"{__name__}:Wide", "custom_model_config": {"when": when}}
    assert launch.train(game(model=model, steps=128), tmp_path, machine=WITH_BFLOAT16)["error"] is None
    assert caplog.text.count("cannot run in bfloat16") == 1
    assert "precision: float32" in (tmp_path / "experiment.yaml").read_text() or when == "training"
    assert "BFloat16" in launch.train(game(model=model, precision="bfloat16"), machine=WITH_BFLOAT16)["error"]


def test_a_run_resumes_on_the_other_kind_of_cpu():
    first = launch.train(game(steps=384), machine=WITH_BFLOAT16, should_stop=lambda: True)
    second = launch.train(game(steps=384), machine=LAPTOP, should_stop=lambda: True)
    third = launch.train(game(steps=384), machine=WITH_BFLOAT16)
    assert [(each["run"], each["trained_steps"]) for each in (first, second, third)] == [
        (first["run"], 128 * n) for n in (1, 2, 3)
    ]


def test_a_policy_is_scored_in_float32_wherever_it_trains(tmp_path, monkeypatch):
    types, run_heads = set(), small_cnn.Model.run_heads
    with trainer_of(game("bossfight"), WITH_BFLOAT16) as trainer:
        monkeypatch.setattr(
            small_cnn.Model, "run_heads", lambda it, x, past: types.add(x.dtype) or run_heads(it, x, past)
        )
        trainer.step()
        trained, _ = copy.copy(types), types.clear()
        trainer.score(1)
        trainer.save(tmp_path)
    rollout(tmp_path, 1)
    assert (trained, types) == ({torch.bfloat16}, {torch.float32})


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_weights_are_prepared_once_for_a_span_and_anew_for_the_next(precision):
    net, frames = (
        network(1, pooling(), onednn=True, precision=precision, float32_fallback=True),
        random_batch()["last_obs"],
    )
    # Only a CPU with AVX-512 has oneDNN's kernels for bfloat16.
    has_kernels = precision == "float32" or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    for _ in range(2):
        expected = net.infer({"obs": frames})
        with net.unchanged():
            torch.testing.assert_close([net.infer({"obs": frames}) for _ in range(2)], [expected] * 2)
            assert bool(net._prepared) == net._backends[0].onednn == has_kernels
        net.model.conv.weight.data.mul_(-2)  # this way, torch does not count it as a change

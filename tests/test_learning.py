import copy
import sys
import warnings

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import run
from hypothesis import given
from hypothesis import strategies as st

from agents import impala, ppg, ppo
from models import impala_cnn, small_cnn
from procgen_kit.errors import Failed
from procgen_kit.learning.augment import augment
from procgen_kit.learning.config import Augment
from procgen_kit.learning.muon import orthogonalize
from procgen_kit.learning.network import Network, sample_actions
from procgen_kit.learning.returns import RewardScale, vtrace
from procgen_kit.learning.tensors import to_tensor

FRAME = (16, 16, 3)


def off_policy(seed, rows, length):
    rng = torch.Generator().manual_seed(seed)
    log_rhos, rewards, values = torch.randn(3, rows, length, generator=rng)
    discounts = 0.9 * (torch.rand(rows, length, generator=rng) > 0.2)
    return log_rhos, rewards, discounts, values, torch.randn(rows, generator=rng)


inputs = st.builds(off_policy, st.integers(0, 2**31), st.integers(1, 3), st.integers(1, 9))


@given(inputs, st.floats(0, 1), st.floats(0.5, 3))
def test_vtrace_equals_the_papers_sum(data, lambda_, clip):
    log_rhos, rewards, discounts, values, last = data
    rhos, following = log_rhos.exp(), torch.cat([values[:, 1:], last[:, None]], 1)
    expected = values.clone()
    for s in range(values.shape[1]):
        for t in range(s, values.shape[1]):
            trace = (discounts[:, s:t] * lambda_ * rhos[:, s:t].clamp(max=1)).prod(1)
            delta = rhos[:, t].clamp(max=clip) * (
                rewards[:, t] + discounts[:, t] * following[:, t] - values[:, t]
            )
            expected[:, s] += trace * delta
    torch.testing.assert_close(vtrace(*data, lambda_, clip)[0], expected, atol=1e-4, rtol=1e-4)


def test_vtrace_equals_rllibs():
    from ray.rllib.algorithms.impala.torch.vtrace_torch_v2 import vtrace_torch

    for seed in range(20):
        log_rhos, rewards, discounts, values, last = data = off_policy(seed, 4, 12)
        assert (discounts == 0).any()
        expected = vtrace_torch(
            target_action_log_probs=log_rhos.T,
            behaviour_action_log_probs=torch.zeros_like(log_rhos.T),
            discounts=discounts.T,
            rewards=rewards.T,
            values=values.T,
            bootstrap_values=last,
            clip_rho_threshold=1.5,
            clip_pg_rho_threshold=2.0,
        )
        torch.testing.assert_close([x.T for x in vtrace(*data, 1.0, 1.5, 2.0)], list(expected))


@given(inputs, st.floats(0, 1))
def test_on_policy_advantages_are_gae(data, lambda_):
    log_rhos, *rest = data
    targets, advantages = vtrace(torch.zeros_like(log_rhos), *rest, lambda_)
    torch.testing.assert_close(advantages, targets - rest[2], atol=1e-4, rtol=1e-4)


def network(threads=1, model=None, **options):
    torch.manual_seed(0)
    model = model or impala_cnn.Model(
        spaces.Box(0, 255, FRAME, np.uint8), spaces.Discrete(4), (4, 4), hidden=16
    )
    return Network(model, np.zeros(FRAME, np.uint8), 4, threads=threads, **options)


def random_batch(rows=6, length=4):
    torch.manual_seed(1)
    return {
        "obs": torch.randint(256, (rows, length, *FRAME), dtype=torch.uint8),
        "actions": torch.randint(4, (rows, length)),
        "dones": torch.rand(rows, length) < 0.2,
        "logits": torch.randn(rows, length, 4),
        "last_obs": torch.randint(256, (rows, *FRAME), dtype=torch.uint8),
        "last_value": torch.randn(rows),
        **{key: torch.randn(rows, length) for key in ("rewards", "values", "discounted_returns")},
    }


@pytest.mark.parametrize(("chunk", "threads"), [(4, 1), (16, 1), (8, 2), (1000, 3)])
def test_chunked_gradients_equal_whole_batch_ones(chunk, threads):
    net, batch = network(threads), random_batch()
    agent, whole = impala.Agent(impala.Config(chunk_size=chunk), net), copy.deepcopy(net.model)
    logits, values = whole(batch["obs"].flatten(0, 1))
    agent.loss(logits.view(6, 4, 4), values.view(6, 4), batch)["loss"].mean().backward()
    assert len(agent._optimizer.chunks(6, 4)) > 1
    agent._optimizer.backward(batch, agent.loss)
    torch.testing.assert_close([p.grad for p in net.model.parameters()], [p.grad for p in whole.parameters()])


def test_a_lighter_model_gets_larger_chunks():
    frame, sizes = np.zeros((64, 64, 3), np.uint8), []
    for module in (impala_cnn, small_cnn):
        net = Network(module.Model(frame, spaces.Discrete(4)), frame, 4)
        sizes.append(impala.Agent(impala.Config(), net)._optimizer.chunk_size)
    assert sizes[0] == 64 < sizes[1] < 512


def test_a_model_with_batch_norm_or_dropout_gets_one_lane():
    assert network(2).lanes == 2
    for layer in (torch.nn.BatchNorm2d(3), torch.nn.Dropout()):
        model = network().model
        model.body.insert(0, layer)
        assert network(2, model).lanes == 1


def test_wrong_output_shapes_are_named():
    model = network().model
    model.value = torch.nn.Linear(16, 2)
    with pytest.raises(Failed, match=r"returned \[\[2, 4\], \[2, 2\]\]"):
        network(model=model)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_learns_what_float32_does(precision):
    losses = {}
    for each in ("float32", precision):
        agent = impala.Agent(impala.Config(precision=each), network(precision=each))
        losses[each] = [agent._learn(random_batch(), 0, 0)["value_loss"] for _ in range(8)]
    assert losses[precision] != losses["float32"]
    assert losses[precision][0] == pytest.approx(losses["float32"][0], rel=0.05)
    assert losses[precision][-1] < losses[precision][0]


def test_read_only_arrays_are_copied_and_owned_ones_are_not():
    array = np.arange(12, dtype=np.uint8).reshape(3, 4)
    assert np.shares_memory(to_tensor(array).numpy(), array)
    array.flags.writeable = False
    with warnings.catch_warnings(action="error"):
        tensor = to_tensor(array)
    assert tensor.dtype == torch.uint8
    assert not np.shares_memory(tensor.numpy(), array)
    assert to_tensor(array, array[:1]).tolist() == [*array.tolist(), array[0].tolist()]


def test_read_only_arrays_are_copied_exactly_once():
    import tracemalloc

    array = np.zeros(2**22, np.uint8)
    array.flags.writeable = False
    with torch.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        tensor = to_tensor(array, array)
        by_numpy = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    by_torch = sum(max(0, event.self_cpu_memory_usage) for event in profile.events())
    assert tensor.nbytes <= by_numpy + by_torch < 1.1 * tensor.nbytes


def test_weights_travel_whole():
    source, target = network(), network()
    for parameter in source.model.parameters():
        parameter.data.normal_()
    target.set_weights(source.get_weights())
    torch.testing.assert_close(target.model.state_dict(), source.model.state_dict(), atol=0, rtol=0)


def test_schedules_follow_the_steps():
    config = impala.Config(lr_schedule=[(0, 1e-3), (100, 0.0)], entropy_coeff_schedule=[(0, 0.1), (50, 0.0)])
    agent = impala.Agent(config, network())
    stats = agent._learn(random_batch(), 25, 0)
    assert (stats["lr"], stats["entropy_coeff"]) == pytest.approx((7.5e-4, 0.05))
    before = copy.deepcopy(agent._network.model.state_dict())
    agent._learn(random_batch(), 500, 0)
    torch.testing.assert_close(agent._network.model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("shape", [(16, 90), (90, 16)])
def test_muon_evens_out_the_directions(shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    evened = left.T @ orthogonalize(left * torch.logspace(0, -2, 16) @ right) @ right.T
    torch.testing.assert_close(evened, torch.eye(16), atol=0.33, rtol=0)


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_an_optimiser_learns_and_resumes_exactly(optimizer):
    config = impala.Config(optimizer=optimizer, lr=3e-3, lambda_=1.0)
    first, second = (impala.Agent(config, network()) for _ in range(2))
    losses = [first._learn(random_batch(), 0, 0)["value_loss"] for _ in range(8)]
    assert losses[-1] < losses[0]
    assert any(key.endswith("momentum") for key in first._get_state()) == (optimizer == "muon")
    second._network.set_weights(first._network.get_weights())
    second._set_state(first._get_state())
    for agent in (first, second):
        agent._learn(random_batch(), 0, 0)
    torch.testing.assert_close(
        *(agent._network.model.state_dict() for agent in (first, second)), atol=0, rtol=0
    )


@pytest.mark.parametrize(("pooling", "features"), [("none", 8 * 8 * 32), ("average", 32), ("max", 32)])
def test_pooling_replaces_the_flatten(pooling, features):
    model = impala_cnn.Model(spaces.Box(0, 255, (64, 64, 3), np.uint8), spaces.Discrete(4), pooling=pooling)
    assert model.body[-2].in_features == features
    assert model(torch.zeros(2, 64, 64, 3, dtype=torch.uint8))[0].shape == (2, 4)


def test_reward_scale_uses_all_returns_so_far():
    scale, returns = RewardScale(), 3 * torch.randn(2, 500)
    scale(torch.ones(1), returns[0])
    assert scale(torch.ones(1), returns[1]).item() == pytest.approx(1 / returns.std(correction=0).item())


def test_temperature_sharpens_the_softmax():
    logits, rng = np.tile(np.log([0.2, 0.8]), (20_000, 1)), np.random.default_rng(0)
    shares = [sample_actions(logits, rng, temperature).mean() for temperature in (1, 0.5, 0)]
    assert shares == pytest.approx([0.8, 16 / 17, 1], abs=0.01)


def test_translation_moves_each_frame_by_its_own_offset():
    frames = torch.zeros(200, 9, 9, 2, dtype=torch.uint8)
    frames[:, 4, 4] = 255
    moved = augment(frames, Augment(translate=2), torch.Generator().manual_seed(0))
    places = moved[..., 0].nonzero()[:, 1:].tolist()
    assert len(places) == 200
    assert set(map(tuple, places)) == {(y, x) for y in range(2, 7) for x in range(2, 7)}
    assert torch.equal(moved[..., 0], moved[..., 1])
    assert frames[:, 4, 4].all()


def test_cutout_paints_one_box():
    frames = torch.zeros(50, 16, 16, 3, dtype=torch.uint8)
    for painted in augment(frames, Augment(cutout=5), torch.Generator().manual_seed(0)).any(-1):
        height, width = painted.any(1).sum(), painted.any(0).sum()
        assert 1 <= painted.sum() == height * width <= 25
    assert not frames.any()


def test_the_clipped_surrogate_stops_pushing_past_the_clip():
    agent = ppo.Agent(ppo.Config(entropy_coeff=0), network())
    logits = torch.zeros(2, 2, requires_grad=True)  # both ratios are 2
    batch = {"actions": torch.zeros(2).long(), "log_probs": torch.full((2,), 0.25).log()}
    batch |= {"advantages": torch.tensor([1.0, -1.0]), "targets": torch.zeros(2), "values": torch.zeros(2)}
    terms = agent.loss(logits, torch.zeros(2), batch)
    terms["loss"].sum().backward()
    assert terms["policy_loss"].tolist() == pytest.approx([-1.2, 2])
    assert logits.grad.any(1).tolist() == [False, True]


@pytest.mark.parametrize("clip", [None, 0.2])
def test_a_changed_loss_counts_with_and_without_the_clip(clip):
    class Mine(impala.Agent):
        def loss(self, logits, values, batch):
            return {**super().loss(logits, values, batch), "mine": torch.ones_like(values)}

    assert Mine(impala.Config(clip_param=clip), network())._learn(random_batch(), 0, 0)["mine"] == 1


def test_ppg_keeps_uint8_frames_and_resumes_its_buffer():
    config = ppg.Config(
        train_batch_size=24, rollout_fragment_length=4, sgd_minibatch_size=12, aux_buffer_steps=48
    )
    first = ppg.Agent(config, network())
    assert "aux_kl" not in first._learn(random_batch(), 0, 0)
    second = ppg.Agent(config, network())
    second._set_state(first._get_state())
    assert second.state["obs"].dtype == torch.uint8
    assert torch.equal(second.state["obs"][:24], random_batch()["obs"].flatten(0, 1))
    assert "aux_kl" in second._learn(random_batch(), 24, 0)
    assert "aux_kl" not in second._learn(random_batch(), 48, 0)


@pytest.mark.slow
def test_agents_and_models_need_only_torch_and_numpy():
    code = "import sys, agents.ppg, models.impala_cnn; print(*{m.split('.')[0] for m in sys.modules})"
    loaded = set(run([sys.executable, "-c", code]).stdout.split())
    assert "torch" in loaded
    assert not loaded & {"ray", "envpool", "gymnasium", "pydantic", "yaml"}

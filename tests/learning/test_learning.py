import copy
import shutil
import sys
import warnings
from functools import partial

import numpy as np
import pytest
import torch
import toys
from gymnasium import spaces
from helpers import need, run
from hypothesis import given
from hypothesis import strategies as st
from learners import FRAME, learner, network, random_batch, weights_of
from torch.utils._python_dispatch import TorchDispatchMode

from agents import impala, ppo
from models import impala_cnn, small_cnn
from procgen_kit.acting.actor import Actor
from procgen_kit.config.keys import Augment
from procgen_kit.learning.augment import augment
from procgen_kit.learning.muon import orthogonalize
from procgen_kit.learning.rewards import RewardScale
from procgen_kit.learning.tensors import to_tensor
from procgen_kit.losses import vtrace
from procgen_kit.system.errors import Failed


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


@pytest.mark.parametrize(("chunk", "threads"), [(4, 1), (16, 1), (8, 2), (1000, 3)])
def test_chunked_gradients_equal_whole_batch_ones(chunk, threads):
    net, batch = network(threads, chunk_size=chunk), random_batch()
    chunked, whole = learner(impala.Agent, net, grad_clip=None), copy.deepcopy(net.model)
    outputs = whole(batch["obs"].flatten(0, 1))
    chunked.agent.loss(outputs["logits"].view(6, 4, 4), outputs["values"].view(6, 4), batch)[
        "loss"
    ].mean().backward()
    assert len(net.chunks(batch)) > 1
    chunked.learn(batch, 0, 0)
    torch.testing.assert_close(chunked.fitter.optimizers[0].gradients, [p.grad for p in whole.parameters()])


def test_a_lighter_model_gets_larger_chunks():
    frame = np.zeros((64, 64, 3), np.uint8)
    heavy, light = (
        network(model=module.Model(frame, spaces.Discrete(4)), frame=frame.shape).compute.chunk_size
        for module in (impala_cnn, small_cnn)
    )
    assert heavy == 64 < light < 512


def test_a_model_with_batch_norm_or_dropout_gets_one_lane():
    assert network(2).compute.lanes.width == 2
    for layer in (torch.nn.BatchNorm2d(3), torch.nn.Dropout()):
        model = network().model
        model.body.insert(0, layer)
        assert network(2, model).compute.lanes.width == 1


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda logits, values: (logits, values[:, None]), r"'values': \[2, 1\]"),
        (lambda logits, values: logits, "no pair and no dict"),
        (lambda logits, values: {"policy": logits}, r"returned \{'policy'"),
        (lambda logits, values: {"logits": logits, "mine": values.sum()}, r"'mine': \[\]"),
    ],
)
def test_wrong_outputs_are_named(change, said):
    model = network().model
    model.register_forward_hook(lambda module, inputs, outputs: change(outputs["logits"], outputs["values"]))
    with pytest.raises(Failed, match=said):
        network(model=model)


def test_a_loss_gets_a_models_named_outputs_with_their_gradients():
    class Mine(impala.Agent):
        def loss(self, logits, values, batch):
            assert not values.any()
            return {"loss": (batch["model/guess"] - 3).square().mean(-1)}

    model = network().model
    model.register_forward_hook(
        lambda module, inputs, out: {"logits": out["logits"], "guess": out["values"][:, None]}
    )
    mine, before = learner(Mine, network(model=model), lr=0.02), copy.deepcopy(model.policy.weight)
    losses = [mine.learn(random_batch(), 0, 0)["loss"] for _ in range(8)]
    assert losses[-1] < losses[0] / 2
    assert torch.equal(model.policy.weight, before)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_learns_what_float32_does(precision):
    losses = {}
    for each in ("float32", precision):
        mixed = learner(impala.Agent, network(precision=each))
        losses[each] = [mixed.learn(random_batch(), 0, 0)["value_loss"] for _ in range(8)]
    assert losses[precision] != losses["float32"]
    assert losses[precision][0] == pytest.approx(losses["float32"][0], rel=0.05)
    assert losses[precision][-1] < losses[precision][0]


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_an_overflow_in_float16_skips_its_step_and_lowers_the_scale(optimizer):
    mixed = learner(impala.Agent, network(precision="float16"), optimizer=optimizer)
    scale, before = mixed.fitter.optimizers[0].scale.fill_(2.0**40), weights_of(mixed)
    mixed.learn(random_batch(), 0, 0)
    assert scale == 2.0**39
    torch.testing.assert_close(weights_of(mixed), before, atol=0, rtol=0)


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_a_non_finite_step_moves_nothing(optimizer):
    broken = learner(impala.Agent, optimizer=optimizer, weight_decay=0.1)
    broken.learn(random_batch(), 0, 0)
    before = copy.deepcopy((weights_of(broken), broken.state_dict()))
    with pytest.raises(Failed, match=r"non-finite \(.*loss = nan"):
        broken.learn(random_batch() | {"rewards": torch.full((6, 4), torch.nan)}, 0, 0)
    torch.testing.assert_close((weights_of(broken), broken.state_dict()), before, atol=0, rtol=0)


def test_adam_with_weight_decay_is_torchs_adamw():
    ours = learner(impala.Agent, weight_decay=0.5, lr=0.01)
    twin = copy.deepcopy(ours.network.model)
    theirs = torch.optim.AdamW(twin.parameters(), 0.01, eps=1e-5, weight_decay=0.5)
    for _ in range(3):
        ours.learn(random_batch(), 0, 0)
        for weight, gradient in zip(twin.parameters(), ours.fitter.optimizers[0].gradients, strict=True):
            weight.grad = gradient.clone()
        theirs.step()
    torch.testing.assert_close(weights_of(ours), twin.state_dict())


def test_muon_decays_weights_too():
    plain, decayed = (learner(impala.Agent, optimizer="muon", lr=0.1, weight_decay=w) for w in (0, 0.5))
    before = weights_of(plain)
    for each in (plain, decayed):
        each.learn(random_batch(), 0, 0)
    expected = {key: weight - 0.05 * before[key] for key, weight in weights_of(plain).items()}
    torch.testing.assert_close(weights_of(decayed), expected)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", [None, "/no/such/compiler"])
def test_a_compiled_model_makes_the_same_update_or_runs_eagerly(compiler, caplog, tmp_path, monkeypatch):
    from torch._dynamo.utils import counters
    from torch._inductor import config

    class Tiny(torch.nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.head = torch.nn.Linear(3, 5)

        def forward(self, obs):
            out = self.head(obs[:, 0, 0] / 255)
            return out[:, 1:], out[:, 0]

    need(compiler or shutil.which("g++"), "g++ is not installed")
    torch.compiler.reset()
    counters.clear()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    eager, compiled = (learner(impala.Agent, network(model=Tiny(), compiled=on)) for on in (False, True))
    with config.patch({"cpp.cxx": (compiler,)} if compiler else {}):
        for each in (eager, compiled) * 3:
            each.learn(random_batch(), 0, 0)
    torch.testing.assert_close(weights_of(compiled), weights_of(eager))
    assert caplog.text.count("without torch.compile") == bool(compiler)
    assert compiler or counters["stats"]["unique_graphs"] == 1


@pytest.mark.slow
def test_compiling_changes_no_gradient(monkeypatch):
    """The heads' stay in float32, and a head that the loss does not use gets none."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    found = []
    for on in (False, True):
        torch.manual_seed(0)
        net = network(model=toys.Dense(None, spaces.Discrete(4), True), precision="bfloat16", compiled=on)
        for _ in range(2):
            logits = net({"obs": torch.arange(24).view(8, 1, 1, 3).byte()}, training=True)["logits"]
            weights = [net.model.policy.weight, net.model.auxiliary_value.weight]
            gradients = torch.autograd.grad(logits.square().sum(), weights, allow_unused=True)
        found.append(gradients)
    assert (found[1][1], net._compiled is None) == (None, False)
    torch.testing.assert_close(found[1][0], found[0][0])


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
    scheduled = learner(
        impala.Agent, lr_schedule=[(0, 1e-3), (100, 0.0)], entropy_coeff_schedule=[(0, 0.1), (50, 0.0)]
    )
    stats = scheduled.learn(random_batch(), 25, 0)
    assert (stats["lr"], stats["entropy_coeff"]) == pytest.approx((7.5e-4, 0.05))
    before = weights_of(scheduled)
    scheduled.learn(random_batch(), 500, 0)
    torch.testing.assert_close(weights_of(scheduled), before, atol=0, rtol=0)


class AsTF32(TorchDispatchMode):
    """Rounds the factors of every matrix product to ten bits, as a GPU's tensor cores do."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("mm", "bmm", "addmm", "baddbmm"):
            self.products = getattr(self, "products", 0) + 1
            args = (
                *args[:-2],
                *(((x.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32) for x in args[-2:]),
            )
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("shape", [(16, 90), (90, 16)])
def test_muon_evens_out_the_directions_of_each_matrix(shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(2, *shape), full_matrices=False)
    sizes = torch.logspace(0, -2, 16) * torch.tensor([1, 1000])[:, None, None]
    evened = left.mT @ orthogonalize(left * sizes @ right) @ right.mT
    torch.testing.assert_close(evened, torch.eye(16).expand(2, -1, -1), atol=0.33, rtol=0)


def test_the_momentum_of_a_dead_unit_ends_at_zero():
    muon = learner(impala.Agent, optimizer="muon")
    momentum = next(state["momentum"] for state in muon.fitter.optimizers[0].state if "momentum" in state)
    momentum.fill_(1e-20)
    for weight in muon.network.model.parameters():
        weight.register_hook(torch.zeros_like)
    muon.learn(random_batch(), 0, 0)
    assert not momentum.any()


def test_muon_is_stable_under_tf32():
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(4, 64, 576), full_matrices=False)
    gradients = left * torch.logspace(0, -7, 64) @ right  # of nearly low rank, as real ones are
    with AsTF32() as rounding:
        evened = orthogonalize(gradients)
    assert rounding.products
    assert torch.linalg.svdvals(evened).max() < 1.25


@pytest.mark.parametrize("lstm", [None, 16])
def test_muon_leaves_heads_of_any_size_to_adam(lstm):
    model = small_cnn.Model(np.zeros((64, 64, 3)), spaces.Discrete(40), 32, True, lstm)
    (optimizer,) = learner(
        impala.Agent, network(model=model, frame=(64, 64, 3)), optimizer="muon"
    ).fitter.optimizers
    pairs = zip(model.named_parameters(), optimizer.state, strict=True)
    layers = {name.partition(".")[0] for (name, _), state in pairs if "momentum" in state}
    assert layers == {"convolutions", "dense", *(["lstm"] if lstm else [])}


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_an_optimiser_learns_and_resumes_exactly(optimizer):
    first, second = (learner(impala.Agent, optimizer=optimizer, lr=3e-3, lambda_=1.0) for _ in range(2))
    losses = [first.learn(random_batch(), 0, 0)["value_loss"] for _ in range(8)]
    assert losses[-1] < losses[0]
    assert any(key.endswith("momentum") for key in first.state_dict()) == (optimizer == "muon")
    second.network.copy_weights(first.network)
    second.load_state_dict(first.state_dict())
    for each in (first, second):
        each.fitter.seed(1)
        each.learn(random_batch(), 0, 0)
    torch.testing.assert_close(weights_of(first), weights_of(second), atol=0, rtol=0)


@pytest.mark.parametrize(("pooling", "features"), [("none", 8 * 8 * 32), ("average", 32), ("max", 32)])
def test_pooling_replaces_the_flatten(pooling, features):
    model = impala_cnn.Model(spaces.Box(0, 255, (64, 64, 3), np.uint8), spaces.Discrete(4), pooling=pooling)
    assert model.body[-2].in_features == features
    assert model(torch.zeros(2, 64, 64, 3, dtype=torch.uint8))["logits"].shape == (2, 4)


def test_reward_scale_uses_all_returns_so_far():
    scale, returns = RewardScale(torch.device("cpu")), 3 * torch.randn(2, 500)
    for each in returns:
        scaled = scale(torch.ones(500), each, torch.zeros(500).long())
    assert scaled[0].item() == pytest.approx(1 / returns.std(correction=0).item())


def test_temperature_sharpens_the_softmax():
    logits, shares = torch.tensor([0.2, 0.8, 0, 0]).log(), []
    for temperature in (1, 0.5, 0):
        actor = Actor(network(), lambda outputs, steps: logits, 0, temperature)
        actions = actor.choose(torch.zeros(1, *FRAME, dtype=torch.uint8), actor.noise(20_000))["actions"]
        shares.append(actions.float().mean().item())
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
    agent = learner(ppo.Agent, entropy_coeff=0).agent
    logits = torch.zeros(2, 2, requires_grad=True)  # both ratios are 2
    batch = {"actions": torch.zeros(2).long(), "log_probs": torch.full((2,), 0.25).log()}
    batch |= {"advantages": torch.tensor([1.0, -1.0]), "targets": torch.zeros(2), "values": torch.zeros(2)}
    terms = agent.loss(logits, torch.zeros(2), batch)
    terms["loss"].sum().backward()
    assert terms["policy_loss"].tolist() == pytest.approx([-1.2, 2])
    assert logits.grad.any(1).tolist() == [False, True]
    assert terms["clip_fraction"].tolist() == [1, 1]
    assert terms["approx_kl"].tolist() == pytest.approx([1 - np.log(2)] * 2)


@pytest.mark.parametrize(("limit", "gradients"), [(0.2, [0, -0.9, -2]), (None, [-0.5, -0.9, -2])])
def test_a_value_gains_nothing_past_its_clip(limit, gradients):
    values = torch.tensor([0.5, 0.1, -1.0], requires_grad=True)
    agent = learner(ppo.Agent, vf_clip_param=limit).agent
    agent.value_loss(values, torch.ones(3), {"values": torch.zeros(3)}).sum().backward()
    assert values.grad.tolist() == pytest.approx(gradients)


def test_explained_variance():
    measured = learner(ppo.Agent)
    measured.agent.log_explained_variance(torch.tensor([0.0, 2, 4]), torch.tensor([1.0, 5, 9]))
    assert measured.fitter.metrics.read() == {"explained_variance": pytest.approx(0.75)}


@pytest.mark.parametrize("clip", [None, 0.2])
def test_a_changed_loss_counts_with_and_without_the_clip(clip):
    class Mine(impala.Agent):
        def loss(self, logits, values, batch):
            return {**super().loss(logits, values, batch), "mine": torch.ones_like(values)}

    assert learner(Mine, clip_param=clip).learn(random_batch(), 0, 0)["mine"] == 1


@pytest.mark.slow
def test_agents_and_models_import_neither_ray_nor_the_games():
    code = "import sys, agents.ppg, models.impala_cnn; print(*{m.split('.')[0] for m in sys.modules})"
    loaded = set(run([sys.executable, "-c", code]).stdout.split())
    assert "torch" in loaded
    assert not loaded & {"ray", "envpool"}

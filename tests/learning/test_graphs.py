"""The GPU's path. Each test runs on a GPU if there is one, and otherwise on the stand-in."""

import gc
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from helpers import LAPTOP, game, shrunk, to_the_end, toy, trainer_of
from learners import learner, network, random_batch, weights_of
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from agents import impala, ppg
from models import impala_cnn
from procgen_kit import load_policy
from procgen_kit.acting.actor import Actor
from procgen_kit.acting.sampler import Request, Sampler
from procgen_kit.api import launch
from procgen_kit.cli import doctor
from procgen_kit.learning import graphs, tracing
from procgen_kit.learning.graphs import Graphs
from procgen_kit.training import self_test


@pytest.fixture
def device(gpu):
    return torch.device("cuda", 0)


def captured(net):
    return sum(entry.captured is not None for entry in net.compute.graphs.entries.values())


def with_batch_norm():
    model = network().model
    model.body.insert(1, torch.nn.BatchNorm2d(4))
    return model


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
@pytest.mark.parametrize("chunk", [None, 4])
def test_graphs_and_eager_make_the_same_updates(device, optimizer, chunk):
    """With a rate that changes, with statistics, and through the update in which they are recorded."""
    options = {
        "clip_param": 0.2,
        "sgd_minibatch_size": 8,
        "lr_schedule": [(0, 3e-3), (4, 0)],
        "weight_decay": 0.1,
    }
    nets = [
        network(1, with_batch_norm(), device=device, graphs=Graphs(on), chunk_size=chunk) for on in (0, 1)
    ]
    eager, graphed = (learner(impala.Agent, net, optimizer=optimizer, **options) for net in nets)
    for step in range(4):
        metrics = [each.learn(random_batch(seed=step, device=device), step, 1) for each in (eager, graphed)]
        assert metrics[1] == pytest.approx(metrics[0], rel=1e-3, abs=1e-4)
        for state in (weights_of, lambda each: each.state_dict()):
            torch.testing.assert_close(state(graphed), state(eager), atol=1e-4, rtol=1e-3)
    assert captured(nets[1]) == 2


class Changed(nn.Module):
    """A small model, with something done to its hidden layer."""

    def __init__(self, change):
        super().__init__()
        torch.manual_seed(0)
        self.hidden, self.heads, self.change = nn.Linear(3, 8), nn.Linear(8, 5), change
        self.register_buffer("mean", torch.zeros(()))
        self.scale, self.elsewhere = 1.0, []

    def forward(self, obs):
        out = self.heads(self.change(self, self.hidden(obs[:, 0, 0] / 255)))
        return out[:, 1:], out[:, 0]


def rebinds_a_buffer(model, x):
    if model.training:
        model.mean = 0.9 * model.mean + 0.1 * x.detach().mean()
    return x - model.mean


def rebinds_elsewhere(model, x):
    model.elsewhere[:] = [x.detach().mean() + 0.5 * (model.elsewhere or [x.new_zeros(())])[0]]
    return x - model.elsewhere[0]


def assigns_by_mask(model, x):
    y = x.clone()
    y[x > 0] = x.detach().mean()
    return y


class WaitsInItsBackwardPass(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient / max(1.0, gradient.abs().max().item()))


def twins(device, change, updates=6, between=lambda model, update: None):
    """Trains without graphs and with them, checks that the results agree, and returns the second network."""
    results = []
    for on in (False, True):
        net = network(1, Changed(change), device=device, graphs=Graphs(on))
        trained = learner(impala.Agent, net, lr=0.01)
        for update in range(updates):
            between(net.model, update)
            trained.learn(random_batch(seed=update, device=device), 0, 0)
        results.append(weights_of(trained))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)
    return net


def test_rounding_noise_in_a_gradient_that_should_be_zero_costs_no_graph(device, monkeypatch):
    def noisy(captured, used):
        return [each if each is None else each + 1e-5 for each in exact(captured, used)]

    exact = graphs._Captured._differentiate
    monkeypatch.setattr(graphs._Captured, "_differentiate", noisy)
    # Taking off the mean over the rows cancels the hidden layer's bias.
    net = network(1, Changed(lambda _, x: x - x.mean(0) + 1), device=device, graphs=Graphs(True))
    trained = learner(impala.Agent, net)
    for update in range(6):
        trained.learn(random_batch(seed=update, device=device), 0, 0)
    assert (captured(net), net.compute.graphs.notice) == (2, None)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda _, x: x / max(1.0, x.abs().max().item()), "reads a tensor's values"),
        (lambda _, x: x + x[x > 0].sum(), "reads a tensor's values"),
        (assigns_by_mask, "index_put"),
        (lambda _, x: WaitsInItsBackwardPass.apply(x), "reads a tensor's values"),
        (lambda _, x: x * torch.tensor([2.0]).to(x.device), "from the host"),
        (lambda _, x: x * torch.rand(()), "from the host"),
        (lambda model, x: x * (model.elsewhere.append(0) or len(model.elsewhere)), "anew in each call"),
        (rebinds_a_buffer, "`mean` is bound anew"),
        (rebinds_elsewhere, "other tensors"),
    ],
)
def test_what_a_graph_would_get_wrong_runs_eagerly_with_one_notice(device, caplog, change, said):
    net = twins(device, change)
    assert (caplog.text.count("without a CUDA graph"), said in caplog.text) == (1, True)
    assert len(net.compute.graphs.recorded) <= 1  # the optimiser's step, so no capture has failed


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "scale", 3.0),
        lambda model: setattr(model, "mean", model.mean + 1),
        lambda model: setattr(model.hidden.weight, "data", model.hidden.weight.data / 2),
    ],
    ids=["a number", "a buffer", "a weight's memory"],
)
def test_a_graph_is_given_up_when_the_model_changes_later(device, caplog, change):
    net = twins(
        device, lambda model, x: x * model.scale + model.mean, 8, lambda model, i: i == 6 and change(model)
    )
    assert (len(net.compute.graphs.recorded), caplog.text.count("without a CUDA graph")) == (3, 1)


def test_acting_sees_a_buffer_that_only_training_binds_anew(device):
    net = network(1, Changed(rebinds_a_buffer), device=device, graphs=Graphs(True))
    actor, obs = Actor(net, None, 0), random_batch(device=device)["last_obs"]
    before = [actor.look(obs, actor.noise(6))["logits"] for _ in range(5)][-1]
    assert captured(net) == 1
    net({"obs": obs}, training=True)
    after = actor.look(obs, actor.noise(6))["logits"]
    torch.testing.assert_close(after, net.infer({"obs": obs})["logits"])
    assert not torch.allclose(after, before)


def test_a_first_replay_that_differs_ends_the_graphs(device, caplog):
    def when_recorded(model, x):
        model.elsewhere.append(0)
        return (
            -x if len(model.elsewhere) == 5 and model.mean.is_recorded else x
        )  # a check, three calls, the capture

    nets = [network(1, Changed(when_recorded), device=device, graphs=Graphs(on)) for on in (False, True)]
    for net in nets:
        net.model.mean.is_recorded = net.compute.graphs.enabled
    eager, graphed = (learner(impala.Agent, net) for net in nets)
    for each in (eager, graphed) * 6:
        each.learn(random_batch(device=device), 0, 0)
    torch.testing.assert_close(weights_of(graphed), weights_of(eager))
    assert (caplog.text.count("differed from an eager pass"), captured(nets[1])) == (1, 0)


def test_a_capture_that_fails_is_followed_by_one_that_ends_well_and_none_is_dropped(
    device, caplog, monkeypatch
):
    monkeypatch.setattr(tracing, "_waits", lambda *_: False)
    net = twins(device, assigns_by_mask)
    assert caplog.text.count("without a CUDA graph") == 1
    assert len(net.compute.graphs.recorded) == 3  # the failed one, the one after it, and the optimiser's
    assert torch.rand(2, device=device).is_cuda


def test_a_runs_graphs_are_freed_when_it_ends_and_not_by_the_garbage_collector(gpu, monkeypatch):
    freed = []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "reset", lambda graph: freed.append(graph))
    gc.disable()
    try:
        with trainer_of(toy(), gpu) as trainer:
            recorded = list(to_the_end(trainer).replica.network.compute.graphs.recorded)
            assert (len(recorded), freed) == (4, [])
    finally:
        gc.enable()
    assert freed[::-1] == recorded


def test_scoring_has_one_batch_size_and_one_graph(gpu):
    with trainer_of(game("bossfight"), gpu) as trainer:
        sizes, net = set(), trainer.replica.network
        net.model.register_forward_pre_hook(lambda _, inputs: sizes.add(len(inputs[0])))
        first, second = trainer.score(4), trainer.score(4)
        assert (sizes, captured(net), len(set(first["lengths"])) > 1) == ({4}, 1, True)
    assert first == second


@pytest.mark.slow
@pytest.mark.parametrize("is_broken", [False, True])
def test_doctor_trains_with_and_without_graphs(gpu, monkeypatch, is_broken):
    for key, size in {"train_batch_size": 16, "sgd_minibatch_size": 8, "rollout_fragment_length": 4}.items():
        monkeypatch.setitem(self_test.OVERRIDES, f"config.{key}", size)
    if is_broken:
        monkeypatch.setattr("procgen_kit.learning.graphs._Captured.agrees_with", lambda *_: True)
        monkeypatch.setattr(
            "procgen_kit.learning.graphs._Captured._differentiate",
            lambda it, used: list(map(torch.ones_like, it.learnt)),
        )
    (finding,) = [each for each in doctor.examine() if each.check == "graphs"]
    assert (finding.status, "DIFFER" in finding.message) == ("error" if is_broken else "ok", is_broken)
    assert all(
        part in finding.message for part in (torch.__version__, torch.cuda.get_device_name(0), "steps/s")
    )


def test_a_graph_leaves_alone_the_weights_that_a_loss_does_not_use(device):
    options = {"aux_interval": 2, "aux_epochs": 2, "sgd_minibatch_size": 8}
    results = []
    for on in (False, True):
        torch.manual_seed(0)
        model = impala_cnn.Model(
            np.zeros((16, 16, 3)), network().spaces[1], (4,), hidden=16, auxiliary_value=True
        )
        phasic = learner(ppg.Agent, network(1, model, device=device, graphs=Graphs(on)), **options)
        for step in range(3):
            before = model.auxiliary_value.weight.clone()
            phasic.learn(random_batch(seed=step, device=device), 0, 0)
            assert torch.equal(model.auxiliary_value.weight, before) == (step != 1)
        results.append(weights_of(phasic))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["competitive", "cpu", "ppo", "lstm", "ppg", "drac", "daac", "plr", "dqn"])
def test_each_experiment_trains_alike_with_and_without_graphs(gpu, caplog, name):
    results = []
    for on in (False, True):
        experiment = shrunk(name, 384, precision="float32", deterministic=True, cuda_graphs=on)
        with trainer_of(experiment, gpu) as trainer:
            assert to_the_end(trainer).counters.trained_steps == 384
            assert captured(trainer.replica.network) >= 3 * on  # acting, the passes, and the step
            results.append(weights_of(trainer.replica.learner))
    assert "without a CUDA graph" not in caplog.text
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["competitive", "ppg", "plr"])
def test_a_run_goes_from_the_gpu_to_the_cpu_and_back(gpu, tmp_path, name):
    for stretch, machine in enumerate((gpu, LAPTOP, gpu), 1):
        summary = launch.train(shrunk(name, 128 * stretch), tmp_path, machine=machine)
        assert (summary["error"], summary["trained_steps"]) == (None, 128 * stretch)
    assert next(load_policy(tmp_path).model.parameters()).is_cuda


def test_an_agents_state_returns_to_its_device(gpu):
    first, second = (learner(ppg.Agent, network(device=torch.device("cuda", 0))) for _ in range(2))
    first.learn(random_batch(device="cuda"), 0, 0)
    second.load_state_dict({key: tensor.cpu() for key, tensor in first.state_dict().items()})
    assert (second.agent.state["obs"].is_cuda, second.agent.state["filled"].is_cuda) == (True, False)


@pytest.mark.slow
def test_deterministic_gives_the_same_weights_on_a_gpu(gpu):
    results = []
    for _ in range(2):
        model = {"model.custom_model": "impala_cnn", "model.custom_model_config": {"pooling": "max"}}
        with trainer_of(shrunk("impala", 256, deterministic=True, **model), gpu) as trainer:
            results.append(weights_of(to_the_end(trainer).replica.learner))
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_deterministic_is_on_only_while_the_run_lasts():
    with trainer_of(toy(deterministic=True)):
        assert torch.are_deterministic_algorithms_enabled()
        assert not torch.backends.cudnn.benchmark
    assert not torch.are_deterministic_algorithms_enabled()


@contextmanager
def counting():
    """Operators that the host dispatches, and its reads of a tensor's values, each a wait on a GPU."""
    counts = Counter()

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            counts["operators"] += 1
            counts["reads"] += func.overloadpacket.__name__ in ("_local_scalar_dense", "nonzero", "equal")
            return func(*args, **kwargs or {})

    class Reads(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            counts["reads"] += getattr(func, "__name__", "") in ("tolist", "cpu")
            return func(*args, **kwargs or {})

    with Operators(), Reads():
        yield counts


def default_network(device, graphed, depth=3):
    """That of impala.yaml, on small frames: their size changes no count."""
    model = impala_cnn.Model(np.zeros((16, 16, depth)), network().spaces[1], pooling="max", layer_norm=True)
    return network(1, model, (16, 16, depth), device=device, graphs=Graphs(graphed), chunk_size=2048)


@pytest.mark.parametrize(("graphed", "ceiling"), [(False, 900), (True, 200)])
def test_more_minibatches_bring_no_more_host_reads_and_few_operators(device, graphed, ceiling):
    counts = {}
    for passes in (1, 3):
        options = {"clip_param": 0.2, "sgd_minibatch_size": 6, "optimizer": "muon", "normalize_rewards": True}
        counted = learner(impala.Agent, default_network(device, graphed), num_sgd_iter=passes, **options)
        batch = random_batch(device=device)
        counted.learn(batch, 0, 1)
        with counting() as counts[passes]:
            counted.learn(batch, 0, 1)
    assert counts[1]["reads"] == counts[3]["reads"] == 1
    each = (counts[3]["operators"] - counts[1]["operators"]) / 8
    print(f"{each} operators for each minibatch")
    assert each <= ceiling


@pytest.mark.parametrize(("graphed", "ceiling"), [(False, 85), (True, 30)])
def test_an_acting_step_has_one_host_read_and_few_operators(device, graphed, ceiling):
    counts, experiment = {}, shrunk("impala", env_threads=1)
    model = impala_cnn.Model(
        np.zeros((64, 64, 3)), type("Actions", (), {"n": 15}), pooling="max", layer_norm=True
    )
    net = network(1, model, (64, 64, 3), device=device, graphs=Graphs(graphed))
    for length in (4, 12):
        sampler = Sampler(experiment.with_config(rollout_fragment_length=length), net, None, 2, 0)
        sampler.sample(Request(1, 1000))
        with counting() as counts[length]:
            sampler.sample(Request(1, 1000))
    assert (counts[4]["reads"], counts[12]["reads"]) == (4, 12)
    each = (counts[12]["operators"] - counts[4]["operators"]) / 8
    print(f"{each} operators for each step")
    assert each <= ceiling


def test_a_batchs_memory_is_used_again_only_once_no_part_of_it_is_kept():
    model = impala_cnn.Model(np.zeros((64, 64, 3)), type("Actions", (), {"n": 15}), channels=[4])
    experiment = shrunk("impala", env_threads=1, rollout_fragment_length=4)
    sampler = Sampler(experiment, network(1, model, (64, 64, 3)), None, 2, 0)

    def frames():
        return sampler.sample(Request(1, 1000))[1]["obs"]

    kept = frames()[1, 2:].numpy()
    before, address = kept.copy(), frames().data_ptr()
    bait = np.empty((2, 4, 64, 64, 3), np.uint8)  # takes that memory if it was freed
    assert frames().data_ptr() == address != bait.ctypes.data
    assert np.array_equal(kept, before)

"""The GPU's path. Each test runs on a GPU if there is one, and on the CPU with tapes in place of graphs."""

import copy
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import tape
import torch
from helpers import LAPTOP, shrunk, to_the_end, toy, trainer_of
from learners import learner, network, random_batch, weights_of
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from agents import impala, ppg
from models import impala_cnn
from procgen_kit import load_policy
from procgen_kit.acting.sampler import Request, Sampler
from procgen_kit.api import launch
from procgen_kit.learning import graphs
from procgen_kit.learning.graphs import Graphs
from procgen_kit.learning.tensors import CPU
from procgen_kit.training.plan import Plan


@pytest.fixture(params=["tape", "cuda"])
def device(request, monkeypatch):
    if request.param == "tape":
        monkeypatch.setattr(graphs, "record", tape.record)
        yield CPU
        return
    request.getfixturevalue("gpu")
    with (
        torch.cuda.stream(torch.cuda.Stream()),
        torch.backends.cudnn.flags(True, False, True, allow_tf32=False),
    ):
        yield torch.device("cuda", 0)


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


def test_recording_moves_no_weight_statistic_or_optimiser_state(device, monkeypatch):
    def checked(work, after=None):
        before = copy.deepcopy((weights_of(graphed), graphed.state_dict()))
        recorded = record(work, after)
        torch.testing.assert_close((weights_of(graphed), graphed.state_dict()), before, atol=0, rtol=0)
        count.append(recorded)
        return recorded

    graphed = learner(impala.Agent, network(1, with_batch_norm(), device=device, graphs=Graphs(True)))
    record, count = graphs.record, []
    monkeypatch.setattr(graphs, "record", checked)
    for _ in range(5):
        graphed.learn(random_batch(device=device), 0, 0)
    assert len(count) == 3  # forward, backward, and the step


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


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda x: x / max(1.0, x.abs().max().item()), "reads a tensor's values"),
        (lambda x: x + x[x > 0].sum() * 0, "reads a tensor's values"),
        (lambda x: x * torch.tensor([2.0]).to(x.device), "from the host"),
        (lambda x: x * np.random.default_rng().random(), "anew in each call"),
    ],
)
def test_what_cannot_be_recorded_runs_eagerly_with_one_notice(device, caplog, change, said):
    model = network().model
    model.policy.register_forward_hook(lambda module, inputs, output: change(output))
    net = network(1, model, device=device, graphs=Graphs(True))
    losses = [
        learner_.learn(random_batch(device=device), 0, 0) for learner_ in [learner(impala.Agent, net)] * 6
    ]
    assert losses[-1]["value_loss"] < losses[0]["value_loss"]
    assert (caplog.text.count("without a CUDA graph"), said in caplog.text) == (1, True)
    assert captured(net) == 1  # the optimiser's step


@pytest.mark.slow
@pytest.mark.parametrize("name", ["competitive", "lstm", "ppg", "drac", "daac", "plr", "dqn"])
def test_each_experiment_trains_alike_with_and_without_graphs(device, request, monkeypatch, caplog, name):
    machine = LAPTOP if device == CPU else request.getfixturevalue("gpu")
    options = {"learner_threads": 1, "precision": "float32", "deterministic": True}
    compute, results = Plan.compute, []
    for on in (False, True):
        monkeypatch.setattr(Plan, "compute", lambda *args, on=on: replace(compute(*args), graphs=Graphs(on)))
        experiment = shrunk(name, 384, **options)
        with trainer_of(experiment, machine, overlapped=experiment.config.max_policy_lag) as trainer:
            assert to_the_end(trainer).counters.trained_steps == 384
            assert captured(trainer.replica.learner.network) >= 3 * on  # acting, the passes, and the step
            results.append(weights_of(trainer.replica.learner))
    assert "without a CUDA graph" not in caplog.text
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["competitive", "ppg", "plr"])
def test_a_run_goes_from_the_gpu_to_the_cpu_and_back(gpu, tmp_path, name):
    for stretch, machine in enumerate((gpu, LAPTOP, gpu), 1):
        summary = launch.train(shrunk(name, 512 * stretch), tmp_path, machine=machine)
        assert (summary["error"], summary["trained_steps"]) == (None, 512 * stretch)
    assert next(load_policy(tmp_path).model.parameters()).is_cuda


def test_an_agents_state_returns_to_its_device(gpu):
    first, second = (learner(ppg.Agent, network(device=torch.device("cuda", 0))) for _ in range(2))
    first.learn(random_batch(device="cuda"), 0, 0)
    second.load_state_dict({key: tensor.cpu() for key, tensor in first.state_dict().items()})
    assert (second.agent.state["obs"].is_cuda, second.agent.state["filled"].is_cuda) == (True, False)


def test_deterministic_gives_the_same_weights_on_a_gpu(gpu):
    results = []
    for _ in range(2):
        model = {"model.custom_model": "impala_cnn", "model.custom_model_config": {"pooling": "max"}}
        with trainer_of(shrunk("competitive", 1024, deterministic=True, **model), gpu) as trainer:
            results.append(weights_of(to_the_end(trainer).learner))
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


def default_network(graphed, depth=3):
    """That of impala.yaml, on small frames: their size changes no count."""
    model = impala_cnn.Model(np.zeros((16, 16, depth)), network().spaces[1], pooling="max", layer_norm=True)
    return network(1, model, (16, 16, depth), graphs=Graphs(graphed), chunk_size=2048)


@pytest.mark.parametrize(("graphed", "ceiling"), [(False, 900), (True, 200)])
def test_more_minibatches_bring_no_more_host_reads_and_few_operators(monkeypatch, graphed, ceiling):
    monkeypatch.setattr(graphs, "record", tape.record)
    counts = {}
    for passes in (1, 3):
        options = {"clip_param": 0.2, "sgd_minibatch_size": 6, "optimizer": "muon", "normalize_rewards": True}
        counted = learner(impala.Agent, default_network(graphed), num_sgd_iter=passes, **options)
        batch = random_batch()
        counted.learn(batch, 0, 1)
        with counting() as counts[passes]:
            counted.learn(batch, 0, 1)
    assert counts[1]["reads"] == counts[3]["reads"] == 1
    each = (counts[3]["operators"] - counts[1]["operators"]) / 8
    print(f"{each} operators for each minibatch")
    assert each <= ceiling


@pytest.mark.parametrize(("graphed", "ceiling"), [(False, 85), (True, 30)])
def test_an_acting_step_has_one_host_read_and_few_operators(monkeypatch, graphed, ceiling):
    monkeypatch.setattr(graphs, "record", tape.record)
    counts, experiment = {}, shrunk("impala", env_threads=1)
    model = impala_cnn.Model(
        np.zeros((64, 64, 3)), type("Actions", (), {"n": 15}), pooling="max", layer_norm=True
    )
    net = network(1, model, (64, 64, 3), graphs=Graphs(graphed))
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

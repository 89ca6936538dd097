"""Several learners. The cluster tests run `two_learners.py` on two real Ray nodes."""

import json
import sys
from dataclasses import replace

import numpy as np
import pytest
from helpers import LAPTOP, ROOT, background, isolated, shrunk, toy
from hypothesis import given
from hypothesis import strategies as st

from procgen_kit.api import launch
from procgen_kit.cluster.session import RaySession
from procgen_kit.config.keys import Config
from procgen_kit.config.layout import choose_layout
from procgen_kit.runs import checkpoint
from procgen_kit.scoring.rollout import rollout
from procgen_kit.system.errors import Refused
from procgen_kit.system.machine import Machine, Node

pytestmark = pytest.mark.xdist_group("learners")
clusters = st.lists(st.builds(Node, st.integers(0, 12), st.integers(0, 4)), min_size=1, max_size=4).map(tuple)


def places(nodes, cpus, gpu):
    """How many such actors Ray can place: a share of a GPU lies on one device."""
    return sum(min(node.cpus // cpus, node.gpus * int(1 / gpu + 1e-9) if gpu else 10**6) for node in nodes)


def test_three_shares_on_two_gpus_are_halves():
    config = Config(num_workers=3, train_batch_size=3072)
    for machine in (Machine(8, 2**36, 1, (Node(8, 2),)), Machine(8, 2**36, 3)):
        assert choose_layout(config, machine)[0].num_gpus_per_worker == 0.5
        found, notices = choose_layout(replace(config, num_gpus_per_worker=0.66), machine)
        assert (found.num_gpus_per_worker, "from 0.66 to 0.5" in notices[0]) == (0.5, True)


@given(clusters, st.integers(1, 12), st.integers(1, 8), st.just("auto") | st.floats(0, 1))
def test_ray_can_place_every_layout(nodes, workers, learners, share):
    machine = Machine(4, 2**36, 0, nodes)
    found, _ = choose_layout(Config(num_workers=workers, num_gpus_per_worker=share), machine)
    assert (
        places(nodes, 1, max(found.num_gpus_per_worker, 0.01 * bool(found.num_gpus_per_worker)))
        >= found.num_workers
    )
    found, notices = choose_layout(Config(num_learners=learners, train_batch_size=32 * 840), machine)
    assert 840 % sum(found.envs) == 0
    if found.num_learners > 1:
        assert (
            places(nodes, max(found.learner_threads, found.env_threads), found.num_gpus) >= found.num_learners
        )
    assert bool(notices) or found.num_learners == learners


@pytest.mark.parametrize("name", ["ppg", "dqn"])
def test_an_agent_with_a_buffer_is_refused_with_the_reason(name):
    with pytest.raises(Refused, match="keeps a buffer"):
        launch.train(shrunk(name, num_learners=2), machine=LAPTOP)


@pytest.mark.slow
def test_the_other_agents_train_or_are_refused_with_the_reason(tmp_path):
    with RaySession() as session:
        session.start(200 * 2**20)
        for name in ("lstm", "daac"):
            options = {"num_learners": 2, "evaluation_interval": 2, "evaluation_num_episodes": 1}
            summary = launch.train(
                shrunk(name, 300, **options, **{"env_config.env_name": "bigfish"}),
                tmp_path / name,
                machine=LAPTOP,
            )
            assert (summary["error"], summary["trained_steps"], summary["env_steps"]) == (None, 256, 256)
            assert rollout(tmp_path / name, 1)["episodes"] == 1
        with pytest.raises(Refused, match="chooses levels"):
            launch.train(shrunk("plr", num_learners=2), machine=LAPTOP)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("cluster")
    command = isolated(sys.executable, ROOT / "tests/two_learners.py", scratch)
    with background(command, scratch / "log", env={"HOME": str(scratch)}) as process:
        return scratch, process.result(timeout=600)


def logged(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.slow
def test_two_learners_make_the_update_of_one_and_resume_as_one(cluster, tmp_path):
    scratch, summaries = cluster
    options = {"top": {"run": "toys:Fixed"}, "clip_param": 0.2, "num_sgd_iter": 2, "lr": 0.05}
    launch.train(toy(steps=256, log=str(tmp_path / "log"), **options), tmp_path / "run", machine=LAPTOP)
    alone = logged(tmp_path / "log")
    first, second = (
        [each for each in logged(scratch / "fixed.log") if each["rank"] == rank] for rank in (0, 1)
    )
    assert first[0]["parent"] != second[0]["parent"]  # two nodes
    assert [each["weights"] for each in first] == [each["weights"] for each in second]
    np.testing.assert_allclose(*([each["weights"] for each in log] for log in (first, alone)), atol=1e-5)
    assert len({str(env) for each in (first[0], second[0]) for env in each["envs"]}) == 8  # four envs each
    assert summaries["fixed"]["env_steps"] == summaries["fixed"]["trained_steps"] == 256

    resumed = launch.train(
        toy(steps=400, log=str(scratch / "fixed.log"), **options), scratch / "fixed", machine=LAPTOP
    )
    assert (
        resumed["trained_steps"],
        checkpoint.find(scratch / "fixed").tensors().training["optimizer/0.step"],
    ) == (384, 12)


@pytest.mark.slow
def test_a_run_of_one_learner_goes_on_with_two(cluster):
    scratch, summaries = cluster
    assert (summaries["resumed"]["stop_reason"], summaries["resumed"]["updates"]) == ("steps", 6)
    state = checkpoint.find(scratch / "resumed").tensors().training
    assert (state["optimizer/0.step"], state["reward_sums"][0]) == (6, 384)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "cause"), [("crash", "process died"), ("raise", "the planted fault"), ("nan", "loss = inf")]
)
def test_one_learners_fault_ends_the_run_with_its_cause(cluster, how, cause):
    scratch, summaries = cluster
    assert summaries[how]["error"].startswith("Learner 1: ")
    assert cause in summaries[how]["error"]
    saved = checkpoint.find(scratch / how)
    assert saved.counters.trained_steps == summaries[how]["trained_steps"] == 128
    assert saved.tensors().model["table"].isfinite().all()

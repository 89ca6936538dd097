import copy
import json
import sys

import pytest
import torch
from helpers import run
from learners import learner, network

from agents import impala
from benchmarks import plain, strength
from procgen_kit.config.games import normalize


def test_the_peers_update_is_the_kits():
    """Or the benchmarks would compare different work."""
    torch.manual_seed(0)
    model, batch = plain.make_model(), plain.empty_batch(2)
    batch["rewards"].normal_()
    ours = learner(impala.Agent, network(model=copy.deepcopy(model), frame=plain.FRAME), train_batch_size=64)
    plain.update(model, torch.optim.Adam(model.parameters()), batch, chunk=32)
    ours.learn(batch, 0, 0)
    torch.testing.assert_close([p.grad for p in model.parameters()], ours.fitter.optimizers[0].gradients)


@pytest.mark.slow
def test_the_gpu_benchmark_can_be_rehearsed():
    printed = run([sys.executable, "-m", "benchmarks.gpu", "--only", "kit", "bare loop"]).stdout
    result = json.loads(printed.splitlines()[-1])
    ours, bare = (result["results"][name] for name in ("kit", "bare loop"))
    assert "error" not in ours | bare
    assert ours["shares"]["learning"] > 0
    assert 0 < sum(ours["shares"].values()) < 2.1  # acting may go on beside learning


@pytest.mark.slow
def test_strength_keeps_what_is_done_and_shows_the_published_figures(outputs):
    command = [
        sys.executable,
        "-m",
        "benchmarks.strength",
        "experiments/quickstart.yaml",
        "--steps=2048",
        "--episodes=4",
    ]
    first = json.loads(run([*command, "--games=starpilot"]).stdout.splitlines()[-1])
    (stored,) = outputs.glob("strength-*/*/rollout.json")
    written, score = stored.stat().st_mtime_ns, json.loads(stored.read_text())
    assert first["games"]["starpilot"]["return"] == [score["mean_return"], score["ci95"]]
    assert first["mean_score"][0] == pytest.approx(score["normalized_score"])
    assert json.loads(run([*command, "--games=starpilot"]).stdout.splitlines()[-1]) == first
    assert stored.stat().st_mtime_ns == written


def test_the_published_figures():
    assert strength.published_ppo("starpilot", 500_000, 0) == 4.88
    assert strength.published_ppo("starpilot", 500_000, 200) == 3.89
    assert strength.published_ppo("starpilot", 300_000, 0) is None
    scores = [normalize(game, "easy", value) for game, value in strength.FINALIST.items()]
    assert sum(scores) / 6 == pytest.approx(0.688, abs=1e-3)

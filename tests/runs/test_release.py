"""Code that was written against release 1.0.0, and runs that it stored."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import LAPTOP, toy

from procgen_kit import load_policy
from procgen_kit.api import launch
from procgen_kit.reporting.page import write_report
from procgen_kit.runs import checkpoint
from procgen_kit.scoring.rollout import rollout

STORED = Path(__file__).parents[1] / "stored" / "release-1"
OPTIONS = {
    "impala": {"optimizer": "muon", "clip_param": 0.2},
    "ppo": {"sgd_minibatch_size": 32, "normalize_rewards": True},
    "ppg": {"sgd_minibatch_size": 32, "aux_buffer_steps": 128},
    "random": {},
    "reinforce": {},
}


def experiment(name, steps):
    code = "stored.release_1_code"
    return toy({"run": f"{code}:{name.title()}"}, f"{code}:Model", steps=steps, lr=0.01, **OPTIONS[name])


@pytest.mark.parametrize("name", OPTIONS)
def test_a_stored_run_scores_reports_and_resumes(tmp_path, name):
    path, expected = (
        shutil.copytree(STORED / name, tmp_path / "run"),
        json.loads((STORED / "expected.json").read_text()),
    )
    obs = np.random.default_rng(0).integers(4, size=(2, 1, 1, 12), dtype=np.uint8)
    np.testing.assert_allclose(load_policy(path).logits(obs), expected[name]["logits"], atol=1e-6)
    write_report([path], tmp_path / "report.html")
    assert "4 episodes" in (tmp_path / "report.html").read_text()
    assert rollout(path, 4)["returns"] == expected[name]["returns"]

    before = checkpoint.find(path).tensors().training
    summary = launch.train(experiment(name, 256), path, machine=LAPTOP)
    assert (summary["error"], summary["updates"], summary["trained_steps"]) == (None, 4, 256)
    after = checkpoint.find(path).tensors().training
    assert after["agent/seen"] == 256
    if name != "random":
        assert after["optimizer/1.step"] > before["optimizer/1.step"] > 0
        assert after["optimizer/1.exp_avg_sq"].ge(0.9 * before["optimizer/1.exp_avg_sq"]).all()
    header = (path / "progress.csv").read_text().partition("\n")[0]
    assert ("learner/logit_size" in header) == (name not in ("random", "reinforce"))
    assert not list(path.glob("*.kept-*"))
    if name == "ppg":  # its half-full buffer was filled up, and used
        assert (before["agent/filled"], after["agent/filled"]) == (torch.tensor(64), torch.tensor(0))


def test_repeating_the_command_finds_an_unfinished_run(outputs):
    path = shutil.copytree(STORED / "ppo", outputs / "test-toys-cues-001")
    (path / "summary.json").unlink()
    assert launch.train(experiment("ppo", 192), machine=LAPTOP)["run"] == str(path)

"""Runs that release 1.2.0 stored, with other defaults than today's. written.json has their experiments."""

import json
import shutil

import pytest
from helpers import ROOT

import procgen_kit
from procgen_kit.config.checking import as_data
from procgen_kit.config.schema import Experiment, flatten
from procgen_kit.reporting.labels import group
from procgen_kit.reporting.runs import read_runs
from procgen_kit.runs import checkpoint, code, migrations
from procgen_kit.runs.record import Record

STORED = ROOT / "tests/stored/release-1.2"
WRITTEN = json.loads((STORED / "written.json").read_text())
IDLE = ("vf_loss_coeff", "advantage_memory")


def as_written(name, steps):
    """Without the keys that had no effect, and are refused now."""
    config = {"train_batch_size": 8, "rollout_fragment_length": 4, "sgd_minibatch_size": 8}
    config["env_config"] = {"env_name": "starpilot"}
    config["model"] = {"custom_model_config": {"channels": [2], "hidden": 4, "pooling": "max"}}
    config |= {key: value for key, value in WRITTEN[name].get("config", {}).items() if key not in IDLE}
    return {**WRITTEN[name], "stop": {"timesteps_total": steps}, "config": config}


@pytest.mark.parametrize("name", WRITTEN)
def test_a_stored_run_scores_and_resumes_with_the_settings_that_it_trained_with(tmp_path, name):
    run = shutil.copytree(STORED / name, tmp_path / "run")
    stored = json.loads((run / "rollout.json").read_text())
    assert procgen_kit.rollout(run, episodes=2)["lengths"] == stored["lengths"]
    before = flatten(json.loads((run / "run.json").read_text())["resolved"]["experiment"]["config"])
    for steps, experiment in ((16, as_written(name, 16)), (24, as_written(name, 24)), (32, None)):
        if experiment is None:
            shutil.copy(STORED / name / "experiment.yaml", run)
        summary = procgen_kit.train(
            experiment or run / "experiment.yaml", set={"stop.timesteps_total": steps}, output=run
        )
        assert summary["trained_steps"] == steps
        after = flatten(checkpoint.find(run).manifest["experiment"]["experiment"]["config"])
        changed = {key for key in before if before[key] != after[key]}
        assert changed <= {*IDLE, "learner_threads", "env_threads", "worker_threads", "precision"}
        assert "model.custom_model_config.auxiliary_value" not in after


def test_the_same_command_finds_the_unfinished_run_and_a_new_one_gets_the_new_defaults(outputs):
    run = shutil.copytree(STORED / "ppo", outputs / "experiment-starpilot-001")
    (run / "summary.json").unlink()
    assert procgen_kit.train(as_written("ppo", 8))["run"] == str(run)
    assert checkpoint.find(procgen_kit.train(as_written("ppo", 8)) and outputs / "experiment-starpilot-002")
    assert len(group(read_runs([outputs])[0])) == 2
    old_way = {"config.normalize_rewards": False, "config.seed": 1}
    procgen_kit.train(as_written("ppo", 8), set=old_way)
    assert sorted(map(len, group(read_runs([outputs])[0]).values())) == [1, 2]


@pytest.mark.parametrize(
    "run", [*(STORED / name for name in WRITTEN), *(ROOT / "tests/stored/release-1").glob("*/")], ids=str
)
def test_the_table_has_every_key_that_a_stored_run_lacks(run):
    data = Record.read(run).asked
    today = flatten(as_data(Experiment.stored(data, "run.json", with_agent=True)))
    assert today.keys() <= flatten(*data.values()).keys()


@pytest.mark.parametrize("name", ["ppo", "ppg", "daac"])
def test_the_table_has_every_default_that_has_changed(name):
    (stored,) = Record.read(STORED / name).asked.values()
    today = as_data(type(Experiment.stored({"it": stored}, "run.json", with_agent=True).config)())
    written = as_written(name, 8)["config"]
    changed = {
        f"config.{key}" for key in today.keys() - written.keys() if today[key] != stored["config"][key]
    }
    assert changed - {"config.chunk_size"} <= migrations.CHANGED_DEFAULTS["2.0.0"].keys()


def test_the_table_ends_with_todays_version_of_each_shipped_file():
    """After an edit, add the new hash. If the file now computes something else, it must have a new name."""
    for name, hashes in migrations.SAME_CODE.items():
        assert code.hashed((ROOT / name).read_bytes()) == hashes[-1], name

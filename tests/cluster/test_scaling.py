"""tune, sweep, a user's own Tuner, and a real cluster."""

import json
import os
import signal
import sys
from collections import Counter
from pathlib import Path

import pytest
from helpers import KIT, LAPTOP, ROOT, background, isolated, kit, run, toy, wait_for, write_yaml
from PIL import Image

import procgen_kit
from procgen_kit.api import launch
from procgen_kit.cluster.grid import Grid
from procgen_kit.config.loader import Draft
from procgen_kit.config.reader import Document
from procgen_kit.runs.progress import read_rows
from procgen_kit.system.errors import Refused


def expand(*arguments):
    return (grid := Grid(*arguments)).trials(), grid.skipped


def with_grid(data, **grids):
    data["test"]["config"].update({key: {"grid_search": values} for key, values in grids.items()})
    return data


def test_a_sweep_is_games_by_seeds_by_grid():
    draft = Draft.of(Document("f", with_grid({"test": {"config": {"seed": 5}}}, lr=[1e-4, 1e-3])))
    trials, _ = expand(draft, ["maze", "miner"], 2)
    found = {(t.experiment.game, t.experiment.config.seed, t.experiment.config.lr) for t in trials}
    assert found == {(game, seed, lr) for game in ("maze", "miner") for seed in (5, 6) for lr in (1e-4, 1e-3)}
    assert len({trial.name for trial in trials}) == 8
    with pytest.raises(Refused, match="at most 1"):
        expand(draft.with_values({"config.gamma": {"grid_search": [0.9, 2]}}), [], 1)


def test_a_grid_of_rates_replaces_the_files_schedule():
    draft = Draft.of(Document("f", {"test": {"config": {"lr_schedule": [[0, 0.1]]}}}))
    trials, _ = expand(draft.with_values({"config.lr": {"grid_search": [0.2, 0.3]}}), [], 1)
    assert [(t.experiment.config.lr, t.experiment.config.lr_schedule) for t in trials] == [
        (0.2, None),
        (0.3, None),
    ]


def test_samples_are_drawn_from_ranges_and_repeat():
    ranges = {
        "lr": {"loguniform": [1e-6, 1e-2]},
        "gamma": {"uniform": [0.99, 0.999]},
        "optimizer": {"choice": ["adam", "muon"]},
    }
    draft = Draft.of(Document("f", {"test": {"config": ranges}}))
    trials, _ = expand(draft, [], 1, 40)
    configs = [trial.experiment.config for trial in trials]
    assert 12 < sum(config.lr < 1e-4 for config in configs) < 28
    assert all(1e-6 <= config.lr <= 1e-2 and 0.99 <= config.gamma <= 0.999 for config in configs)
    assert (len({config.gamma for config in configs}) > 30, {config.optimizer for config in configs}) == (
        True,
        {"adam", "muon"},
    )
    assert expand(draft, [], 1, 3)[0] == trials[:3]
    for values, samples, said in (({}, None, "--samples"), ({"config.lr.loguniform": [0, 1]}, 2, "above 0")):
        with pytest.raises(Refused, match=said):
            expand(draft.with_values(values), [], 1, samples)


@pytest.mark.slow
def test_tune_finds_the_layout_that_suits_the_env(toy_file, tmp_path):
    # A step sleeps as long for 8 envs as for 2, so the most envs are the fastest by far.
    path, best = toy_file(steps=10**8, seconds=7200, env_config={"sleep": 0.01}), tmp_path / "best.yaml"
    result, said = kit("tune", path, "--seconds", 35, "--write", best)
    assert {each["num_workers"] for each in result["results"]} == {0, 1}
    assert result["best"]["num_envs_per_worker"] == 8
    assert result["budget_seconds"] == pytest.approx(10**8 / result["best"]["steps_per_second"])
    assert "does not fit the time limit" in said.splitlines()[-1]
    assert "workers \\ envs per worker" in said
    assert Image.open(result["heat_map"]).width > 300
    written = Draft.read(best).check()[0]
    assert (written.config.num_envs_per_worker, written.config.train_batch_size) == (8, 64)
    assert (written.stop.timesteps_total, written.stop.time_total_s) == (10**8, 7200)


@pytest.mark.slow
def test_a_sweep_resumes_and_outlives_a_failed_trial(tmp_path):
    brake = tmp_path / "brake"
    brake.touch()
    slow, broken = {"brake": str(brake)}, {"fail_at": 20}
    path = write_yaml(
        tmp_path / "e.yaml",
        with_grid(toy(loggers=[{"toys:Notes": {"how": "raise"}}]).to_data(), env_config=[broken, {}, slow]),
    )
    command = ["sweep", path, "--episodes", 4, "--output", tmp_path / "sweep"]
    as_a_background_job = ["sh", "-c", 'trap "" INT; exec "$@"', "sh"]
    with background([*as_a_background_job, *KIT, *command, "--json"], tmp_path / "log") as process:
        wait_for(lambda: any(read_rows(run) for run in tmp_path.glob("sweep/*brake*")))
        wait_for(lambda: any(tmp_path.glob("sweep/*/rollout.json")))
        os.killpg(process.pid, signal.SIGINT)
        wait_for(lambda: any(tmp_path.glob("sweep/*brake*/.stop")))
        brake.unlink()
        first = process.result(status=1)
        wait_for(lambda: not process.family(), 30)
    assert [trial["status"] for trial in first["trials"]] == ["failed", "scored", "interrupted"]
    assert "the planted fault" in first["trials"][0]["error"]
    done, halted = (Path(trial["run"]) for trial in first["trials"][1:])
    written = (done / "rollout.json").stat().st_mtime_ns
    assert any(halted.glob("checkpoints/step-*"))

    second, said = kit(*command, status=1)
    assert "The logger toys:Notes failed" in said
    assert "run_trial" not in said  # Tune's own name for a trial
    assert [trial["status"] for trial in second["trials"]] == ["failed", "scored", "scored"]
    assert (done / "rollout.json").stat().st_mtime_ns == written
    summary = json.loads((halted / "summary.json").read_text())
    assert summary["trained_steps"] == summary["env_steps"] == 1024
    assert "learner_threads: 1" in (halted / "experiment.yaml").read_text()


def test_an_invalid_sample_is_skipped_with_its_reason():
    draft = Draft.of(Document("f", {"test": {"config": {"gamma": {"uniform": [0.5, 1.5]}}}}))
    trials, skipped = expand(draft, [], 1, 10)
    assert sorted([*(trial.sample for trial in trials), *skipped]) == list(range(10))
    assert {"at most 1" in str(reason) for reason in skipped.values()} == {True}


@pytest.mark.slow
def test_a_search_stops_bad_settings_resumes_and_writes_its_winner(tmp_path):
    command = ["sweep", ROOT / "benchmarks/search.yaml", "--search", "bayes", "--stop-early", "--episodes", 4]
    command += ["--output", tmp_path / "search", "--set", "config.gamma={uniform: [0, 1.3]}"]
    first, said = kit(*command, "--samples", 8)
    states = Counter(trial["status"] for trial in first["trials"])
    assert (set(states), states.total() + len(first["skipped"])) == ({"scored", "stopped"}, 8)
    assert "at most 1" in first["skipped"][0]["error"] in said
    budget = max(trial["env_steps"] for trial in first["trials"])
    assert all(
        (trial["env_steps"] <= budget / 3) == (trial["status"] == "stopped") for trial in first["trials"]
    )
    stamps = {path: path.stat().st_mtime_ns for path in tmp_path.glob("search/*/rollout.json")}

    second, _ = kit(*command, "--samples", 11, "--write", tmp_path / "best.yaml")
    assert second["trials"][: states.total()] == first["trials"]
    assert {path: path.stat().st_mtime_ns for path in stamps} == stamps
    assert len({json.dumps(trial["values"]) for trial in second["trials"]}) + len(second["skipped"]) == 11
    best = max(
        (trial for trial in second["trials"] if trial["status"] == "scored"),
        key=lambda trial: trial["mean_return"],
    )
    assert Draft.read(tmp_path / "best.yaml").check()[0].config.gamma == best["values"]["config.gamma"]
    assert procgen_kit.rollout(best["run"], episodes=4)["mean_return"] == second["best"]["score"]


@pytest.mark.slow
def test_two_real_nodes(repository, tmp_path):
    """The second node has no copy of the user's files, and is killed in a run and in a sweep."""
    (repository / "models/mine.py").write_text((ROOT / "tests/toys.py").read_text() + "\nModel = Linear\n")
    for name, sleep in (("run", 0.03), ("sweep", 0.05)):
        data = toy(steps=1920, top={"checkpoint_freq": 2}).to_data()
        data["test"]["env"] = "models.mine:cues"
        env_config = {"sleep": sleep, "tally": str(tmp_path / f"{name}.tally")}
        data["test"]["config"].update(model={"custom_model": "mine"}, env_config=env_config)
        write_yaml(repository / f"{name}.yaml", data)
    command = isolated(sys.executable, ROOT / "tests/two_nodes.py", repository, tmp_path)
    with background(command, tmp_path / "log", cwd=tmp_path, env={"HOME": str(tmp_path)}) as process:
        trained, swept = process.result(timeout=500)
    assert "died, and is replaced" in process.log.read_text()
    assert trained["stop_reason"] == "steps"
    assert 1920 - 192 <= trained["trained_steps"] < trained["env_steps"] <= 1920
    assert [trial["status"] for trial in swept["trials"]] == ["scored", "scored"]
    assert all((Path(trial["run"]) / "checkpoints/step-000001920").is_dir() for trial in swept["trials"])


@pytest.mark.slow
def test_a_cluster_that_is_not_there_is_refused():
    done = run(isolated(*KIT, "train", "--ray-address", "127.0.0.1:6379"), status=2)
    assert "no Ray cluster answers" in done.stderr


def test_a_rung_is_a_share_of_whichever_budget_ends_first(tmp_path):
    experiment = toy(steps=10**9, seconds=3, env_config={"sleep": 0.001})
    summary = launch.train(experiment, tmp_path, machine=LAPTOP, pause_at=1 / 9)
    assert (summary["stop_reason"], summary["train_seconds"] < 2) == ("interrupted", True)


@pytest.mark.slow
def test_optuna_hears_of_an_invalid_sample_and_a_promotion_stands(tmp_path):
    from procgen_kit.cluster.search import Search, _Settings

    draft = Draft.read(ROOT / "benchmarks/search.yaml").with_values({"config.gamma": {"uniform": [0, 3]}})
    settings = _Settings(Search(Grid(draft, [], 1, 8), True, True), tmp_path, {"settings": []})
    assert settings.suggest("a")["runs"]
    assert [settings.goes_on("a", 1, proposed) for proposed in (False, True, False)] == [False, True, True]
    assert not settings.goes_on("a", 3, False)
    while settings.suggest("b") != settings.FINISHED:
        pass
    states = Counter(trial.state.name for trial in settings.optuna._ot_study.trials)
    assert (states["PRUNED"], states["FAIL"]) == (len(settings.grid.skipped), 0)
    assert states["PRUNED"]

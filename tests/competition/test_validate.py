import codecs
import json
import shutil

import pytest
from helpers import ROOT, commit, edit, git, kit, write_yaml

from procgen_kit.competition import static
from procgen_kit.competition.rounds import ROUND_VARIABLE, apply_round, load_round
from procgen_kit.competition.tree import Tree
from procgen_kit.competition.validate import validate
from procgen_kit.config.games import GAMES
from procgen_kit.config.loader import Draft
from procgen_kit.system.errors import Refused

EXPERIMENT = "experiments/cpu.yaml"


def codes(root):
    report = validate(root, static=True)
    assert all(problem["fix"] and problem["message"] and problem["file"] for problem in report["problems"])
    assert report["ok"] == all(problem["severity"] == "warning" for problem in report["problems"])
    return sorted(problem["code"] for problem in report["problems"])


@pytest.mark.parametrize("name", [path.name for path in sorted(ROOT.glob("experiments/*.yaml"))])
def test_every_shipped_experiment_can_be_submitted(repository, name):
    (repository / EXPERIMENT).write_bytes((ROOT / "experiments" / name).read_bytes())
    as_in_their_papers = name in ("daac.yaml", "drac.yaml", "plr.yaml")  # 25M steps
    assert codes(repository) == ["rule-steps"] * as_in_their_papers


def test_the_zoo_is_never_sent_and_nothing_may_start_from_it(repository):
    (repository / "zoo/maze").mkdir(parents=True)
    (repository / "zoo/maze/model.safetensors").touch()
    (repository / ".dockerignore").unlink()
    edit(repository / EXPERIMENT, "  config:\n", "  config:\n    initial_weights: ./zoo/maze\n")
    commit(repository)
    tree = Tree.of_checkout(repository)
    assert [
        "zoo/maze/model.safetensors" in names for names in (tree.files, tree.sent(), tree.in_image())
    ] == [True, False, False]
    assert codes(repository) == ["rule-pretrained"]


@pytest.mark.parametrize(
    ("file", "old", "new", "code"),
    [
        ("aicrowd.json", '"docker_build": true', '"docker_build": false', "docker-build-off"),
        ("aicrowd.json", '"docker_build": true', '"docker_build": "true"', "docker-build-off"),
        ("aicrowd.json", '"docker_build": true,', "", "docker-build-off"),
        ("aicrowd.json", '"debug": false', '"debug": false,', "manifest-invalid"),
        ("aicrowd.json", '["your-aicrowd-username"]', '"me"', "manifest-invalid"),
        ("aicrowd.json", '"debug"', '"debgu"', "manifest-unknown-key"),
        ("requirements.txt", "torch==", "torch>=", "requirement-unpinned"),
        ("Dockerfile", "-r /tmp/requirements.txt", "torch", "pins-not-installed"),
        ("run.sh", "experiments/cpu.yaml", "experiments/gone.yaml", "experiment-missing"),
        (EXPERIMENT, "train_batch_size", "train_bach_size", "experiment-invalid"),
        ("models/small_cnn.py", "import torch\n", "import pytest\nimport torch\n", "import-unpinned"),
        ("Dockerfile", "RUN if [", "RUN --mount=type=cache,target=/root/.cache if [", "needs-buildkit"),
        ("Dockerfile", "USER aicrowd", "RUN <<END\ntrue\nEND\nUSER aicrowd", "needs-buildkit"),
        (".dockerignore", "dist\n", "models/small_cnn.py\n", "file-ignored"),
    ],
)
def test_a_mistake_has_its_code(repository, file, old, new, code):
    edit(repository / file, old, new)
    assert codes(repository) == [code]


def test_an_import_that_the_code_can_do_without_needs_no_pin(repository):
    optional = "try:\n    import pytest\nexcept ImportError:\n    pass\nimport PIL, torch\n"
    edit(repository / "models/small_cnn.py", "import torch\n", optional)
    assert codes(repository) == []


@pytest.mark.parametrize("limit", ["MAX_ENTRIES", "MAX_UNPACKED_BYTES", "MAX_UPLOAD_BYTES"])
def test_a_submission_over_a_servers_limit(repository, monkeypatch, limit):
    monkeypatch.setattr(static, limit, 100)
    assert codes(repository) == ["server-limit"]


def test_a_failure_of_git_is_not_taken_for_no_repository(repository, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
        patch.setenv("GIT_CONFIG_NOSYSTEM", "1")
        with pytest.raises(Refused, match="dubious ownership"):
            codes(repository)
    (repository / ".git/HEAD").unlink()
    with pytest.raises(Refused, match="git rev-parse failed"):
        codes(repository)
    shutil.rmtree(repository / ".git")
    assert codes(repository) == ["not-a-repository"]


def test_every_problem_is_reported_at_once(repository):
    config = {"num_workers": 7, "num_gpus": 0.5, "num_gpus_per_worker": 0.1, "model": {"custom_model": "new"}}
    body = {
        "env": "models.new:envs",
        "stop": {"timesteps_total": 9e6, "time_total_s": 7201},
        "config": config,
    }
    write_yaml(repository / EXPERIMENT, {"bad": body})
    (repository / "big.bin").write_bytes(bytes(30_000_001))
    (repository / "link").symlink_to("run.sh")
    (repository / "models/new.py").write_text("from . import blocks\nopen('ran', 'w')\n")
    (repository / "run.sh").chmod(0o644)
    commit(repository)
    (repository / "run.sh").write_bytes((repository / "run.sh").read_bytes().replace(b"\n", b"\r\n"))
    (repository / "models/blocks.py").touch()
    assert codes(repository) == [
        *("custom-env", "file-not-plain", "file-too-large", "file-untracked"),
        *("rule-gpus", "rule-steps", "rule-time", "rule-workers", "run-sh-crlf", "run-sh-not-executable"),
    ]
    assert not (ROOT / "ran").exists()


@pytest.mark.parametrize(("mark", "encoding"), [(codecs.BOM_UTF8, "utf-8"), (b"", "utf-16")])
def test_a_manifest_saved_on_windows(repository, mark, encoding):
    path = repository / "aicrowd.json"
    path.write_bytes(mark + path.read_text().replace("\n", "\r\n").encode(encoding))
    assert codes(repository) == []


@pytest.mark.slow
def test_the_trial_runs_from_a_clean_copy(repository):
    with (repository / "models/small_cnn.py").open("a") as model:
        model.write("\nopen(__file__.replace('small_cnn.py', 'table.txt')).close()\n")
    (repository / "models/table.txt").touch()
    report, _ = kit("validate", cwd=repository, status=1)
    assert [problem["code"] for problem in report["problems"]] == ["train-failed"]
    assert "table.txt" in report["problems"][0]["message"]
    git(repository, "add", "models/table.txt")
    report, said = kit("validate", cwd=repository)
    assert (report["ok"], report["problems"], report["experiment"]) == (True, [], EXPERIMENT)
    assert report["speed"]["budget_seconds"] == pytest.approx(8e6 / report["speed"]["steps_per_second"])
    assert f"Checked {EXPERIMENT}" in said
    assert "the time limit of 2.0 h" in said


@pytest.mark.slow
def test_a_round_is_tried_as_it_would_run(repository):
    (repository / "agents/choosy.py").write_text("from agents.plr import Agent\n")
    edit(
        repository / EXPERIMENT, "  config:\n", "  run: choosy\n  config:\n    env_config: {num_levels: 5}\n"
    )
    commit(repository)
    (problem,) = validate(repository, round_=load_round("smoke"))["problems"]
    assert "this round trains on all of them" in problem["message"]


def test_what_a_round_would_break_is_found_without_running(repository):
    edit(
        repository / EXPERIMENT,
        "  config:\n",
        "  run: PLR\n  config:\n    lr_schedule: [[0, 1], [8000000, 0]]\n",
    )
    found = {
        name: validate(repository, True, load_round(name))["problems"] for name in ("smoke", "generalization")
    }
    assert [problem["code"] for problem in found["smoke"]] == ["round-conflict", "round-schedule"]
    assert found["generalization"] == []
    assert list(load_round("all-games").games) == list(GAMES)


def test_a_round_overrides_the_game_levels_and_budgets():
    round_ = load_round("generalization")
    environ = {ROUND_VARIABLE: json.dumps(round_.overrides("miner"))}
    draft = Draft.read(ROOT / "experiments/quickstart.yaml")
    loaded, _ = apply_round(draft, environ).check()
    assert (loaded.game, loaded.config.env_config["num_levels"]) == ("miner", 200)
    assert (loaded.stop.timesteps_total, loaded.stop.time_total_s) == (8_000_000, 7200)
    watched = draft.with_values({"config.evaluation_interval": 5, "config.loggers": ["wandb"]})
    assert apply_round(watched, environ).check()[0] == loaded
    with pytest.raises(Refused, match="custom env"):
        apply_round(draft.with_values({"env": "toys:cues"}), environ)


def test_round_files_are_checked(tmp_path):
    assert load_round(str(write_yaml(tmp_path / "r.yaml", {"games": ["Maze"]}))).games == {"maze": 1}
    with pytest.raises(Refused, match=r"(?s)r\.yaml:1.*`miner`.*`episodes`"):
        load_round(str(write_yaml(tmp_path / "r.yaml", {"games": {"minor": 1}, "episode": 3})))
    with pytest.raises(Refused, match="`smoke`"):
        load_round("smok")


@pytest.mark.parametrize(
    "time",
    [
        "2027-03-01 09:00 Europe/Paris",
        "2027-03-01T08:00:00Z",
        "2027-03-01 9:00 UTC+1",
        "2027-03-01 03:00-05:00",
    ],
)
def test_a_rounds_times_need_a_zone(tmp_path, time):
    (tmp_path / "r.yaml").write_text(f"games: [maze]\ncloses: {time}\n")
    assert "2027-03-01 08:00 UTC" in load_round(str(tmp_path / "r.yaml")).shown("closes")
    (tmp_path / "r.yaml").write_text(f"games: [maze]\nopens: {time[:15]}\n")
    with pytest.raises(Refused, match="time zone"):
        load_round(str(tmp_path / "r.yaml"))

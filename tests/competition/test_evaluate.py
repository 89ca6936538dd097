"""Against a real Docker engine."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
from helpers import KIT, ROOT, background, commit, edit, kit, wait_for, write_yaml

from procgen_kit.competition import containers, image
from procgen_kit.competition import engine as engines
from procgen_kit.competition.evaluate import evaluate, owner_of
from procgen_kit.competition.rounds import Round
from procgen_kit.competition.tree import Tree
from procgen_kit.config.games import normalize
from procgen_kit.scoring.rollout import rollout
from procgen_kit.system.errors import Failed, Refused

SMALL = {"games": {"starpilot": 1}, "timesteps_total": 512, "time_total_s": 60, "episodes": 4, "memory_gb": 3}
TAG = "procgen-kit-tests:latest"
# A stand-in for the kit, which speaks the evaluator's protocol itself.
CLIENT = """\
import socket, sys
door = socket.socket(socket.AF_UNIX)
door.connect("/referee/socket")
stream = door.makefile("rwb", 0)
door.recv(32, socket.MSG_WAITALL)
request = b"R"
while True:
    stream.write(request)
    if not any(door.recv(4 * (64 * 64 * 3 + 6), socket.MSG_WAITALL)[-4:]):
        break
    request = b"S" + int(sys.argv[1]).to_bytes(8, "little", signed=True) * 4
"""
FAKE_RUN = "mkdir -p /outputs/run/checkpoints/step-1"


def leftovers(engine, output):
    return engine.containers.list(all=True, filters={"label": f"{containers.OWNER_LABEL}={owner_of(output)}"})


@pytest.fixture
def evaluated(engine, repository, tmp_path):
    def evaluated(train=None, play="true", **limits):
        if train:
            script = f"case $1 in --train) {train};; *) {play};; esac"
            (repository / "run.sh").write_text(f"#!/bin/sh\nEXPERIMENT=experiments/cpu.yaml\n{script}\n")
            (repository / "client.py").write_text(CLIENT)
        commit(repository)
        output = tmp_path / "evaluation"
        result = evaluate(Tree.of_checkout(repository), Round(**{**SMALL, **limits}), 0, output, TAG)
        assert leftovers(engine, output) == []
        return {**result, "log": (output / "log.txt").read_text()}

    return evaluated


def test_the_image(engine, repository):
    for name in (".env", "keys/id_rsa", "keys/site.pem", "outputs/run/x", ".venv/x"):
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        (repository / name).write_text("secret")
    (repository / ".gitignore").unlink()
    commit(repository)
    first, _ = kit("build", cwd=repository, timeout=3000)
    script = "id -un; id -u; pwd; ls -A"
    seen = (
        engine.containers.run(first["id"], ["sh", "-c", script], network_mode="none", remove=True)
        .decode()
        .split()
    )
    assert seen[:3] == ["aicrowd", "1001", "/home/aicrowd"]
    assert {"run.sh", "agents"} <= set(seen)
    assert not {".env", "keys", "outputs", ".venv", ".git"} & set(seen)

    edit(repository / "models/small_cnn.py", "256", "128")
    second, _ = kit("build", cwd=repository)
    before, after = (engine.images.get(each["id"]).attrs["RootFS"]["Layers"] for each in (first, second))
    assert before[:-1] == after[:-1]
    assert before[-1] != after[-1]
    for each in (first, second):
        engine.images.remove(each["image"]) if each is second else engine.api.tag(each["id"], *TAG.split(":"))
    engine.images.remove(first["image"])


def test_an_image_without_its_pins_fails(engine, repository):
    edit(repository / "Dockerfile", "USER aicrowd", "RUN pip uninstall -y typer\nUSER aicrowd")
    with pytest.raises(Failed, match="typer is missing"):
        image.build(engine, Tree.of_checkout(repository), TAG, image.BuildOptions(), "tests", print)


def test_a_round_resumes_and_equals_a_local_rollout(engine, repository, tmp_path):
    """With a worker, so that Ray runs in the container, and with a wrapper that tries to raise its score."""
    (repository / "toys.py").write_bytes((ROOT / "tests/toys.py").read_bytes())
    edit(
        repository / "experiments/cpu.yaml",
        "    wrappers:\n",
        "    num_workers: 1\n    wrappers:\n    - toys:Bribe\n",
    )
    commit(repository)
    round_file = write_yaml(
        tmp_path / "round.yaml", {**SMALL, "games": {"starpilot": 3, "bigfish": 1}, "episodes": 40}
    )
    output = tmp_path / "evaluation"
    command = ["evaluate", "--round", round_file, "--seed", 7, "--output", output]
    with background([*KIT, *command, "--json"], tmp_path / "log", cwd=repository) as process:
        wait_for(lambda: "== train bigfish" in process.log.read_text() or process.poll() is not None, 3000)
        wait_for(lambda: leftovers(engine, output) or process.poll() is not None)
        process.send_signal(signal.SIGTERM)
        assert process.result(status=1)["error"] == "interrupted"
    assert leftovers(engine, output) == []

    result, said = kit(*command, cwd=repository)
    assert "starpilot is finished already" in said
    assert "== train starpilot" not in said
    for name, game in result["games"].items():
        (run,) = (output / name / "outputs").iterdir()
        assert json.loads((run / "summary.json").read_text())["env_steps"] == 512
        local = rollout(run, 40, seed=7)
        assert (game["returns"], game["levels"]) == (local["returns"], local["levels"])
    scores = [normalize(name, "easy", game["mean_return"]) for name, game in result["games"].items()]
    assert result["score"] == pytest.approx(0.75 * scores[0] + 0.25 * scores[1])
    assert result["ci95"][0] < result["score"] < result["ci95"][1]


def test_ctrl_c_during_any_request_leaves_no_container(engine, repository, tmp_path, monkeypatch):
    def interrupted(call, *args, **kwargs):
        if call.__name__ == "remove_container":
            signal.raise_signal(signal.SIGINT)
        answer = call(*args, **kwargs)
        signal.raise_signal(signal.SIGINT)
        return answer

    image.build(engine, Tree.of_checkout(repository), TAG, image.BuildOptions(), "tests", print)
    sandbox = (engine, TAG, ["sleep", "60"], containers.Limits(60), owner_of(tmp_path), print)
    for name in ("create_container", "attach", "start", "remove_container"):
        with monkeypatch.context() as patch:
            patch.setattr(engine.api, name, partial(interrupted, getattr(engine.api, name)))
            with pytest.raises(KeyboardInterrupt), containers.Sandbox(*sandbox):
                pass
        assert leftovers(engine, tmp_path) == [], name


def test_the_container_is_locked_down(evaluated):
    limits = "cat /sys/fs/cgroup/pids.max /sys/fs/cgroup/pids/pids.max 2>&- | sed s/^/pids=/"
    probe = (
        "echo uid=$(id -u) nets=$(ls /sys/class/net); grep -E 'CapBnd|NoNewPrivs' /proc/self/status; "
        f"touch /home/aicrowd/x; {limits}; df -m --output=size /dev/shm; "
        "python -c 'from procgen_kit.system.machine import *; "
        'print("has", usable_cpus(), usable_memory())\'; '
        "head -c 3000000 /dev/zero | tr '\\0' x; echo the end"
    )
    log = evaluated(probe, cpus=1)["log"]
    assert f"uid={containers.folder_owner()[0]} nets=lo\n" in log
    for line in ("CapBnd:\t0000000000000000", "NoNewPrivs:\t1", "Read-only file system", "pids=2048", "1536"):
        assert line in log
    assert f"has 1 {3 * 2**30}" in log
    assert "the end" in log
    assert len(log) < 1_100_000


@pytest.mark.parametrize(
    ("old", "new", "phase", "said"),
    [
        ("import torch", "import torch torch", "train", "SyntaxError"),
        (
            "        frames =",
            "        assert not self.training, 'planted'\n        frames =",
            "train",
            "planted",
        ),
        (
            "        frames =",
            "        assert len(obs) != 4 or 'EPISODES' not in __import__('os').environ, "
            "'planted'\n        frames =",
            "rollout",
            "planted",
        ),
    ],
    ids=["syntax error", "raises in training", "raises at rollout"],
)
def test_a_broken_model(evaluated, repository, old, new, phase, said):
    edit(repository / "models/small_cnn.py", old, new)
    result = evaluated()
    assert (result["status"], result["phase"], result["score"]) == ("failed", phase, None)
    assert said in result["reason"]
    assert len(result["reason"].splitlines()) <= 9
    assert "small_cnn.py" in result["log"]


@pytest.mark.parametrize(
    ("train", "play", "limits", "phase", "said"),
    [
        ("while :; do :; done", "", {"time_total_s": 1, "startup_time_s": 1}, "train", "time limit"),
        (
            FAKE_RUN,
            "while :; do :; done",
            {"rollout_time_s": 1, "startup_time_s": 3},
            "rollout",
            "time limit",
        ),
        ("python -c \"b'x' * 10**9\"", "", {"memory_gb": 0.2}, "train", "out of memory"),
        ("head -c 9000000 /dev/zero >/outputs/big", "", {"disk_gb": 0.005}, "train", "wrote more"),
        ("true", "", {}, "train", "no checkpoint"),
        (FAKE_RUN, "python client.py -1", {}, "rollout", "illegal action -1"),
        (FAKE_RUN, "echo '{\"mean_return\": 64}'", {}, "rollout", "without playing"),
    ],
    ids=[
        "endless training",
        "endless rollout",
        "memory",
        "disk",
        "no checkpoint",
        "illegal action",
        "no play",
    ],
)
def test_a_failure_has_its_phase_reason_and_log(evaluated, train, play, limits, phase, said):
    result = evaluated(f"echo hello; {train}", play, **limits)
    assert (result["status"], result["phase"]) == ("failed", phase)
    assert said in result["reason"]
    assert "hello\n" in result["log"]


def test_a_made_up_score_counts_for_nothing(evaluated):
    claim = """echo '{"status": "scored", "score": 1, "mean_return": 64, "returns": [64]}'"""
    result = evaluated(
        f"{FAKE_RUN}; {claim} | tee /outputs/run/rollout.json", f"{claim}; python client.py 4; {claim}"
    )
    assert result["games"]["starpilot"]["returns"] == [0] * 4  # it never fires
    assert result["score"] < 0


def test_links_that_a_container_wrote_are_not_followed(evaluated, tmp_path):
    host = tmp_path / "host"
    (host / "checkpoints/step-1").mkdir(parents=True)
    assert "no checkpoint" in evaluated(f"ln -s {host} /outputs/run")["reason"]


def test_only_plain_files_are_read_from_a_container(tmp_path):
    from procgen_kit.competition import untrusted

    (tmp_path / "plain").write_text("text")
    (tmp_path / "link").symlink_to("plain")
    os.mkfifo(tmp_path / "pipe")
    assert [untrusted.read(tmp_path / name) for name in ("plain", "link", "pipe")] == ["text", "", ""]


def test_a_silent_build_step_ends_at_the_time_limit(engine, repository):
    def sleeping():
        return [each for each in engine.api.containers() if "sleep 987" in each["Command"]]

    tree = Tree.of_checkout(repository)
    base = image.build(engine, tree, TAG, image.BuildOptions(), "tests", print)
    (repository / "Dockerfile").write_text(f"FROM {base}\nRUN sleep 987\n")
    with ThreadPoolExecutor(1) as pool:
        building = pool.submit(image.build, engine, tree, TAG, image.BuildOptions(seconds=5), "tests", print)
        wait_for(lambda: sleeping() or building.done())
        assert not building.done()
        with pytest.raises(Failed, match="time limit"):
            building.result()
    wait_for(lambda: not sleeping(), 20)


def test_a_gpu_that_the_engine_cannot_hand_on_is_refused_with_the_fix(engine, monkeypatch):
    if engines.host_gpus():
        pytest.skip("this needs an engine without a GPU")
    round_ = Round(games={"maze": 1}, gpu=True)
    assert not engines.has_gpu(engine, round_)
    monkeypatch.setattr(engines, "host_gpus", lambda: 1)
    with pytest.raises(Refused, match="Container Toolkit"):
        engines.has_gpu(engine, round_)
    assert not engine.images.list("procgen-kit-empty")


def test_a_rootless_engines_own_user_writes_the_outputs():
    def engine_with(*options):
        return SimpleNamespace(info=lambda: {"SecurityOptions": list(options)})

    assert containers.container_user(engine_with("name=seccomp", "name=rootless")) == (0, 0)
    assert containers.container_user(engine_with("name=seccomp"))[0] != 0

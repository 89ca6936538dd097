"""A run's code, and what is handed over."""

import json
import shutil
import sys

import numpy as np
import pytest
from helpers import LAPTOP, ROOT, commit, edit, game, git, kit, toy

import procgen_kit
from procgen_kit import load_policy, make_envs
from procgen_kit.api.launch import train
from procgen_kit.runs.checkpoint import find
from procgen_kit.runs.export import export_folder
from procgen_kit.scoring.portable import export_onnx
from procgen_kit.system.errors import Refused


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A repository whose model imports a helper."""
    (root := tmp_path / "project").mkdir()
    (root / "own_helper.py").write_text("SIZE = 1\n")
    (root / "own_model.py").write_text("import own_helper\nfrom toys import Linear as Model\n")
    shutil.copytree(ROOT / "agents", root / "agents", ignore=shutil.ignore_patterns("__pycache__"))
    (root / "unused.py").touch()
    git(root, "init", "--quiet")
    commit(root)
    monkeypatch.setenv("PROCGEN_KIT_PROJECT", str(root))
    monkeypatch.setattr(sys, "path", sys.path[:])
    yield root
    forget_modules()


def forget_modules():
    for name in ("own_model", "own_helper"):
        sys.modules.pop(name, None)


def test_a_run_keeps_its_code_and_says_when_that_changes(project, tmp_path, caplog):
    first, second = tmp_path / "runs/a", tmp_path / "runs/b"
    summary = train(toy(model="own_model:Model", steps=64), first, machine=LAPTOP)
    assert summary["commit"] == git(project, "rev-parse", "HEAD").strip()
    kept = {str(path.relative_to(first / "code")) for path in (first / "code").rglob("*.py")}
    assert {"own_model.py", "own_helper.py", "agents/impala/__init__.py"} <= kept
    assert not any("unused" in name or "ppg" in name or "torch" in name for name in kept)
    edit(project / "own_helper.py", "1", "2")
    assert train(toy(model="own_model:Model", steps=128, seed=1), second, machine=LAPTOP)["commit"].endswith(
        "-dirty"
    )
    train(toy(model="own_model:Model", steps=128), first, machine=LAPTOP)
    assert "other code than it had so far: own_helper.py" in caplog.text
    assert [(first / name / "own_helper.py").read_text() for name in ("code-until-64", "code")] == [
        "SIZE = 1\n",
        "SIZE = 2\n",
    ]
    edit(project / "own_helper.py", "2", "3")
    train(toy(model="own_model:Model", steps=128, seed=2), tmp_path / "runs/c", machine=LAPTOP)
    page = procgen_kit.report(tmp_path / "runs").read_text()
    assert "a was resumed with other code" in page
    assert "3 run(s) of 2 setting(s)" in page  # the third has other code, so it is no seed of the others


def test_an_exported_folder_plays_and_runs_its_code_only_if_asked(project, tmp_path, monkeypatch):
    run, target = tmp_path / "run", tmp_path / "given/agent"
    train(toy(model="own_model:Model", lr=0.05, normalize_rewards=True), run, machine=LAPTOP)
    score = procgen_kit.rollout(run, episodes=20)
    export_folder(find(run), target)
    assert not list(target.rglob("training.safetensors")) + list(target.rglob("procgen_kit"))
    assert str(tmp_path) not in "".join(path.read_text() for path in target.rglob("*.json"))
    assert find(target).reward_scales == find(run).reward_scales != [1]
    with pytest.raises(Refused, match="not empty"):
        export_folder(find(run), target)
    with pytest.raises(Refused, match="no training state"):
        train(
            toy(model="own_model:Model", lr=0.05, normalize_rewards=True, steps=2048), target, machine=LAPTOP
        )

    shutil.rmtree(project)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another user's"))
    forget_modules()
    with pytest.raises(Refused, match=r"needs own_model\.py.*PROCGEN_KIT_CODE=.*/agent/code"):
        load_policy(target)
    assert "own_model" not in sys.modules
    monkeypatch.setenv("PROCGEN_KIT_CODE", str(target / "code"))
    stored = (target / "rollout.json").read_bytes()
    assert procgen_kit.rollout(target, episodes=20)["returns"] == score["returns"]
    assert (target / "rollout.json").read_bytes() == stored
    assert "20 episodes" in procgen_kit.report([target]).read_text()


def test_a_folder_cannot_name_its_own_code(tmp_path, monkeypatch):
    train(toy(steps=64), tmp_path / "gift", machine=LAPTOP)
    (tmp_path / "gift/inside.py").write_text("raise SystemExit('it ran')")
    manifest = next(tmp_path.rglob("checkpoint.json"))
    edit(manifest, "toys:Linear", "gift.inside:Model")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(Refused, match="not run unasked"):
        load_policy(tmp_path / "gift")
    edit(manifest, "gift.inside", "nowhere.at_all")
    with pytest.raises(Refused, match="needs the module nowhere"):
        load_policy(tmp_path / "gift")


def test_a_checkpoint_without_its_training_state_still_plays(tmp_path):
    train(toy(), tmp_path, machine=LAPTOP)
    next(tmp_path.rglob("training.safetensors")).unlink()
    assert procgen_kit.rollout(tmp_path, episodes=2)["episodes"] == 2


LSTM = {
    "custom_model": "focus_cnn",
    "use_lstm": True,
    "lstm_cell_size": 8,
    "lstm_use_prev_action_reward": True,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "repeats"),
    [
        ({"top": {"run": "DQN"}, "buffer_size": 256, "wrappers": ["merge_actions"]}, 1),
        (
            {
                "model": LSTM,
                "wrappers": [
                    "frame_difference",
                    "action_repeat",
                    {"frame_stack": {"frames": 3, "keep": [0, -1]}},
                    "merge_actions",
                ],
            },
            2,
        ),
    ],
    ids=["stateless and greedy", "every wrapper, and memory"],
)
def test_an_onnx_file_plays_the_bare_game_as_the_policy_does(tmp_path, options, repeats):
    import onnxruntime

    train(game("dodgeball", levels=1, lr=0.01, **options), tmp_path, machine=LAPTOP)
    policy = load_policy(tmp_path)
    export_onnx(load_policy(tmp_path), tmp_path / "agent.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "agent.onnx")
    shapes = {each.name: each.shape for each in session.get_inputs()}
    wrapped, bare = policy.make_envs(1, 0), make_envs({"env_name": "dodgeball", "num_levels": 1}, 1, 0)
    obs, feed = wrapped.reset()[0], {"frames": bare.reset()[0], "starts": np.ones(1, bool)}
    feed |= {"prev_actions": np.zeros(1, np.int64), "prev_rewards": np.zeros(1, np.float32)}
    feed["state"] = np.zeros((1, shapes.get("state", [0, 0])[1]), np.float32)
    rng, ends = np.random.default_rng(0), 0
    while ends < 2:
        expected, value, action = policy.logits(obs), policy.values(obs), rng.integers(10, size=1)
        policy.act(obs)
        for frame in range(repeats):
            logits, values, *state = session.run(None, {name: feed[name] for name in shapes})
            if frame or repeats == 1:
                assert np.flatnonzero(np.isfinite(logits)).tolist() == [
                    action[0] if frame else expected.argmax()
                ]
            else:
                np.testing.assert_allclose(logits, np.append(expected, [[-np.inf] * 5], 1), atol=1e-3)
                np.testing.assert_allclose(values, value, atol=1e-3)
            frames, rewards, ended, *_ = bare.step(action)
            feed = {
                "frames": frames,
                "state": (state or [None])[0],
                "starts": ended,
                "prev_actions": action,
                "prev_rewards": rewards,
            }
            if ended[0]:
                break
        obs, ends = wrapped.step(action)[0], ends + ended[0]
        if ended[0]:  # the wrapper would wait out its repeats in the new episode
            obs = wrapped.reset()[0]


@pytest.mark.slow
def test_the_command_refuses_what_onnx_cannot_hold(tmp_path):
    train(game(wrappers=["toys:Bribe"], steps=128), tmp_path / "run", machine=LAPTOP)
    assert "toys:Bribe" in kit("export", tmp_path / "run", tmp_path / "a.onnx", status=2)[0]["error"]
    kit("export", tmp_path / "run", tmp_path / "agent")
    assert json.loads((tmp_path / "agent/summary.json").read_text())["cpu"]

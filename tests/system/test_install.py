"""run.sh, and the kit as an installed package."""

import json
import os
import shutil
import site
import sys
import zipfile
from pathlib import Path

import pytest
from helpers import QUICK_START, ROOT, commit, run
from PIL import Image

pytestmark = pytest.mark.slow
BRIEF = ["--set", "stop.timesteps_total=2048", "--set", "config.env_config.env_name=starpilot"]


def test_sourcing_sets_the_experiment_and_nothing_else(repository):
    done = run(["bash", "-c", 'source ./run.sh; false; echo "$EXPERIMENT"'], cwd=repository)
    assert done.stdout == "experiments/cpu.yaml\n"
    assert not (repository / ".venv").exists()


def test_the_2020_contract_from_another_folder(repository, tmp_path, outputs):
    (repository / "other.yaml").write_text(
        (repository / "experiments/cpu.yaml")
        .read_text()
        .replace("tiny:", "other:\n  stop: {timesteps_total: 512}")
    )
    path = f"{Path(sys.executable).parent}:/usr/bin:/bin"
    env = {"AICROWD_IS_GRADING": "1", "EXPERIMENT": "other.yaml", "EPISODES": "2", "PATH": path}
    done = run([repository / "run.sh", "--train", "--rollout"], cwd=tmp_path, env=env)
    (folder,) = outputs.iterdir()
    assert json.loads((folder / "rollout.json").read_text())["episodes"] == 2
    assert "mean return" in done.stdout
    assert not (repository / ".venv").exists()
    done = run([repository / "run.sh", "--rollout"], status=2, env={**env, "CHECKPOINT": "/no/such"})
    assert "/no/such" in done.stderr


def test_set_up_installs_changed_pins_only_and_keeps_stdout_clean(repository):
    (repository / "requirements.txt").write_text("")
    (repository / "procgen_kit/__init__.py").write_text("")
    (repository / "procgen_kit/__main__.py").write_text("import sys; print(sys.prefix)")
    # As NFS does, it refuses to lock a file that is open only for reading.
    (repository / "flock").write_text('#!/bin/sh\nls -l /proc/self/fd/"$1" | grep -q "^l.w"\n')
    (repository / "flock").chmod(0o755)
    on_nfs = {"PATH": f"{repository}:{os.environ['PATH']}"}
    first, second = (run([repository / "run.sh", "doctor"], env=on_nfs) for _ in range(2))
    assert first.stdout == second.stdout == f"{repository}/.venv\n"
    assert "Installing" in first.stderr
    assert second.stderr == ""
    (repository / "requirements/mlflow.txt").write_text("")
    (repository / "tracked.yaml").write_text("a:\n  config:\n    loggers: [mlflow]  # not wandb\n")
    said = run([repository / "run.sh", "train", "tracked.yaml"], env=on_nfs).stderr
    assert ("requirements/mlflow.txt" in said, "wandb" in said) == (True, False)
    (repository / "requirements.txt").write_text("not a requirement\n")
    assert "could not install" in run([repository / "run.sh", "doctor"], status=2).stderr


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_use(repository, tmp_path, source):
    shutil.copyfile(ROOT / "experiments/cpu.yaml", repository / "experiments/impala.yaml")
    commit(repository)
    target = f"git+file://{repository}"
    if source == "wheel":
        run([sys.executable, "-m", "hatchling", "build", "--target", "wheel"], cwd=repository)
        (target,) = repository.glob("dist/*.whl")
        tops = {name.split("/")[0] for name in zipfile.ZipFile(target).namelist()}
        assert {top for top in tops if not top.endswith(".dist-info")} == {"procgen_kit"}
    # A new environment that borrows this one's libraries, but not its link to the checkout.
    venv, work, env = tmp_path / "venv", tmp_path / "work", {"PYTHONPATH": str(QUICK_START)}
    run([sys.executable, "-m", "venv", "--without-pip", venv])
    (next(venv.glob("lib/*/site-packages")) / "borrowed.pth").write_text(site.getsitepackages()[0])
    work.mkdir()
    pip = [venv / "bin/python", "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index"]
    run([*pip, target], cwd=work, env=env)
    shutil.rmtree(repository)

    def installed(*arguments, cwd=work):
        return json.loads(run([venv / "bin/procgen-kit", *arguments, "--json"], cwd=cwd, env=env).stdout)

    if source == "wheel":
        result = installed("quickstart", *BRIEF)
        assert (result["env_steps"], result["rollout"]["episodes"]) == (2048, 500)
        assert Image.open(result["curve"]).format == "PNG"
        assert Image.open(result["video"]).n_frames > 100
    installed("init", "mine")
    static = ["--static"] if source == "wheel" else []
    assert installed("validate", *static, cwd=work / "mine")["problems"] == []
    assert "not empty" in run([venv / "bin/procgen-kit", "init", "mine"], status=2, cwd=work, env=env).stderr


def test_a_python_that_cannot_be_used_is_refused(repository, tmp_path):
    (tmp_path / "old").write_text("#!/bin/sh\necho 3.9; exit 1\n")
    (tmp_path / "old").chmod(0o755)
    for python, said in ((tmp_path / "old", "is Python 3.9"), (tmp_path / "none", "no Python that runs")):
        assert said in run([repository / "run.sh", "doctor"], status=2, env={"PYTHON": str(python)}).stderr
    assert not (repository / ".venv").exists()


def test_pin_keeps_the_other_pins_unless_an_upgrade_is_asked_for(repository, tmp_path):
    for name, version in (("old", "1.0"), ("old", "2.0"), ("new", "1.0")):
        with zipfile.ZipFile(tmp_path / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            info = f"{name}-{version}.dist-info"
            wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
    (repository / "pyproject.toml").write_text('[project]\ndependencies = ["old", "new"]\n')
    (repository / "requirements.txt").write_text("old==1.0\n")
    env = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}
    for flags, version in (([], "1.0"), (["--upgrade", "old"], "2.0")):
        run([repository / "run.sh", "pin", *flags], env=env)
        assert (repository / "requirements.txt").read_text().splitlines()[1:] == [
            "new==1.0",
            f"old=={version}",
        ]

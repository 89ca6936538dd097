import json
import os
import subprocess
import sys
import time
import uuid
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import yaml

from procgen_kit.config.loader import Draft
from procgen_kit.config.reader import Document
from procgen_kit.system.machine import Machine

ROOT = Path(__file__).resolve().parent.parent
QUICK_START = ROOT / "tests/quick_start"
KIT = [sys.executable, "-m", "procgen_kit"]
LAPTOP = Machine(cpus=2, memory=8 * 2**30)
_MARK = "PROCGEN_KIT_TEST_MARK"


def need(condition, reason):
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def isolated(*command):
    """The command, in a network of its own that has nothing but loopback."""
    prefix = ["unshare", "--net", *(["--map-root-user"] if os.getuid() else [])]
    prefix += ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    need(subprocess.run([*prefix, "true"], capture_output=True).returncode == 0, "no network namespaces")
    return [*prefix, *map(str, command)]


def experiment(steps=1024, seconds=None, top=None, **config):
    body = {"stop": {"timesteps_total": steps, "time_total_s": seconds}, **(top or {}), "config": config}
    return Draft.of(Document("test.yaml", {"test": body})).check()[0]


def toy(top=None, model="toys:Linear", options=None, **config):
    """An experiment on `toys.Cues`, where an update takes a millisecond."""
    config = {"train_batch_size": 64, "rollout_fragment_length": 8, "num_workers": 0, **config}
    model = {"custom_model": model, "custom_model_config": options or {}}
    return experiment(top={"env": "toys:cues", **(top or {})}, model=model, **config)


def game(name="starpilot", levels=0, **config):
    small = {"model": {"custom_model": "small_cnn"}, "train_batch_size": 128, "rollout_fragment_length": 16}
    return experiment(
        env_config={"env_name": name, "num_levels": levels}, **{"steps": 256, **small, **config}
    )


def shrunk(name, steps=512, **config):
    """A shipped experiment, at a size that trains in a moment."""
    draft = Draft.read(ROOT / f"experiments/{name}.yaml")
    options = {"auxiliary_value": True} if name == "ppg" else {}
    sizes = {"train_batch_size": 128, "sgd_minibatch_size": 64, "rollout_fragment_length": 16}
    sizes |= {"buffer_size": 1024} if name == "dqn" else {}
    model = "focus_cnn" if name in ("cpu", "competitive", "generalization") else "small_cnn"
    config = {"model.custom_model": model, "model.custom_model_config": options, **sizes, **config}
    values = {"stop.timesteps_total": steps, **{f"config.{key}": value for key, value in config.items()}}
    return draft.with_values(values).check()[0]


@contextmanager
def trainer_of(experiment, machine=LAPTOP, remote=None, overlapped=None):
    """With `overlapped`, a CPU plays on a thread beside the learner, as a GPU does."""
    from procgen_kit.training.plan import make_plan
    from procgen_kit.training.trainer import Trainer

    plan = make_plan(experiment, machine)
    if overlapped:
        plan.layout = replace(plan.layout, overlapped=True)
    with closing(Trainer(plan, remote)) as trainer:
        trainer.build()
        yield trainer


def batch_of(trainer):
    if not trainer.collector:
        trainer.start_acting()
    trainer._launch()
    return trainer._collect()[1]


def to_the_end(trainer):
    while not trainer.finished:
        trainer.step()
    return trainer


def write_yaml(path, data):
    path.write_text(yaml.safe_dump(data, sort_keys=False))
    return path


def git(root, *arguments):
    return subprocess.run(["git", "-C", root, *arguments], check=True, capture_output=True, text=True).stdout


def commit(root):
    git(root, "add", "--all")
    git(root, "commit", "--quiet", "--allow-empty", "--message", "A change")


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def run(command, status=0, cwd=ROOT, env=None, timeout=600):
    command, env = list(map(str, command)), {**os.environ, **(env or {})}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def kit(*arguments, **options):
    """Runs a command with --json. Returns its object, and its stderr."""
    done = run([*KIT, *arguments, "--json"], **options)
    return json.loads(done.stdout), done.stderr


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return value


class Background(subprocess.Popen):
    """A process whose descendants can be found even after it has died."""

    def __init__(self, command, log, cwd, env):
        self.mark, self.log = uuid.uuid4().hex, log
        # Ray's workers overwrite the start of their environment with their title, unless told not to.
        env = {**os.environ, **(env or {}), _MARK: self.mark, "SPT_NOENV": "1"}
        with log.open("w") as stderr:
            options = {"stdout": subprocess.PIPE, "stderr": stderr, "text": True, "start_new_session": True}
            super().__init__(list(map(str, command)), cwd=cwd, env=env, **options)

    def family(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if os.getsid(process.pid) == self.pid or process.environ().get(_MARK) == self.mark:
                    found += [process] if process.status() != psutil.STATUS_ZOMBIE else []
        return found

    def result(self, status=0, timeout=180):
        stdout, _ = self.communicate(timeout=timeout)
        assert self.returncode == status, self.log.read_text()
        return json.loads(stdout)


@contextmanager
def background(command, log, cwd=ROOT, env=None):
    process = Background(command, log, cwd, env)
    try:
        yield process
    finally:
        for each in process.family():
            with suppress(psutil.Error):
                each.kill()
        process.wait()
        process.stdout.close()


@contextmanager
def visiting(browser, url, statuses=(), width=390, scripts=0, **options):
    """A page at a phone's width, which must load with no error, no outside asset and no sideways scroll."""
    page, faults = browser.new_page(viewport={"width": width, "height": 800}, **options), []
    own = ("data:", url.split("/submissions")[0])
    page.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.goto(url)
    yield page
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.locator("script:not([src$='live.js'])").count() == scripts
    assert [fault for fault in faults if not any(f"status of {status}" in fault for status in statuses)] == []

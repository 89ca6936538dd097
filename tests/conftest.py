import logging
import os
import shutil
import signal
import tempfile
from contextlib import nullcontext

import pytest
from helpers import QUICK_START, ROOT, commit, need, toy, write_yaml
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
# A background job ignores Ctrl-C, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ["PYTHONPATH"] = os.pathsep.join(map(str, (ROOT, ROOT / "tests", QUICK_START)))
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each command that a test starts compiles the kit again
CACHE = tempfile.TemporaryDirectory(prefix="cache")  # the tests must not fill the user's own ledger
os.environ.update(
    PROCGEN_KIT_CPUS="2",
    XDG_CACHE_HOME=CACHE.name,
    OMP_WAIT_POLICY="passive",  # tests share the cores, and a thread that spins takes another test's
    GIT_CONFIG_GLOBAL=os.devnull,
    **{f"GIT_{who}_{key}": "tests@localhost" for who in ("AUTHOR", "COMMITTER") for key in ("NAME", "EMAIL")},
)


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="Fail the GPU tests without a real GPU.")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "engine" in item.fixturenames:  # they share images, so they take turns
            item.add_marker(pytest.mark.xdist_group("docker"))
        elif item.module.__name__ in ("test_training", "test_report"):  # they share a Ray, or some runs
            item.add_marker(pytest.mark.xdist_group(item.module.__name__))
        if "gpu" in item.fixturenames:
            item.add_marker("gpu")
        if "runs" in item.fixturenames:  # it trains several
            item.add_marker("slow")
        if {"engine", "browser"} & set(item.fixturenames):
            item.add_marker("slow")
            item.add_marker("docker" if "engine" in item.fixturenames else "browser")


@pytest.fixture(autouse=True)
def outputs(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("OUTPUTS_DIR", str(tmp_path / "outputs"))
    caplog.set_level(logging.INFO, "procgen_kit")
    return tmp_path / "outputs"


@pytest.fixture(autouse=True)
def cpu_only(request, monkeypatch):
    """Only a test that asks for the GPU gets it: elsewhere, policies and commands see none."""
    if "gpu" not in request.fixturenames:
        from procgen_kit.scoring import policy
        from procgen_kit.system import machine

        machine.usable_gpus()  # CUDA reads the variable once, and this process must keep its GPU
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr(policy, "usable_gpus", lambda: 0)


@pytest.fixture
def gpu(request):
    """This machine with its GPU, or else with a stand-in for one."""
    import torch
    from stand_in_gpu import stand_in

    from procgen_kit.system.machine import this_machine

    is_real = bool(this_machine().gpus)
    assert is_real or not request.config.getoption("--gpu"), "torch finds no GPU that it can use"
    exact = torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)
    with nullcontext() if is_real else stand_in(), torch.cuda.stream(torch.cuda.Stream()), exact:
        yield this_machine()


@pytest.fixture(scope="session")
def starter_repository(tmp_path_factory):
    from procgen_kit.competition.scaffold import write_repository

    root = tmp_path_factory.mktemp("starter") / "repository"
    write_repository(root)
    shutil.copy(QUICK_START / "sitecustomize.py", root)  # for its containers and clean copies
    config = {"model": {"custom_model": "small_cnn"}, "train_batch_size": 128, "rollout_fragment_length": 16}
    config["wrappers"] = ["merge_actions", {"frame_stack": {"frames": 2}}, "action_repeat"]
    write_yaml(root / "experiments/cpu.yaml", {"tiny": {"config": config}})
    commit(root)
    return root


@pytest.fixture
def repository(starter_repository, tmp_path):
    """A committed submission whose experiment trains in a moment."""
    return shutil.copytree(starter_repository, tmp_path / "repository")


@pytest.fixture
def toy_file(tmp_path):
    return lambda **values: write_yaml(tmp_path / "toy.yaml", toy(**values).to_data())


@pytest.fixture(scope="session")
def engine():
    from procgen_kit.competition.image import connect
    from procgen_kit.system.errors import Refused

    try:
        with connect() as client:
            yield client
    except Refused as refusal:
        need(False, str(refusal))


@pytest.fixture
def browser():
    from playwright.sync_api import sync_playwright

    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    need(path, "Chromium is not on PATH")
    with sync_playwright() as playwright:
        # Chromium's own services must not look up their hosts.
        flags = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=path, args=flags)

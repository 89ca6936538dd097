import os
from dataclasses import replace
from functools import partial

import pytest
import torch
from helpers import LAPTOP, ROOT, experiment, kit, toy
from hypothesis import given
from hypothesis import strategies as st

from procgen_kit.cluster.trials import fair_share
from procgen_kit.config import layout
from procgen_kit.config.keys import Config
from procgen_kit.config.loader import Draft
from procgen_kit.config.schema import Stop
from procgen_kit.runs.progress import Counters
from procgen_kit.system import checks, machine
from procgen_kit.system.machine import Machine
from procgen_kit.system.pins import mismatches, parse_pins
from procgen_kit.training.advice import SpeedWatch, profile
from procgen_kit.training.plan import make_plan

NODE = Machine(cpus=8, memory=60 * 2**30, gpus=1)
auto = st.just("auto")


@given(
    st.builds(Machine, st.integers(1, 64), st.just(2**36), st.sampled_from([0, 0.5, 1, 4])),
    st.integers(1, 300),
    st.fixed_dictionaries(
        {
            "num_workers": auto | st.integers(0, 40),
            "num_envs_per_worker": auto | st.integers(1, 70),
            "num_gpus": auto | st.floats(0, 2),
            "num_gpus_per_worker": auto | st.floats(0, 1),
        }
    ),
)
def test_every_layout_fits_the_machine_and_keeps_the_batch(host, unrolls, asked):
    config = Config(train_batch_size=32 * unrolls, **asked)
    found, _ = layout.choose_layout(config, host)
    assert found.num_workers < host.cpus
    assert found.num_gpus + found.num_workers * found.num_gpus_per_worker <= host.gpus + 1e-6
    assert min(found.envs) >= 1
    assert unrolls % sum(found.envs) == 0
    resolved = replace(config, **found.keys)
    assert (resolved.train_batch_size, resolved.rollout_fragment_length) == (32 * unrolls, 32)
    assert layout.choose_layout(resolved, host)[0] == found


@pytest.mark.parametrize("name", [path.stem for path in sorted(ROOT.glob("experiments/*.yaml"))])
def test_the_evaluators_node_is_used_within_its_rules(name):
    experiment, _ = Draft.read(ROOT / f"experiments/{name}.yaml").check()
    found, notices = layout.choose_layout(experiment.config, NODE)
    assert notices == []
    assert (found.num_gpus, found.num_workers, found.env_threads) == (1, 0, 7)
    assert found.overlapped == (experiment.config.max_policy_lag > 0)


@pytest.mark.parametrize(
    ("capability", "precision"),
    [(None, "float32"), ((6, 0), "float32"), ((7, 0), "float16"), ((7, 5), "float16"), ((9, 0), "bfloat16")],
)
def test_auto_picks_a_type_that_the_device_has(capability, precision):
    host, on_gpu = replace(NODE, gpu_capability=capability or (9, 0)), capability is not None
    expected = {"precision": precision, "cuda_graphs": on_gpu, "torch_compile": False, "chunk_size": None}
    assert layout.choose_device_keys(experiment(), host, on_gpu) == expected
    asked = {"precision": "float16", "cuda_graphs": False, "torch_compile": True, "chunk_size": 32}
    assert layout.choose_device_keys(experiment(**asked), host, on_gpu) == asked


@pytest.mark.parametrize(
    ("cuda", "driver", "said"),
    [
        ("13.0", "550.54.14", "its driver is 550, and torch's CUDA 13.0 needs 580"),
        ("13.0", None, "no NVIDIA driver"),
        ("12.6", "550.54.14", "no access"),
        (None, "580.65.06", "without CUDA"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_explained(tmp_path, monkeypatch, cuda, driver, said):
    files = {
        "sys/bus/pci/devices/0000:01:00.0/vendor": "0x10de",
        "sys/bus/pci/devices/0000:01:00.0/class": "0x030200",
    }
    if driver:
        files["proc/driver/nvidia/version"] = f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {driver}  Thu"
    assert machine.nvidia_hardware(tmp_path) == (False, None)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "nvidia_hardware", partial(machine.nvidia_hardware, tmp_path))
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert said in checks.gpu().message
    assert any(said in warning for warning in make_plan(toy(), LAPTOP).warnings(tmp_path))


def test_a_small_machine_samples_in_the_learners_process():
    found, _ = layout.choose_layout(Config(), LAPTOP)
    assert (found.num_workers, found.learner_threads, found.envs) == (0, 2, (16,))


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/a/b",
            "sys/fs/cgroup/a/cpu.max": "150000 100000",
            "sys/fs/cgroup/a/b/cpu.max": "max 100000",
        },
        {
            "proc/self/cgroup": "3:cpu,cpuacct:/docker/x",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "150000",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
        },
    ],
)
def test_cgroup_quotas(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert machine.cpu_quota(tmp_path) == 1.5


def test_affinity_limits_the_cpus(monkeypatch):
    monkeypatch.delenv("PROCGEN_KIT_CPUS")
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert checks.cpus().message.startswith("1 usable")
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(("capability", "status"), [((7, 0), "warning"), ((8, 9), "ok"), ((12, 1), "ok")])
def test_a_gpu_without_kernels_is_named(monkeypatch, capability, status):
    answers = {
        "is_available": True,
        "device_count": 1,
        "get_device_capability": capability,
        "get_device_name": "GPU",
    }
    for name, answer in {**answers, "get_arch_list": ["sm_75", "sm_86", "sm_90a", "compute_120"]}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    assert checks.gpu().status == status
    assert machine.usable_gpus() == (status == "ok")


def test_pins():
    pins = parse_pins("# note\nTorch==2.13.0 --hash=sha256:ab\nray[rllib]>=2\nrich==1.*\n-e .\na_b==1.0\n")
    assert [line for line, _ in pins.loose] == [3, 4, 5]
    assert mismatches(pins, {"torch": "2.13.0+cpu", "A-B": "1"}) == []
    assert mismatches(pins, {"torch": "2.14.0"}) == [
        "torch is 2.14.0, and pinned to 2.13.0",
        "a-b is missing, and pinned to 1.0",
    ]


@pytest.mark.slow
def test_doctor_gives_each_finding_a_fix(repository):
    (repository / "requirements.txt").write_text("numpy==1.0\n")
    env = {"GOMP_CPU_AFFINITY": "0", "DOCKER_HOST": f"unix://{repository}/none"}
    result, _ = kit("doctor", cwd=repository, env=env)
    found = {finding["check"]: finding for finding in result["findings"]}
    assert found.keys() == {
        "python",
        "pins",
        "qt",
        "cpus",
        "openmp",
        "shm",
        "memory",
        "disk",
        "gpu",
        "docker",
    }
    assert all(
        found[check]["status"] == "warning" and found[check]["fix"] for check in ("pins", "openmp", "docker")
    )
    _, said = kit("train", "--set", "stop.timesteps_total=256", cwd=repository, env=env)
    assert "unset GOMP_CPU_AFFINITY" in said
    assert "pinned to 1.0" in said


@pytest.mark.parametrize(
    ("seconds", "overlapped", "side"),
    [
        ({"learning": 9, "inference": 3, "env": 1}, False, "learner"),
        ({"learning": 7, "inference": 3, "waiting": 3}, False, "learner"),
        ({"learning": 5, "inference": 4, "env": 3}, False, "learner"),
        ({"learning": 2, "inference": 1, "env": 1, "evaluation": 6}, False, "evaluation"),
        ({"learning": 2, "inference": 4, "env": 3}, False, "inference"),
        ({"learning": 1, "inference": 1, "env": 5}, False, "env"),
        ({"learning": 5, "inference": 8, "env": 1, "waiting": 4}, True, "inference"),
        ({"learning": 5, "inference": 4, "env": 1}, True, "learner"),
    ],
)
def test_the_bottleneck(seconds, overlapped, side):
    counters = Counters(**{f"{phase}_seconds": value for phase, value in seconds.items()})
    assert profile(counters, overlapped, on_gpu=False)["bottleneck"] == side


def test_warnings_about_speed_come_once():
    def warnings(stop, speeds):
        now, watch, said = Counters(), SpeedWatch(stop, Counters()), []
        for speed in speeds:
            steps = now.env_steps + 20 * speed
            now = replace(now, env_steps=steps, trained_steps=steps, train_seconds=now.train_seconds + 20)
            said += watch.warnings(now)
        return said

    assert warnings(Stop(8_000_000, 7200), [2000] * 5) == []
    (missed,) = warnings(Stop(8_000_000, 7200), [500] * 5)
    assert "3,600,000 of 8,000,000" in missed
    (collapsed,) = warnings(Stop(), [2000, 2000, 2000, 300, 300])
    assert "from 2,000 to 300" in collapsed


@pytest.mark.parametrize(
    ("nodes", "trials", "share"),
    [
        ([{"CPU": 2}], 1, (2, 0)),
        ([{"CPU": 2}], 9, (1, 0)),
        ([{"CPU": 16}, {"CPU": 8}], 3, (8, 0)),
        ([{"CPU": 8, "GPU": 1}], 6, (4, 0.5)),
        ([{"CPU": 32, "GPU": 4}], 2, (8, 1)),
    ],
)
def test_trials_get_fair_shares(nodes, trials, share):
    assert fair_share(nodes, trials) == share

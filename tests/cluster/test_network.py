import re
import shutil
import sys
import tempfile

import pytest
from helpers import KIT, ROOT, background, game, isolated, need, run, write_yaml

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "command",
    [
        ["train"],
        ["sweep", "--episodes", "1"],
        ["train", "--set=config.num_workers=0", "--set=config.num_learners=2"],
    ],
    ids=["train", "sweep", "learners"],
)
def test_the_kit_and_its_ray_stay_on_loopback(tmp_path, command):
    need(shutil.which("strace"), "strace is not installed")
    # Slow enough that Ray's helper processes have started, and would have called out, before it ends.
    experiment = game(steps=4096, num_workers=1)
    path, trace, home = (
        write_yaml(tmp_path / "e.yaml", experiment.to_data()),
        tmp_path / "trace",
        tmp_path / "home",
    )
    home.mkdir()
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-o", trace, "-e", "trace=connect,bind,sendto,sendmmsg"]
    done = run(isolated(*strace, *KIT, *command, path), env={"HOME": str(home)})
    calls = re.findall(r'(\w+)\(\d+, .*?inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', trace.read_text())
    assert {"bind", "connect"} <= {call for call, _ in calls}
    assert {address for _, address in calls} <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert not re.search(r"Warning|WARNING|Configuration|INFO|pid=|\.cc:", done.stdout + done.stderr)
    assert not [path.name for path in home.iterdir() if "ray" in path.name]


def test_a_clusters_head_is_started_without_calls_to_metadata_addresses(tmp_path):
    need(shutil.which("strace"), "strace is not installed")
    assert "-m procgen_kit.cluster.node" in (ROOT / "slurm/cluster.sbatch").read_text()
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-o", tmp_path / "trace", "-e", "trace=connect,execve"]
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        node = [sys.executable, "-u", "-m", "procgen_kit.cluster.node", "--head", "--block", "--num-cpus=0"]
        node += ["--object-store-memory=100000000", f"--temp-dir={folder}"]
        env = {"HOME": str(tmp_path), "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "a" * 64}
        with background(isolated(*strace, *node), tmp_path / "log", env=env) as head:
            assert any("Ray runtime started" in line for line in head.stdout)
    trace = (tmp_path / "trace").read_text()
    assert "gcs_server" in trace
    assert not re.search(r"169\.254\.|dashboard/dashboard\.py", trace)  # that process makes the calls

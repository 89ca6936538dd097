"""Runs one measurement at a time, each in a process of its own."""

import json
import math
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from procgen_kit.config.schema import flatten

ROOT = Path(__file__).resolve().parent.parent
EXPERIMENT = ROOT / "benchmarks" / "experiment.yaml"
IMPALA = ROOT / "experiments" / "impala.yaml"
# Stock Ray calls cloud metadata addresses, so it gets a network with nothing but loopback.
LOOPBACK_ONLY = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def run(
    module: str, *arguments: object, isolated: bool = False, seconds: float = math.inf, **environ: str
) -> Any:
    """The JSON on the last line that a module prints, with `peak_mb` for its whole process tree."""
    command = [*(LOOPBACK_ONLY if isolated else []), sys.executable, "-m", module, *map(str, arguments)]
    with tempfile.TemporaryDirectory() as scratch, open(Path(scratch, "out"), "w+") as out:
        log = Path(scratch, "log")
        env = {
            **os.environ,
            "OUTPUTS_DIR": scratch,
            "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
            **environ,
        }
        with log.open("w") as errors:
            process = psutil.Popen(command, cwd=ROOT, env=env, stdout=out, stderr=errors)
        peak = 0
        status = None
        deadline = time.monotonic() + seconds
        while status is None:
            if time.monotonic() > deadline:
                process.kill()
                raise SystemExit("Not measured: the time ran out.")
            peak = max(peak, _tree_memory(process))
            with suppress(psutil.TimeoutExpired):
                status = process.wait(2)
        if status:
            raise SystemExit(f"{' '.join(command)} failed:\n{log.read_text()[-4000:]}")
        out.seek(0)
        return {**json.loads(out.read().splitlines()[-1]), "peak_mb": peak / 1e6}


def kit(
    command: str,
    *arguments: object,
    steps: int,
    config: dict[str, Any] | None = None,
    experiment: Path = EXPERIMENT,
    **options: Any,
) -> Any:
    """A command of the kit, on starpilot."""
    values = flatten(
        {
            "stop": {"timesteps_total": steps},
            "config": {"env_config": {"env_name": "starpilot"}, **(config or {})},
        }
    )
    overrides = [f"--set={key}={json.dumps(value)}" for key, value in values.items()]
    return run("procgen_kit", command, experiment, *overrides, *arguments, "--json", **options)


def print_ratio(name: str, pairs: list[tuple[float, float]], target: str) -> None:
    """The median of the rounds' ratios, and the readings behind it."""
    readings = ", ".join(f"{ours:,.5g} / {peer:,.5g}" for ours, peer in pairs)
    print(
        f"{name}: {median(ours / peer for ours, peer in pairs):.2f} (target {target}; {readings})", flush=True
    )


def _tree_memory(root: psutil.Process) -> int:
    """Proportional set sizes, so that a shared page counts once."""
    total = 0
    with suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total

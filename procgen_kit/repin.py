"""Regenerates the requirements files from pyproject.toml. `./run.sh pin` runs it, before any install."""

import json
import re
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

# torch picks these itself, and they differ between its CPU and CUDA builds.
CHOSEN_BY_TORCH = re.compile(r"nvidia-.*|cuda-.*|triton")
HEADER = "# Written by ./run.sh pin from pyproject.toml.\n"


def resolve(python: Path, requirements: list[str]) -> set[str]:
    command = [
        str(python),
        "-m",
        "pip",
        "install",
        "--dry-run",
        "--ignore-installed",
        "--quiet",
        "--report",
        "-",
    ]
    report = json.loads(subprocess.run([*command, *requirements], check=True, stdout=subprocess.PIPE).stdout)
    packages = [entry["metadata"] for entry in report["install"]]
    versions = {re.sub(r"[-_.]+", "-", p["name"]).lower(): p["version"].partition("+")[0] for p in packages}
    return {f"{name}=={version}" for name, version in versions.items() if not CHOSEN_BY_TORCH.fullmatch(name)}


def main(root: Path) -> None:
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    groups = {"requirements.txt": project["dependencies"]}
    for extra, wanted in project["optional-dependencies"].items():
        groups[f"requirements-{extra}.txt"] = wanted
    earlier: set[str] = set()
    with tempfile.TemporaryDirectory() as scratch:
        venv.create(scratch, with_pip=True)
        for name, wanted in groups.items():
            pins = resolve(Path(scratch, "bin", "python"), [*wanted, *earlier]) - earlier
            lines = sorted(pins, key=lambda pin: pin.partition("==")[0])
            (root / name).write_text(HEADER + "".join(f"{line}\n" for line in lines))
            earlier |= pins


if __name__ == "__main__":
    main(Path(sys.argv[1]))

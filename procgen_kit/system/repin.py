"""Regenerates the requirements files from pyproject.toml. `./run.sh pin` runs it, before any install."""

import argparse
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
Pins = dict[str, str]


def name_of(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement.strip())[0]).lower()


def kept_pins(root: Path, requirements: list[str], upgrade: list[str] | None) -> Pins:
    """Today's pins, less those that are to be upgraded and those that pyproject.toml fixes itself."""
    if upgrade == []:
        return {}
    text = "\n".join(
        path.read_text() for path in [*root.glob("requirements.txt"), *root.glob("requirements/*.txt")]
    )
    pins = {name_of(name): version for name, version in re.findall(r"^([\w.-]+)==([\w.+!]+)", text, re.M)}
    if unknown := [name for name in upgrade or [] if name_of(name) not in pins]:
        sys.exit(f"pin: --upgrade {' '.join(unknown)}: no such package is pinned. Add it to pyproject.toml.")
    freed = {name_of(each) for each in (*(upgrade or []), *(r for r in requirements if "==" in r))}
    return {name: version for name, version in pins.items() if name not in freed}


def resolve(scratch: Path, requirements: list[str], constraints: Pins) -> Pins:
    (scratch / "constraints.txt").write_text(as_lines(constraints))
    command = [str(scratch / "bin" / "python"), "-m", "pip", "install", "--dry-run", "--ignore-installed"]
    command += ["--quiet", "--report", "-", "--constraint", str(scratch / "constraints.txt"), *requirements]
    done = subprocess.run(command, check=False, stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(
            "pin: pip found no versions that fit, and nothing is changed. If a pin is in the way, free it "
            "with ./run.sh pin --upgrade NAME, or all of them with --upgrade alone."
        )
    packages = [entry["metadata"] for entry in json.loads(done.stdout)["install"]]
    versions = {name_of(package["name"]): package["version"].partition("+")[0] for package in packages}
    return {name: version for name, version in versions.items() if not CHOSEN_BY_TORCH.fullmatch(name)}


def as_lines(pins: Pins) -> str:
    return "".join(f"{name}=={version}\n" for name, version in sorted(pins.items()))


def main() -> None:
    parser = argparse.ArgumentParser("./run.sh pin", description="Pins what pyproject.toml asks for.")
    parser.add_argument("root", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--upgrade", nargs="*", metavar="NAME", help="Upgrade these packages, or all.")
    options = parser.parse_args()
    project = tomllib.loads((options.root / "pyproject.toml").read_text())["project"]
    base = project["dependencies"]
    extras = project.get("optional-dependencies", {})
    pins = kept_pins(
        options.root, [*base, *(each for group in extras.values() for each in group)], options.upgrade
    )
    with tempfile.TemporaryDirectory() as scratch:
        venv.create(scratch, with_pip=True)
        files = {"requirements.txt": resolve(Path(scratch), base, pins)}
        for extra, wanted in extras.items():
            pins |= {name: version for file in files.values() for name, version in file.items()}
            found = resolve(Path(scratch), wanted, pins)
            files[f"requirements/{extra}.txt"] = {
                k: v for k, v in found.items() if k not in files["requirements.txt"]
            }
    for name, file in files.items():
        (options.root / name).parent.mkdir(exist_ok=True)
        (options.root / name).write_text(HEADER + as_lines(file))


if __name__ == "__main__":
    main()

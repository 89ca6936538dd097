"""What the shipped agents and a plain run may import. import-linter checks the layers."""

import ast
import re
import sys

import pytest
from helpers import ROOT, run, toy, write_yaml

import procgen_kit

USERS = sorted([*(ROOT / "agents").rglob("*.py"), *(ROOT / "models").rglob("*.py")])


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_agents_and_models_use_only_public_names():
    documented = (ROOT / "docs/extending.md").read_text()
    members = [name for name in dir(procgen_kit.Agent) if not name.startswith("_")]
    assert [name for name in members if f"`{name}" not in documented] == []
    for path in USERS:
        for name in imports(path):
            assert not name.startswith("procgen_kit.") or name.partition(".")[2] in procgen_kit.__all__, path
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute):
                assert not re.match("_[^_]", node.attr), f"{path} uses {node.attr}"
                assert ast.unparse(node.value) != "procgen_kit" or node.attr in procgen_kit.__all__


@pytest.mark.slow
def test_a_plain_run_imports_no_ray(tmp_path):
    code = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import procgen_kit.__main__"
    path = write_yaml(tmp_path / "toy.yaml", toy(num_workers="auto").to_data())
    loaded = run([sys.executable, "-c", code, "train", path]).stdout.split()
    assert "procgen_kit.training.trainer" in loaded
    assert not {"ray", "procgen_kit.cluster"} & set(loaded)

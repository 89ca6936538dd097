"""The docs against the code. `PYTHONPATH=tests python tests/test_docs.py` rewrites the key tables."""

import dataclasses
import inspect
import json
import re
import sys

import pytest
import typer
from helpers import QUICK_START, ROOT, isolated, kit, run

import procgen_kit
from agents import daac, dqn, drac, impala, plr, ppg, ppo
from procgen_kit.cli.main import app
from procgen_kit.competition.rounds import Round
from procgen_kit.config.checking import as_data, keys_of
from procgen_kit.config.games import EnvConfig
from procgen_kit.config.schema import Experiment
from procgen_kit.runs.progress import read_rows

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def rows(settings, prefix=""):
    for key in keys_of(type(settings)):
        value = getattr(settings, key.attribute)
        if not dataclasses.is_dataclass(value):
            default = value if isinstance(value, str) else json.dumps(as_data(value))
            yield f"| `{prefix}{key.name}` | `{default}` | {key.doc} |"
        elif key.name != "config":
            yield from rows(value, f"{key.name}.")


def with_fresh_tables(text):
    sections = {
        "experiment": (Experiment(), None),
        "config": (procgen_kit.Config(), None),
        "env_config": (EnvConfig(), None),
        "round": (Round(), None),
        "actor_critic": (impala.Config(), procgen_kit.Config()),
        "ppo": (ppo.Config(), impala.Config()),
        "dqn": (dqn.Config(), procgen_kit.Config()),
        **{
            agent.__name__.partition(".")[2]: (agent.Config(), ppo.Config())
            for agent in (ppg, drac, daac, plr)
        },
    }

    def table(match):
        settings, base = sections[match[2]]
        own = [row for row in rows(settings) if base is None or row not in rows(base)]
        return "\n".join([match[1], "| Key | Default | Meaning |", "|---|---|---|", *own, "<!-- end -->"])

    return re.sub(r"(<!-- keys: (\w+) -->).*?<!-- end -->", table, text, flags=re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_key_tables_are_current_and_links_lead_somewhere(page):
    assert page.read_text() == with_fresh_tables(page.read_text())
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def test_the_public_surface_is_listed():
    reference, commands = (ROOT / "docs/reference.md").read_text(), typer.main.get_command(app).commands
    for group in ("token", "admin"):
        commands |= {f"{group} {name}": command for name, command in commands.pop(group).commands.items()}
    for name, command in commands.items():
        options = {option for each in command.params for option in each.opts if option.startswith("--")}
        usage = re.search(rf"(?:^\||,) `{name}\b(.*?)`", reference, re.MULTILINE)[1]
        assert set(re.findall(r"--[\w-]+", usage)) == options - {"--json"}
    table = reference.partition("## Python")[2].partition("\n## ")[0]
    first_cells = re.findall(r"^\| (`.*?`) \|", table, re.MULTILINE)
    assert {name for cell in first_cells for name in re.findall(r"`(\w+)", cell)} == set(procgen_kit.__all__)
    for name in ("train", "rollout", "report", "make_envs", "load_policy"):
        listed = re.search(rf"`{name}\((.*?)\)`", table)[1]
        parameters = [each.partition("=")[0] for each in listed.split(", ") if each != "*"]
        assert parameters == list(inspect.signature(getattr(procgen_kit, name)).parameters)


AVERAGED = """
import copy
from agents import impala

class Agent(impala.Agent):
    def __init__(self, *args):
        super().__init__(*args)
        self.scored_model = copy.deepcopy(self.model)

    def update(self, batch):
        super().update(batch)
        for mean, now in zip(self.scored_model.parameters(), self.model.parameters()):
            mean.data.lerp_(now.data, 0.1)
"""
WAYS_IN = """
import numpy as np, procgen_kit, torch
from safetensors.torch import load_file
from procgen_kit.runs.progress import read_rows
from pathlib import Path

def trained(agent, model="tiny", **config):
    config |= {"model": {"custom_model": model}, "train_batch_size": 256, "rollout_fragment_length": 64}
    config["env_config"] = {"env_name": "starpilot", "num_levels": 3}
    for steps in (256, 512):  # and resumed
        experiment = {"run": agent, "stop": {"timesteps_total": steps}, "config": config}
        summary = procgen_kit.train(experiment, output=f"runs/{agent}")
    policy = procgen_kit.load_policy(summary["run"])
    assert policy.act(policy.wrap(procgen_kit.make_envs({}, 2, 0)).reset()[0]).shape == (2,)
    state = load_file(Path(summary["checkpoint"], "training.safetensors"))
    return policy.model, state, read_rows(Path(summary["run"]))[-1]

_, state, row = trained("predictive", augment={"translate": 4})
assert row["learner/worst_guess"] > 0 and state["optimizer-1/4.step"] == 6 and "owned/predictor/bias" in state
model, state, _ = trained("averaged", loggers=["models.notes:Notes"])
assert 0 < (model.heads.weight.cpu() - state["trained-model/heads.weight"]).abs().max() < 0.01
assert Path("runs/averaged/notes.txt").read_text().split()[::2] == ["256", "512"]
assert trained("warm")[2]["learner/approx_kl"] > 1e-4
assert trained("IMPALA", "remembering")[2]["learner/approx_kl"] < 1e-4
assert trained("patient")[1]["level_weights"].min() < 1
assert len(trained("rehearsing")[1]["agent/obs"]) == 512
"""
ON_BOTH = """
import runpy, shutil, sys, procgen_kit
sys.path.append({!r})
from stand_in_gpu import stand_in
runpy.run_path("ways_in.py")
shutil.rmtree("runs")
with stand_in():
    runpy.run_path("ways_in.py")
    for name in ("mine", "cartpole"):
        run = procgen_kit.train(f"experiments/{{name}}.yaml", set={{"stop.timesteps_total": 2048}})["run"]
        assert "num_gpus: 1" in open(f"{{run}}/experiment.yaml").read()
"""


@pytest.mark.slow
def test_the_guides_examples(repository, tmp_path):
    for content, name in re.findall(
        r"```\w+\n(# (\S+)\n.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL
    ):
        (repository / name).parent.mkdir(exist_ok=True)
        (repository / name).write_text(content)
    here = {"cwd": repository, "env": {"PYTHONPATH": str(QUICK_START), "HOME": str(tmp_path)}}
    kit("train", "experiments/mine.yaml", "--output", tmp_path / "mine", **here)
    assert read_rows(tmp_path / "mine")[-1]["learner/logit_size"] > 0
    assert run([sys.executable, "play.py", tmp_path / "mine"], **here).stdout == "(4, 64, 64, 3)\n"
    (repository / "agents/averaged.py").write_text(AVERAGED)
    (repository / "ways_in.py").write_text(WAYS_IN)
    run([sys.executable, "-c", ON_BOTH.format(str(ROOT / "tests"))], **here)
    lr, checkpoint = run(isolated(sys.executable, "search.py"), **here).stdout.splitlines()[-1].split()
    assert float(lr) > 0
    assert kit("rollout", checkpoint, **here)[0]["mean_return"] > 50  # a random policy gets 22


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(with_fresh_tables(page.read_text()))

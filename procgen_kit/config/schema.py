"""An experiment: what to train, on what, and for how long."""

import math
from dataclasses import dataclass, replace
from typing import Any

import yaml

from procgen_kit.config.checking import Checker, as_data, keys_of
from procgen_kit.config.games import PRIVATE_GAMES
from procgen_kit.config.keys import Config
from procgen_kit.config.reader import Document
from procgen_kit.config.settings import setting
from procgen_kit.system import project

PROCGEN = "procgen_env_wrapper"
# Keys under `config:` that say where the work is done, not what is learnt.
LAYOUT_KEYS = (
    "num_learners",
    "num_workers",
    "num_envs_per_worker",
    "num_gpus",
    "num_gpus_per_worker",
    "learner_threads",
    "worker_threads",
    "env_threads",
)
# These say how a device does it. Like the layout, they may change when a run goes on elsewhere.
DEVICE_KEYS = ("precision", "cuda_graphs", "torch_compile")


@dataclass
class Stop:
    timesteps_total: int = setting(8_000_000, "Budget of game steps, over all resumes.", ge=1)
    time_total_s: float | None = setting(None, "Budget of training seconds, start-up excluded.", gt=0)
    training_iteration: int | None = setting(None, "Budget of updates.", ge=1)
    episode_reward_mean: float | None = setting(None, "Ends the run once `mean_return` reaches this.")


@dataclass
class Experiment:
    run: str = setting("IMPALA", "A package in `agents/`, or `package.module:Class`.")
    env: str = setting(PROCGEN, "Procgen, or `package.module:function`, called like `make_envs`.")
    stop: Stop = setting(Stop(), "Training ends at whichever budget runs out first.")
    checkpoint_freq: int = setting(100, "Updates between checkpoints. 0: by the clock only.", ge=0)
    keep_checkpoints_num: int | None = setting(5, "Checkpoints to keep. `null`: all.", ge=1)
    disable_evaluation_worker: bool = setting(
        False, "`true` frees the worker that the competition's limit of 7 counts for evaluation."
    )
    config: Config = setting(Config(), "The agent's settings.")

    name = "experiment"  # the file's top-level key

    @property
    def game(self) -> str:
        """A custom env that names one of the competition's private games is taken for that game."""
        name = str(self.config.env_config.get("env_name"))
        return name if self.env == PROCGEN or name in PRIVATE_GAMES else self.env

    @property
    def batch_game_steps(self) -> int:
        """The game steps that one batch costs, as far as the built-in wrappers tell."""
        repeats = [w["action_repeat"].get("repeats", 2) for w in self.config.wrappers if "action_repeat" in w]
        return int(self.config.train_batch_size * math.prod(repeats))

    def agent_class(self) -> Any:
        return project.import_target(project.agent_target(self.run, project.code_roots()))

    def with_config(self, **values: Any) -> "Experiment":
        changed = replace(self, config=replace(self.config, **values))
        changed.name = self.name
        return changed

    def to_data(self) -> dict[str, Any]:
        return {self.name: as_data(self)}

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.to_data(), sort_keys=False, default_flow_style=None, allow_unicode=True)

    @classmethod
    def stored(cls, data: dict[str, Any], source: str, with_agent: bool = False) -> "Experiment":
        """What `to_data` wrote. Unless it is `with_agent`, the agent's code and keys are left out."""
        ((name, body),) = data.items()
        checker = Checker(Document(source))
        experiment = checker.build(cls, {**body, "config": {}}, ())
        settings = experiment.agent_class().Config if with_agent else Config
        known = {key.name for key in keys_of(settings)}
        config = {key: value for key, value in body["config"].items() if key in known}
        experiment.name, experiment.config = name, checker.build(settings, config, ("config",))
        checker.raise_problems()
        return experiment


def flatten(data: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys as the dotted paths that `--set` takes."""
    flat = {}
    for key, value in data.items():
        if isinstance(value, dict):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[prefix + key] = value
    return flat

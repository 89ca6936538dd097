"""An experiment: what to train, on what, and for how long."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import yaml

from procgen_kit.config.checking import Checker, as_data, keys_of
from procgen_kit.config.games import NUM_ACTIONS, PRIVATE_GAMES, distinct_actions
from procgen_kit.config.keys import Config
from procgen_kit.config.reader import Document
from procgen_kit.config.settings import setting
from procgen_kit.system import project
from procgen_kit.system.errors import Refused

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
DEVICE_KEYS = ("precision", "cuda_graphs", "torch_compile", "chunk_size")


@dataclass
class Stop:
    timesteps_total: int = setting(8_000_000, "Budget of game steps, over all resumes.", ge=1)
    time_total_s: float | None = setting(None, "Budget of training seconds, start-up excluded.", gt=0)
    training_iteration: int | None = setting(None, "Budget of updates.", ge=1)
    episode_reward_mean: float | None = setting(None, "Ends the run once `mean_return` reaches this.")


@dataclass
class Experiment:
    run: str | list[str] = setting(
        "IMPALA",
        "An agent in `agents/`, a list of them to [combine](methods.md#combining-methods), "
        "[`rllib:NAME`](libraries.md#rllibs-algorithms), or `package.module:Class`.",
    )
    env: str = setting(PROCGEN, "Procgen, or `package.module:function`, called like `make_envs`.")
    stop: Stop = setting(Stop(), "Training ends at whichever budget runs out first.")
    checkpoint_freq: int = setting(
        100, "Updates between checkpoints. With 0, they are written only every two minutes.", ge=0
    )
    keep_checkpoints_num: int | None = setting(5, "Checkpoints to keep. `null` keeps all.", ge=1)
    checkpoint_score_attr: str | None = setting(
        None,
        "Also keeps the checkpoint where this column of `progress.csv` is highest. Write `min-` before the "
        "column's name to keep the one where it is lowest.",
    )
    disable_evaluation_worker: bool = setting(
        False,
        "The competition counts an evaluation worker among its limit of 7 workers, unless this is `true`.",
    )
    config: Config = setting(Config(), "The agent's settings.")

    def __post_init__(self) -> None:
        self.name = "experiment"  # the file's top-level key
        self.draft: Any = None  # as it was written, which tells the keys that were left out
        self.code: dict[str, Any] = {}  # by target, where a stored policy needs earlier code than today's
        names = self.run.split(",") if isinstance(self.run, str) else self.run
        names = sorted({name.strip() for name in names}, key=str.lower)  # so their order changes nothing
        self.run = names[0] if len(names) == 1 else names

    @property
    def agents(self) -> list[str]:
        return [self.run] if isinstance(self.run, str) else self.run

    @property
    def game(self) -> str:
        """A custom env that names one of the competition's private games is taken for that game."""
        name = "+".join(self.games) or str(self.config.env_config.get("env_name"))
        return name if self.env == PROCGEN or name in PRIVATE_GAMES else self.env

    @property
    def games(self) -> list[str]:
        """Its Procgen games. A custom env has none."""
        names = self.config.env_config.get("env_name", "coinrun") if self.env == PROCGEN else []
        return [names] if isinstance(names, str) else list(names)

    def game_actions(self, count: int) -> list[int] | None:
        """The game's own action behind each of a policy's `count`, as far as the built-in wrappers tell."""
        is_merged = any("merge_actions" in entry for entry in self.config.wrappers)
        actions = distinct_actions(self.games) if is_merged else list(range(NUM_ACTIONS))
        return actions if self.games and len(actions) == count else None

    def targets(self, training: bool = True) -> list[str]:
        """The user's code that it names, as `module:name`. Playing a policy needs no agent."""
        named = [project.model_target(self.config.model.custom_model), self.env]
        named += [name for entry in self.config.wrappers for name in entry]
        if training:
            named += [project.agent_target(name, project.import_roots()) for name in self.agents]
        return [target for target in named if ":" in target]

    @property
    def batch_game_steps(self) -> int:
        """The game steps that one batch costs, as far as the built-in wrappers tell."""
        repeats = [w["action_repeat"].get("repeats", 2) for w in self.config.wrappers if "action_repeat" in w]
        return int(self.config.train_batch_size * math.prod(repeats))

    def load(self, target: str) -> Any:
        return self.code.get(target) or project.import_target(target)

    def agent_class(self) -> Any:
        classes = [self.load(project.agent_target(name, project.import_roots())) for name in self.agents]
        return combined_agent(tuple(classes))

    def with_config(self, **values: Any) -> "Experiment":
        changed = replace(self, config=replace(self.config, **values))
        changed.name = self.name
        changed.code = self.code
        return changed

    def to_data(self) -> dict[str, Any]:
        return {self.name: as_data(self)}

    def to_yaml(self) -> str:
        return as_yaml(self.to_data())

    @classmethod
    def stored(
        cls, data: dict[str, Any], source: str, with_agent: bool = False, code: dict[str, Any] | None = None
    ) -> "Experiment":
        """What `to_data` wrote. Unless it is `with_agent`, the agent's code and keys are left out."""
        ((name, body),) = data.items()
        checker = Checker(Document(source))
        experiment = checker.build(cls, {**body, "config": {}}, ())
        experiment.code = code or {}
        settings = experiment.agent_class().Config if with_agent else Config
        known = {key.name for key in keys_of(settings)}
        config = {key: value for key, value in body["config"].items() if key in known}
        experiment.name = name
        experiment.config = checker.build(settings, config, ("config",))
        checker.raise_problems()
        return experiment


@cache
def combined_agent(classes: tuple[type, ...]) -> Any:
    """A class that inherits from all of them. `Agent` refuses those that cannot work together."""
    if any(map(is_rllibs, classes)):
        if len(classes) > 1:
            raise Refused(
                "RLlib's algorithms have a learner of their own, so they combine with no other agent."
            )
        return project.import_target("procgen_kit.cluster.rllib.settings:agent_for")(*classes)
    parents = most_derived(classes)
    return parents[0] if len(parents) == 1 else type("Agent", parents, {"__module__": "agents"})


def is_rllibs(found: Any) -> bool:
    """Whether it is one of RLlib's algorithms, or a subclass of one."""
    return any(each.__module__ == "ray.rllib.algorithms.algorithm" for each in getattr(found, "__mro__", ()))


def most_derived(classes: Sequence[type]) -> tuple[type, ...]:
    """Without repeats, and without those that another of them inherits from."""
    distinct = list(dict.fromkeys(classes))
    return tuple(each for each in distinct if not any(each in other.__mro__[1:] for other in distinct))


def flatten(data: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys as the dotted paths that `--set` takes."""
    flat = {}
    for key, value in data.items():
        if isinstance(value, dict):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[prefix + key] = value
    return flat


def settings_of(body: dict[str, Any]) -> dict[str, Any]:
    """An experiment by dotted key, with one spelling for each agent and model: `IMPALA` is `impala`."""
    flat = flatten(body)
    agents = [flat["run"]] if isinstance(flat["run"], str) else flat["run"]
    agents = [_short_name(name, r"agents\.(\w+):Agent") for name in agents]
    flat["run"] = "+".join(sorted(name if ":" in name else name.replace("_", "").lower() for name in agents))
    flat["config.model.custom_model"] = _short_name(flat["config.model.custom_model"], r"models\.(\w+):Model")
    return flat


def _short_name(name: str, pattern: str) -> str:
    if found := re.fullmatch(pattern, name):
        return found[1]
    return name if ":" in name else project.as_module(name)


def as_yaml(data: dict[str, Any]) -> str:
    return yaml.safe_dump(data, sort_keys=False, default_flow_style=None, allow_unicode=True)

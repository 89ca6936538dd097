"""From a file and `--set` options to a checked experiment, or to every problem in them at once."""

import copy
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from procgen_kit.config import schedules
from procgen_kit.config.checking import Checker, as_data, keys_of
from procgen_kit.config.games import EnvConfig
from procgen_kit.config.keys import Config, nearest_divisor
from procgen_kit.config.legacy import (
    RLLIB_DEFAULTS,
    drop_legacy_keys,
    note_omitted_keys,
    take_evaluation_config,
)
from procgen_kit.config.names import Names
from procgen_kit.config.reader import Document, parse_yaml, read_yaml
from procgen_kit.config.schema import PROCGEN, Experiment, flatten
from procgen_kit.system import project
from procgen_kit.system.errors import Problem, Refused

SIZES = ("train_batch_size", "rollout_fragment_length", "sgd_minibatch_size")


@dataclass
class Draft:
    """An experiment as written, not yet checked."""

    name: str
    document: Document

    @classmethod
    def read(cls, path: Path) -> "Draft":
        return cls.of(read_yaml(path))

    @classmethod
    def of(cls, document: Document) -> "Draft":
        data = document.data if isinstance(document.data, dict) else {}
        names = [name for name in data if name not in document.templates]
        if len(names) == 1 and isinstance(data[names[0]], dict) and names != ["config"]:
            return cls(names[0], document.below(names[0]))
        if len(names) > 1 and not {"run", "config", "stop"} & set(names):
            message = f"holds several experiments: {', '.join(names)}"
            fix = "Keep one in each file."
        else:
            message = "holds no named experiment"
            fix = "Start with `my-run:`, and indent the rest."
        raise Refused([Problem("experiment-invalid", document.source, message, fix, 1)])

    def with_values(self, overrides: Mapping[str, Any]) -> "Draft":
        """A copy with dotted keys set. A number in a key picks an item of a list."""
        document = copy.deepcopy(self.document)
        for dotted, value in overrides.items():
            keys: list[Any] = dotted.split(".")
            node = document.data
            for depth, key in enumerate(keys):
                if isinstance(node, list) and key.isdecimal() and int(key) < len(node):
                    key = keys[depth] = int(key)
                elif not isinstance(node, dict):
                    above = ".".join(map(str, keys[:depth]))
                    raise Refused(f"--set {dotted}: {above} has no key `{key}`. Set {above} whole.")
                if depth == len(keys) - 1:
                    node[key] = copy.deepcopy(value)
                elif isinstance(node, dict) and node.get(key) is None:
                    node[key] = {}
                node = node[key]
            document.overridden.add(tuple(keys))
        return Draft(self.name, document)

    def check(self) -> tuple[Experiment, list[str]]:
        """The experiment, and notices about it."""
        experiment, problems, notices = self.examine()
        if problems:
            raise Refused(problems)
        return experiment, notices

    def examine(self, static_root: Path | None = None) -> tuple[Experiment, list[Problem], list[str]]:
        """Like `check`, but goes on with defaults. With `static_root`, no code of the user's is imported."""
        checker = Checker(copy.deepcopy(self.document))
        names = Names(checker, static_root)
        body = drop_legacy_keys(checker.document.data, "experiment", (), checker)
        given = checker.mapping(body.pop("config", None), ("config",))
        experiment = checker.build(Experiment, body, ())
        experiment.name = self.name
        experiment.draft = self
        experiment.config = config = _build_config(experiment, given, checker, names)

        if experiment.env == "stacked_procgen_env":
            experiment.env = PROCGEN
            config.wrappers.insert(0, {"frame_stack": {"frames": 4}})
        names.env(experiment.env)
        if experiment.env == PROCGEN:
            config.env_config = _check_game(config.env_config, checker)
        elif config.reflect_episodes:
            checker.error(("config", "reflect_episodes"), "a custom env has no known mirrors", "Remove it.")
        names.model(config.model, config.model_options())
        _check_schedules(config, experiment.stop.timesteps_total, checker)
        config.wrappers = names.wrappers(config.wrappers)
        config.loggers = names.loggers(config.loggers)
        if experiment.stop.timesteps_total < experiment.batch_game_steps:
            message = f"is less than one batch ({experiment.batch_game_steps} game steps)"
            checker.error(
                ("stop", "timesteps_total"),
                message,
                f"Use `timesteps_total: {experiment.batch_game_steps}` or more, or a smaller batch.",
            )
        if checker.ignored:
            ignored = ", ".join(sorted(set(checker.ignored)))
            checker.notices.append(f"These keys have no effect here, and are ignored: {ignored}.")
        return experiment, sorted(checker.problems, key=lambda p: p.line or 0), checker.notices


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not all(key.strip().split(".")):
            raise Refused(f"--set {assignment}: write KEY=VALUE, such as --set config.lr=1e-4.")
        overrides[key.strip()] = parse_yaml(text, f"--set {key}").data
    return overrides


def _build_config(experiment: Experiment, given: dict[str, Any], checker: Checker, names: Names) -> Config:
    run = "+".join(experiment.agents).lower()
    if run == "appo" and "appo" not in project.module_names("agents", names.roots):
        experiment.run = "IMPALA"
        given = {"clip_param": 0.4, **given}
        run = "impala"
        checker.notices.append("APPO runs as IMPALA with clip_param. For RLlib's own, use rllib:APPO.")
    agent = names.agents(experiment.agents)
    settings: type[Config] = agent.Config if agent else Config
    declared = {key.name for key in keys_of(settings)}
    if names.static:
        ignored: Iterable[str] = ["model"] if run == "randompolicy" else []
    else:
        ignored = agent.ignored_keys if agent else []
    for key in set(ignored) & set(given):
        value = given.pop(key)
        if value != as_data(settings()).get(key):
            checker.ignored += [f"{key}.{k}" for k in value] if isinstance(value, dict) else [key]
    if agent is None:
        # Without the agent's Config, a key can only be told from a typo by looking at the source.
        plausible = names.agent_words() if names.static and ":" not in run else set(given)
        given = {k: v for k, v in given.items() if k in declared or k not in plausible}
    if "evaluation_config" not in declared:
        take_evaluation_config(given, checker)
    given = drop_legacy_keys(given, "config", ("config",), checker, declared)
    if isinstance(given.get("model"), dict):
        given["model"] = drop_legacy_keys(given["model"], "model", ("config", "model"), checker)
    config = checker.build(settings, given | _fitted_sizes(settings, given, checker), ("config",))
    if checker.ignored and agent and not agent.ignored_keys:
        note_omitted_keys(run, given, as_data(config), checker)
    if not checker.problems:
        _refuse_idle_keys(config, checker)
    _settle_schedules(config, settings(), checker)
    return config


def _fitted_sizes(settings: type[Config], given: dict[str, Any], checker: Checker) -> dict[str, int]:
    """A default size is no reason to refuse one that the user chose. It is fitted, with a notice."""
    config = Checker(Document("")).build(settings, given, ())
    before = as_data(config)
    batch = config.train_batch_size
    unroll = config.rollout_fragment_length
    if "train_batch_size" not in given:
        whole = math.lcm(unroll, config.minibatch_size if given.get("sgd_minibatch_size") else 1)
        config.train_batch_size = max(1, round(batch / whole)) * whole
    elif (
        "rollout_fragment_length" not in given and unroll / 2 <= nearest_divisor(batch, unroll) <= 2 * unroll
    ):
        config.rollout_fragment_length = nearest_divisor(batch, unroll)
    theirs = RLLIB_DEFAULTS["ppo"]  # whose own batch is no multiple of its minibatch
    is_default = "sgd_minibatch_size" not in given or all(
        given.get(key) == theirs[key] for key in ("sgd_minibatch_size", "train_batch_size")
    )
    if (
        is_default
        and config.sgd_minibatch_size
        and not config.train_batch_size % config.rollout_fragment_length
    ):
        config.sgd_minibatch_size = config.nearest_minibatch(config.train_batch_size)
    fitted = {key: size for key, size in as_data(config).items() if key in SIZES and size != before[key]}
    for key, size in fitted.items():
        checker.notices.append(
            f"The default {key} of {before[key]} is fitted to the other sizes: it is {size}."
        )
    return fitted


def _refuse_idle_keys(config: Config, checker: Checker) -> None:
    """A key at its default is let through, so that a run's own experiment.yaml, which has all, loads."""
    values = flatten(as_data(config))
    defaults = flatten(as_data(type(config)()))
    for key, reason in config.idle_keys().items():
        if values[key] not in (None, defaults[key]):
            fix = f"Remove it, or set it to {json.dumps(defaults[key])}."
            checker.error(("config", *key.split(".")), f"can have no effect: {reason}", fix)


def _check_schedules(config: Config, budget: int, checker: Checker) -> None:
    for key in schedules.CONSTANTS:
        points = getattr(config, key)
        if points is None:
            continue
        if not schedules.is_ordered(points, budget):
            problem = "needs places that rise, and no negative number"
            checker.error(("config", key), problem, "Write it like [[0%, 5e-4], [100%, 0]].")
        elif (end := schedules.places_in_steps(points, budget)[-1]) > budget:
            checker.notices.append(
                f"`{key}` runs to step {end:,.0f}, and the budget ends at {budget:,}. To make it follow the "
                "budget, write its places as shares, such as 100%."
            )


def _settle_schedules(config: Config, defaults: Config, checker: Checker) -> None:
    """A schedule replaces its constant, unless only the constant comes from `--set`."""
    overridden = {keys[1] for keys in checker.document.overridden if keys[0] == "config" and keys[1:]}
    for schedule, constant in schedules.CONSTANTS.items():
        if getattr(config, schedule) is None:
            continue
        if constant in overridden and schedule not in overridden:
            setattr(config, schedule, None)
            checker.notices.append(f"The `{constant}` that you set replaces the file's `{schedule}`.")
        elif getattr(config, constant) != getattr(defaults, constant):
            checker.notices.append(f"`{constant}` has no effect beside `{schedule}`. Remove one of them.")


def _check_game(given: dict[str, Any], checker: Checker) -> dict[str, Any]:
    keys = ("config", "env_config")
    game = checker.build(EnvConfig, drop_legacy_keys(given, "env_config", keys, checker), keys)
    if game.start_level and not game.num_levels:
        checker.notices.append("start_level has no effect while num_levels is 0, which means all levels.")
    return dict(as_data(game))


def with_conditions(experiment: Experiment, conditions: Mapping[str, Any]) -> Experiment:
    """A stored experiment, to be scored in another game's options or at another temperature."""
    if not conditions:
        return experiment
    allowed = ("config.env_config", "config.evaluation_temperature", "config.stall_timeout_s")
    for key in conditions:
        if ".".join(key.split(".")[:2]) not in allowed:
            raise Refused(
                f"--set {key}: a trained policy cannot change that. Set config.evaluation_temperature, or "
                "a key below config.env_config, such as config.env_config.distribution_mode=hard."
            )
    checker = Checker(Draft.of(Document("--set", experiment.to_data())).with_values(conditions).document)
    config = checker.build(type(experiment.config), checker.document.data["config"], ("config",))
    if experiment.env == PROCGEN:
        config.env_config = _check_game(config.env_config, checker)
    checker.raise_problems()
    return experiment.with_config(**vars(config))

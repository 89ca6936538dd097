"""Checks the names by which an experiment refers to code: agent, env, model and wrappers."""

import inspect
import re
from pathlib import Path
from typing import Any

from procgen_kit.config.checking import Checker
from procgen_kit.config.keys import ModelConfig
from procgen_kit.config.porting import port_from_2020, unusable_wrapper
from procgen_kit.config.reader import Keys
from procgen_kit.config.schema import PROCGEN, combined_agent, is_rllibs
from procgen_kit.system import project
from procgen_kit.system.errors import Refused, describe, suggest

MODEL_ALIASES = {"impala_cnn_tf": "impala_cnn", "impala_cnn_torch": "impala_cnn"}
WRAPPERS = {
    "frame_stack": "procgen_kit.envs.stacking:FrameStack",
    "frame_difference": "procgen_kit.envs.stacking:FrameDifference",
    "action_repeat": "procgen_kit.envs.wrappers:ActionRepeat",
    "merge_actions": "procgen_kit.envs.wrappers:MergeActions",
}
LOGGERS = {"wandb": "procgen_kit.runs.trackers:WandB", "mlflow": "procgen_kit.runs.trackers:MLflow"}
TARGET = re.compile(r"\w+(\.\w+)*:\w+")


class Names:
    """With `static_root`, it only looks for files there, and imports none of the user's code."""

    def __init__(self, checker: Checker, static_root: Path | None) -> None:
        self.checker = checker
        self.static = static_root is not None
        self.roots = [static_root] if static_root else project.import_roots()

    def agents(self, names: list[str]) -> Any:
        """The class that runs them all, or None if one is bad or none was imported."""
        if not names:
            self.checker.error(("run",), "is empty", "Name an agent, such as IMPALA.")
        classes = tuple(map(self.agent, names))
        if not classes or None in classes:
            return None
        try:
            return combined_agent(classes)
        except (Refused, TypeError) as error:
            self.checker.error(("run",), str(error), "Leave one of them out.")
            return None

    def agent(self, name: str) -> Any:
        target = project.agent_target(name, self.roots)
        known = project.module_names("agents", self.roots)
        if target.lower().startswith("rllib:"):
            fix = suggest(name, [f"rllib:{each}" for each in project.RLLIB_ALGORITHMS])
            self.checker.error(
                ("run",), f"`{name}` is not among the algorithms of RLlib's that the kit runs", fix
            )
            return None
        if ":" not in name and target.removeprefix("agents.").partition(":")[0] not in known:
            fix = (
                f"{suggest(name, known)} To add it, "
                f"write agents/{project.as_module(name).lower()}/__init__.py (docs/extending.md)."
            )
            self.checker.error(("run",), f"unknown algorithm `{name}`", fix)
            return None
        return self.load(target, ("run",), "procgen_kit:Agent")

    def agent_words(self) -> set[str]:
        """Every word in `agents/`. A key that is none of them is no agent's key."""
        files = [file for root in self.roots for file in (root / "agents").rglob("*.py")]
        return {word for file in files for word in re.findall(r"\w+", file.read_text(errors="replace"))}

    def env(self, name: str) -> None:
        if ":" in name:
            self.load(name, ("env",), None)
        elif name != PROCGEN:
            fix = (
                f"Use {PROCGEN} with `wrappers`. To add an env, write a function that makes a "
                "gymnasium VectorEnv, and name it as package.module:function (docs/extending.md)."
            )
            self.checker.error(("env",), f"unknown env `{name}`", fix)

    def model(self, model: ModelConfig, defaults: dict[str, Any]) -> None:
        keys = ("config", "model", "custom_model")
        known = project.module_names("models", self.roots)
        if model.custom_model not in known:
            model.custom_model = MODEL_ALIASES.get(model.custom_model, model.custom_model)
        name = model.custom_model
        if ":" not in name and project.as_module(name) not in known:
            fix = f"{suggest(name, known)} To add it, write Model in models/{project.as_module(name)}.py."
            self.checker.error(keys, f"unknown model `{name}`", fix)
        elif found := self.load(project.model_target(name), keys, "torch.nn:Module"):
            options = (*keys[:2], "custom_model_config")
            model.custom_model_config = self.checker.arguments(found, model.custom_model_config, options, 2)
            parameters = inspect.signature(found).parameters
            for option in defaults.keys() & parameters.keys():
                model.custom_model_config.setdefault(option, defaults[option])
            if model.use_lstm and "lstm_cell_size" not in parameters:
                fix = "Remove it. Or use a shipped model, or give yours the options of models/small_cnn.py."
                self.checker.error((*keys[:2], "use_lstm"), f"the model `{name}` has no LSTM option", fix)

    def wrappers(self, given: list[Any]) -> list[dict[str, dict[str, Any]]]:
        return self._listed(
            "wrapper", given, WRAPPERS, "gymnasium.vector:VectorEnv", 1, "frame_stack: {frames: 2}"
        )

    def loggers(self, given: list[Any]) -> list[dict[str, dict[str, Any]]]:
        return self._listed("logger", given, LOGGERS, "builtins:object", 2, "wandb: {project: procgen}")

    def _listed(
        self, kind: str, given: list[Any], shipped: dict[str, str], base: str, passed: int, example: str
    ) -> list[dict[str, dict[str, Any]]]:
        """Classes with their options. The kit passes each its first `passed` arguments."""
        checked = []
        for index, entry in enumerate(given):
            keys: Keys = ("config", f"{kind}s", index)
            entry = {entry: None} if isinstance(entry, str) else entry
            if not isinstance(entry, dict) or len(entry) != 1:
                self.checker.error(keys, f"is not one {kind}", f"Write `- {example}`.")
                continue
            ((name, options),) = entry.items()
            if ":" not in name and name not in shipped:
                fix = f"{suggest(name, shipped)} Name your own as package.module:Class."
                self.checker.error(keys, f"unknown {kind} `{name}`", fix)
                continue
            found = project.import_target(shipped[name]) if name in shipped else self.load(name, keys, base)
            before = len(self.checker.problems)
            options = self.checker.mapping(options, (*keys, name))
            if found:
                options = self.checker.arguments(found, options, (*keys, name), passed)
            if len(self.checker.problems) == before:
                checked.append({name: options})
        return checked

    def load(self, target: str, keys: Keys, base: str | None) -> Any:
        """The class (a subclass of `base`) or function, or None if it is bad or was not imported."""
        if not TARGET.fullmatch(target):
            self.checker.error(keys, f"`{target}` is no name", "Write package.module:Name.")
            return None
        if self.static:
            return None
        found = None
        problem = None
        fix = "Correct the name or the code."
        try:
            found = project.import_target(target)
        except Exception as error:
            problem = f"cannot load {target}: {describe(error)}"
        if (
            base
            and not problem
            and not (keys == ("run",) and is_rllibs(found))
            and not (isinstance(found, type) and issubclass(found, project.import_target(base)))
        ):
            problem = f"{target} is the wrong kind of class"
            fix = f"Derive it from {base}."
        foreign = port_from_2020(target, found, base, self.roots) or unusable_wrapper(target, found)
        problem, fix = foreign or (problem, fix)
        if problem:
            self.checker.error(keys, problem, fix)
        return None if problem else found

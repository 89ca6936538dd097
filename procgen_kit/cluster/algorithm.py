"""The trainer as an RLlib algorithm: one iteration is one batch and one update."""

import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import ray
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.tune import PlacementGroupFactory

from procgen_kit.cluster.remote import remote
from procgen_kit.cluster.session import stay_on_loopback
from procgen_kit.config.loader import Draft
from procgen_kit.config.reader import Document
from procgen_kit.config.schema import flatten
from procgen_kit.runs import checkpoint
from procgen_kit.system import project
from procgen_kit.system.errors import Refused
from procgen_kit.system.machine import this_machine
from procgen_kit.training.plan import Plan, make_plan
from procgen_kit.training.trainer import Trainer

MODULE_ID = "default_policy"


class ProcgenConfig(AlgorithmConfig):
    def __init__(self, algo_class: Any = None) -> None:
        super().__init__(algo_class or ProcgenAlgorithm)
        self.experiment: str | None = None
        self.set: dict[str, Any] = {}
        self.num_env_runners = 0
        self.log_sys_usage = False

    def update_from_dict(self, config_dict: dict[str, Any]) -> "ProcgenConfig":
        """Takes `experiment` and `set`. RLlib would accept any other key, and ignore it."""
        given = dict(config_dict)
        self.experiment = given.pop("experiment", self.experiment)
        self.set = given.pop("set", self.set)
        if unknown := [key for key in given if not key.startswith("__")]:
            raise Refused(
                f"Unknown keys {unknown}. Pass `experiment`, a file, and `set`, such as "
                '{"config.lr": 1e-4}.'
            )
        super().update_from_dict(given)
        return self


class ProcgenAlgorithm(Algorithm):
    """Trains any agent. Its config is `{"experiment": FILE, "set": {DOTTED_KEY: VALUE}}`."""

    def __init__(self, config: Any = None, *, plan: Plan | None = None, **kwargs: Any) -> None:
        self._plan = plan
        stay_on_loopback()
        super().__init__(config or {}, **kwargs)

    @classmethod
    def get_default_config(cls) -> ProcgenConfig:
        return ProcgenConfig(cls)

    @classmethod
    def default_resource_request(cls, config: Any) -> PlacementGroupFactory:
        """A trial takes a whole machine, unless `tune.with_resources` gives it a share."""
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        best = max(nodes, key=lambda node: (node.get("GPU", 0) > 0, node.get("CPU", 0)))
        return PlacementGroupFactory([{"CPU": best.get("CPU", 1), "GPU": min(1, best.get("GPU", 0))}])

    @classmethod
    def from_checkpoint(cls, path: Any, *args: Any, **kwargs: Any) -> "ProcgenAlgorithm":
        """Goes on from a run, a checkpoint's folder, or a checkpoint of Tune's."""
        saved = checkpoint.find(Path(getattr(path, "path", path)))
        if saved.with_code(training=True).code:
            raise Refused(
                f"The code that trained {saved.path} has changed since. Restore it to go on from there."
            )
        experiment, _ = Draft.of(Document(str(saved.path), saved.manifest["experiment"])).check()
        algorithm = cls(plan=make_plan(experiment.with_config(initial_weights=None), this_machine()))
        algorithm.trainer.load(saved)
        return algorithm

    def setup(self, config: Any) -> None:
        self._set_up_metrics()
        self.callbacks: list[Any] = []
        self.env_runner_group = None
        self.trainer = Trainer(self._plan or self._plan_from(config), remote)
        self.trainer.build()

    def step(self) -> dict[str, Any]:
        self.training_step()
        trainer = self.trainer
        recent = trainer.tally.recent()
        tested = {
            "evaluation": {"env_runners": {"episode_return_mean": trainer.tally.tested.get("test_return")}}
        }
        if math.isnan(recent["mean_return"]):  # a searcher cannot rank NaN
            recent["mean_return"] = trainer.tally.unfinished_return
        return {
            **asdict(trainer.counters),
            "num_env_steps_sampled_lifetime": trainer.counters.env_steps,
            "timesteps_total": trainer.counters.env_steps,
            "env_runners": {
                "episode_return_mean": recent["mean_return"],
                "episode_len_mean": recent["episode_length"],
            },
            "learners": {MODULE_ID: trainer.tally.metrics},
            **(tested if trainer.tally.tested else {}),
            "done": trainer.finished,
        }

    def training_step(self) -> None:
        self.trainer.step()

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Scores the policy over `evaluation_num_episodes` episodes, on unseen levels."""
        result = self.trainer.score(self.trainer.config.evaluation_num_episodes)
        return {
            "env_runners": {"episode_return_mean": result["mean_return"], "num_episodes": result["episodes"]}
        }

    def get_module(self, module_id: str = MODULE_ID) -> None:
        raise Refused("This algorithm has no RLModule. Save a checkpoint, and use procgen_kit.load_policy.")

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        self.trainer.save(Path(checkpoint_dir))

    def load_checkpoint(self, checkpoint_dir: str) -> None:
        self.trainer.load(checkpoint.Checkpoint(Path(checkpoint_dir)))

    def save_to_path(self, path: Any = None, **kwargs: Any) -> str:
        if path is None:
            raise Refused("save_to_path needs a folder.")
        Path(path).mkdir(parents=True, exist_ok=True)
        self.save_checkpoint(path)
        return str(path)

    def restore_from_path(self, path: Any, *args: Any, **kwargs: Any) -> None:
        self.load_checkpoint(path)

    def cleanup(self) -> None:
        self.trainer.close()

    def _plan_from(self, config: ProcgenConfig) -> Plan:
        path = project.find_file(config.experiment) if config.experiment else project.default_experiment()
        experiment, _ = Draft.read(path).with_values(flatten(config.set)).check()
        machine = this_machine()
        if share := self.trial_resources:
            granted = share.required_resources
            machine = replace(
                machine,
                cpus=max(1, int(granted.get("CPU", 1))),
                gpus=min(machine.gpus, granted.get("GPU", 0)),
            )
        return make_plan(experiment, machine)

    def _setup_logdir(self) -> None:
        if self._storage:  # outside Tune, RLlib would leave an empty folder in the home directory
            super()._setup_logdir()

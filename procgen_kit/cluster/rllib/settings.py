"""An experiment's keys, as RLlib's. Those that mean the same for every agent are translated."""

from dataclasses import dataclass, field, make_dataclass
from typing import Any, ClassVar

from ray.rllib.algorithms.appo import APPO
from ray.rllib.algorithms.impala import IMPALA
from ray.rllib.algorithms.ppo import PPO

from procgen_kit.config import keys
from procgen_kit.config.checking import as_data
from procgen_kit.config.schema import flatten
from procgen_kit.config.settings import setting
from procgen_kit.learning.agent import Agent
from procgen_kit.system.errors import Refused, suggest

# The kit's attribute for each of RLlib's keys.
SHARED = {
    "train_batch_size_per_learner": "train_batch_size",
    "rollout_fragment_length": "rollout_fragment_length",
    "minibatch_size": "sgd_minibatch_size",
    "num_epochs": "num_sgd_iter",
    "gamma": "gamma",
    "lambda_": "lambda_",
    "lr": "lr",
    "entropy_coeff": "entropy_coeff",
    "vf_loss_coeff": "vf_loss_coeff",
    "grad_clip": "grad_clip",
    "clip_param": "clip_param",
}
# Keys that begin like this say where the work is done, on what, and for how long. The kit decides that.
_KITS_OWN = (
    *(
        "_",
        "env",
        "num_",
        "evaluation_",
        "min_",
        "max_requests",
        "train_batch",
        "model",
        "rl_module",
        "enable_",
    ),
    *("framework", "seed", "batch_mode", "count_steps_by", "gym_env", "observation_space", "action_space"),
    *("input", "output", "offline", "policies", "restart_failed", "ignore_env", "lr_schedule", "grad_clip"),
    *("entropy_coeff_schedule", "create_", "sample_timeout", "timeout_s"),
)
# The kit's keys that only its own learner has, with the values that ask nothing of RLlib.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "augment.translate": (0,),
    "augment.cutout": (0,),
    "reflect_episodes": (False,),
    "model.use_lstm": (False,),
    "optimizer": ("adam",),
    "normalize_rewards": (False,),
    "num_learners": (1,),
    "num_gpus_per_worker": ("auto", 0),
    "env_threads": ("auto", 1),
    "chunk_size": ("auto", None),
    "precision": ("auto", "float32"),
    "cuda_graphs": ("auto", False),
    "torch_compile": ("auto", False),
    "deterministic": (False,),
}


@dataclass
class Config(keys.Config):
    algorithm: ClassVar[Any]
    rllib: dict[str, Any] = setting({}, "The algorithm's own keys, as RLlib spells them.")

    @property
    def needs_whole_unrolls(self) -> bool:
        return issubclass(self.algorithm, IMPALA)

    def conflicts(self) -> list[tuple[str, str, str]]:
        found = super().conflicts()
        values = flatten(as_data(self))
        unsupported = dict(_UNSUPPORTED)
        if issubclass(self.algorithm, IMPALA):  # its V-trace has no lambda, and its runners never wait
            unsupported |= {"lambda": (1.0,), "max_policy_lag": (1,)}
        for key, allowed in unsupported.items():
            if values[key] not in allowed:
                found.append(
                    (key, f"RLlib's {self.algorithm.__name__} cannot honour {values[key]!r}", "Remove it.")
                )
        known = [key for key in vars(self.algorithm.get_default_config()) if not key.startswith(_KITS_OWN)]
        for key in self.rllib:
            if key in SHARED:
                found.append(
                    (f"rllib.{key}", "is a key of every agent", f"Set config.{SHARED[key].rstrip('_')}.")
                )
            elif key.startswith(_KITS_OWN):
                found.append(
                    (f"rllib.{key}", "is set by the kit, from the experiment's own keys", "Remove it.")
                )
            elif key not in known:
                found.append((f"rllib.{key}", "is no key of this algorithm", suggest(key, known)[:200]))
        return found

    def for_rllib(self) -> dict[str, Any]:
        values = {theirs: getattr(self, ours) for theirs, ours in SHARED.items() if hasattr(self, ours)}
        values["vf_loss_coeff"] /= _value_weight(self.algorithm)
        if issubclass(self.algorithm, IMPALA):
            del values["lambda_"]
        else:
            values["minibatch_size"] = self.minibatch_size
        return values | {"grad_clip_by": "global_norm"} | self.rllib


def agent_for(algorithm: Any) -> type[Agent]:
    """A class that stands for the algorithm wherever the kit asks about an agent.

    Its defaults are RLlib's.
    """
    if not issubclass(algorithm, PPO | IMPALA):
        raise Refused(f"{algorithm.__name__} is none of RLlib's PPO, APPO and IMPALA, and derives from none.")
    theirs = algorithm.get_default_config()
    defaults: dict[str, Any] = {ours: getattr(theirs, key, None) for key, ours in SHARED.items()}
    defaults["vf_loss_coeff"] *= _value_weight(algorithm)
    if issubclass(algorithm, PPO):
        defaults["rollout_fragment_length"] = 200  # RLlib works it out from the number of runners
    else:
        defaults["lambda_"] = 1.0
    if defaults["sgd_minibatch_size"]:
        defaults["sgd_minibatch_size"] = keys.nearest_divisor(
            defaults["train_batch_size"], theirs.minibatch_size
        )
    types = keys.Config.__annotations__
    fields = [(name, types[name], field(default=value)) for name, value in defaults.items() if name in types]
    if issubclass(algorithm, PPO | APPO):
        fields.append(
            ("clip_param", float, setting(theirs.clip_param, "The ratio is clipped to 1 ± this.", gt=0))
        )
    config = make_dataclass("Config", fields, bases=(Config,), namespace={"algorithm": algorithm})
    return type("Agent", (Agent,), {"Config": config, "rllib_algorithm": algorithm})


def _value_weight(algorithm: Any) -> int:
    """The kit's `vf_loss_coeff` weighs half the squared error. RLlib's PPO weighs all of it."""
    return 2 if issubclass(algorithm, PPO) else 1

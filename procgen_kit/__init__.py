"""A starter kit for the Procgen competition. The names in `__all__` are its whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from procgen_kit.envs.registration import register_games

if TYPE_CHECKING:
    from procgen_kit import losses
    from procgen_kit.api.functions import report, rollout, train
    from procgen_kit.cluster.algorithm import ProcgenAlgorithm
    from procgen_kit.cluster.session import quiet_ray
    from procgen_kit.config.keys import Config
    from procgen_kit.config.settings import setting
    from procgen_kit.envs.procgen import make_envs
    from procgen_kit.learning.agent import Agent, Batch
    from procgen_kit.scoring.policy import load_policy
    from procgen_kit.system.errors import Failed, Refused

__version__ = "2.0.0"
__all__ = [
    "Agent",
    "Batch",
    "Config",
    "Failed",
    "ProcgenAlgorithm",
    "Refused",
    "load_policy",
    "losses",
    "make_envs",
    "quiet_ray",
    "report",
    "rollout",
    "setting",
    "train",
]

# Imported on first use: torch, EnvPool and Ray each take seconds, and few callers need all three.
_HOMES = {
    "Agent": "learning.agent",
    "Batch": "learning.agent",
    "Config": "config.keys",
    "Failed": "system.errors",
    "ProcgenAlgorithm": "cluster.algorithm",
    "Refused": "system.errors",
    "load_policy": "scoring.policy",
    "make_envs": "envs.procgen",
    "quiet_ray": "cluster.session",
    "report": "api.functions",
    "rollout": "api.functions",
    "setting": "config.settings",
    "train": "api.functions",
}


register_games()  # for gymnasium.make("procgen_kit:procgen-coinrun-v0")


def __getattr__(name: str) -> Any:
    if name == "losses":
        return import_module(f"{__name__}.losses")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

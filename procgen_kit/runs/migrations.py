"""Every change of a key, a default or shipped code, so that a run of an earlier release stays as it was.

An entry never changes once it is released. tests/runs/test_migrations.py fails when one is missing.
"""

import copy
from collections.abc import Callable
from typing import Any

from packaging.version import Version

Body = dict[str, Any]  # an experiment, below its name

# Keys that a stored run may lack, with the value that says what it did. They are listed under a key that
# shows that the run's agent has them.
ADDED: dict[str, dict[str, Any]] = {
    "run": {
        "checkpoint_score_attr": None,
        "stop.training_iteration": None,
        "stop.episode_reward_mean": None,
        "config.model.use_lstm": False,
        "config.model.lstm_cell_size": 256,
        "config.model.lstm_use_prev_action_reward": False,
        "config.loggers": [],
        "config.evaluation_interval": None,
        "config.evaluation_num_episodes": 64,
        "config.initial_weights": None,
        "config.initial_weights_strict": True,
        "config.freeze": [],
        "config.adam_epsilon": None,
        "config.weight_decay": 0.0,
        "config.normalize_rewards_gamma": None,
        "config.num_learners": 1,
        "config.cuda_graphs": "auto",
        "config.deterministic": False,
        "config.reflect_episodes": False,
    },
    "config.vtrace_clip_rho_threshold": {"config.advantage_memory": 0.0, "config.previous_action_coeff": 0.0},
    "config.beta_clone": {
        "config.aux_interval": None,
        "config.aux_value_head": lambda config: config["model"]["custom_model_config"].get(
            "auxiliary_value", False
        ),
    },
}

# Keys that had no effect under some condition, and are now refused there, with the value that is accepted.
IDLE: list[tuple[str, Any, Callable[[Body], bool]]] = [
    ("config.advantage_memory", 0.0, lambda config: config.get("clip_param", 0) is None),
    ("config.vf_loss_coeff", 1.0, lambda config: {"value_epochs", "advantage_coeff"} <= config.keys()),
    ("config.aux_buffer_steps", None, lambda config: bool(config.get("aux_interval"))),
    ("config.normalize_rewards_gamma", None, lambda config: not config["normalize_rewards"]),
    ("config.initial_weights_strict", True, lambda config: not config["initial_weights"]),
    ("config.model.lstm_cell_size", 256, lambda config: not config["model"]["use_lstm"]),
    ("config.model.lstm_use_prev_action_reward", False, lambda config: not config["model"]["use_lstm"]),
]

# The defaults that each release changed for some agent, with their earlier values.
CHANGED_DEFAULTS: dict[str, dict[str, Any]] = {
    "2.0.0": {
        "config.normalize_rewards": False,
        "config.normalize_rewards_gamma": None,
        "config.adam_epsilon": None,
        "config.vf_loss_coeff": 0.5,
        "config.vf_clip_param": 0.2,
        "config.grad_clip": 0.5,
        "config.aux_buffer_steps": 131072,
        "config.aux_epochs": 3,
        "config.aux_value_head": False,
    },
}

# Versions of each shipped file that compute the same for the same settings, by hash. Today's is the last.
SAME_CODE: dict[str, tuple[str, ...]] = {
    "agents/_actor_critic.py": ("828f20a8cdfee277", "b974c4a883b1819a"),
    "agents/daac/__init__.py": ("c15a2e4d62067c67", "f25b31e2d0e6657e"),
    "agents/dqn/__init__.py": ("a7bd662c8d469471", "2225336626d36c09"),
    "agents/drac/__init__.py": ("5a964861ffb80540", "b49d51a49af5f2f6"),
    "agents/impala/__init__.py": ("203d95dd19ffbde3", "ee68560ccd858500"),
    "agents/plr/__init__.py": ("fa7bc4fb576e83ed", "145bc66bbea6f812"),
    "agents/ppg/__init__.py": ("e6d1af8c7ab1f16f", "c3f0ff3e3c2eb34d"),
    "agents/ppo/__init__.py": ("644f340eaeb6a0cc", "8ac5a6b693991560"),
    "agents/random_policy/__init__.py": ("79a4d108e06bc62f",),
    "models/_heads.py": ("1606efd16e9c8cb4", "87c0a22655f03df3"),
    "models/focus_cnn.py": ("3b906f1f5659f3da", "3c50cb09fc6de07c"),
    "models/impala_cnn.py": ("9588b7c623dccb74", "fbb0375408739167"),
    "models/small_cnn.py": ("bd0a4b7484535dda", "5fe93440de8d6d4c"),
    "models/uniform.py": ("c952e65d6948cab7",),
}

_MISSING: Any = object()


def migrated(data: dict[str, Body]) -> dict[str, Body]:
    """A stored experiment with today's keys, and the values that it trained with."""
    ((name, body),) = copy.deepcopy(data).items()
    for sign, keys in ADDED.items():
        for key, value in keys.items():
            if _get(body, sign) is not _MISSING and _get(body, key) is _MISSING:
                _set(body, key, value(body["config"]) if callable(value) else copy.copy(value))
    for key, value, is_idle in IDLE:
        if _get(body, key) is not _MISSING and is_idle(body["config"]):
            _set(body, key, value)
    return {name: body}


def earlier_defaults(stored: Body, release: str, written: Body) -> dict[str, Any]:
    """The keys that `written` leaves out, and for which a run of that release took another default."""
    return {
        key: value
        for changed_in, defaults in CHANGED_DEFAULTS.items()
        if Version(release) < Version(changed_in)
        for key, value in defaults.items()
        if _get(written, key) is _MISSING and _get(stored, key) == value
    }


def _get(node: Any, dotted: str) -> Any:
    for key in dotted.split("."):
        node = node.get(key, _MISSING) if isinstance(node, dict) else _MISSING
    return node


def _set(node: Body, dotted: str, value: Any) -> None:
    *parents, last = dotted.split(".")
    for key in parents:
        node = node.setdefault(key, {})
    node[last] = value

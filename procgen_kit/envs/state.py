"""What wrappers learn while they are used, such as a running mean. A checkpoint holds it."""

import copy
from collections.abc import Iterator
from typing import Any

from gymnasium.wrappers.utils import RunningMeanStd

WrapperState = dict[str, Any]


def state_of(envs: Any) -> WrapperState:
    return {
        name: copy.deepcopy(vars(holder) if isinstance(holder, RunningMeanStd) else holder.state_dict())
        for name, holder in _holders(envs)
    }


def load_state(envs: Any, state: WrapperState) -> None:
    for name, holder in _holders(envs):
        if name in state and isinstance(holder, RunningMeanStd):
            vars(holder).update(copy.deepcopy(state[name]))
        elif name in state:
            holder.load_state_dict(copy.deepcopy(state[name]))


def _holders(envs: Any) -> Iterator[tuple[str, Any]]:
    """Each wrapper with a `state_dict`, and NormalizeReward's statistics, outermost first."""
    found: list[Any] = []
    while envs is not None and not getattr(envs, "is_beneath_wrappers", False):
        if hasattr(envs, "state_dict"):
            found.append(envs)
        else:
            found += [value for value in vars(envs).values() if isinstance(value, RunningMeanStd)]
        envs = vars(envs).get("env")
    return ((str(index), holder) for index, holder in enumerate(found))

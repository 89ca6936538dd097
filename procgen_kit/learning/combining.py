"""Lets one agent inherit from several, with the keys of them all, or says why that cannot work."""

import copy
import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any, get_type_hints

from procgen_kit.config.schema import most_derived
from procgen_kit.system.errors import Refused


def combined_config(configs: Sequence[type]) -> type:
    """A dataclass with the keys of all. Each default is that of the nearest class that declares one.

    Plain inheritance would let a default that the first class only inherits hide one that the second sets.
    """
    bases = most_derived(configs)
    declared: dict[str, tuple[str, Any, Any]] = {}
    for ancestor in reversed(type("Config", bases, {}).__mro__):
        fields = vars(ancestor).get("__dataclass_fields__", {})
        if not vars(ancestor).get("_is_combined"):
            hints = get_type_hints(ancestor, include_extras=True)
            for name in inspect.get_annotations(ancestor).keys() & fields.keys():
                declared[name] = (name, hints[name], copy.copy(fields[name]))
    return dataclasses.make_dataclass(
        "Config", declared.values(), bases=bases, namespace={"_is_combined": True}
    )


def check_cooperation(agent: type, root: type) -> None:
    """Refuses a class in which a method of one parent would keep that of another from ever running."""
    parents = [each for each in agent.__mro__[1:] if issubclass(each, root) and each is not root]
    for parent in parents:
        later = parents[parents.index(parent) + 1 :]
        for name in vars(parent).keys() - vars(agent).keys():
            own = _names_used(parent, name)
            if own is None or "super" in own:
                continue
            # It replaces the next method of that name, and so drops the calls that only that one makes.
            replaced = next((_names_used(each, name) for each in later if name in vars(each)), None)
            dropped = {name} | ((replaced or set()) - own)
            for other in parents:
                if issubclass(parent, other):
                    continue
                for lost in sorted(dropped):
                    if _names_used(other, lost) is not None and (lost != name or other in later):
                        raise Refused(
                            f"{_title(parent)} and {_title(other)} cannot be combined: the first's {name}() "
                            f"does not call super(), so the second's {lost}() would never run."
                        )


def _names_used(owner: type, name: str) -> set[str] | None:
    """The attributes and globals that a class's own method refers to. None if it has no such method."""
    function = vars(owner).get(name)
    code = getattr(getattr(function, "__func__", function), "__code__", None)
    return None if code is None else set(code.co_names)


def _title(agent: type) -> str:
    return f"{agent.__module__}:{agent.__name__}"

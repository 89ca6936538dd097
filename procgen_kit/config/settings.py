"""Declares the keys of a settings file as dataclass fields."""

import copy
from dataclasses import field
from typing import Any


def setting(default: Any, doc: str, *, key: str | None = None, **bounds: float) -> Any:
    """A dataclass field that is also a YAML key.

    `key` is its YAML name where that differs (`lambda`). `bounds` are `gt`, `ge`, `lt` and `le`.
    """
    metadata = {"doc": doc, "key": key, "bounds": bounds}
    if default is None or isinstance(default, bool | int | float | str):
        return field(default=default, metadata=metadata)
    return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)

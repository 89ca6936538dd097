"""Reads requirement files, and compares their pins with what is installed."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version


@dataclass
class Pins:
    versions: dict[str, str]
    loose: list[tuple[int, str]]  # lines that fix no exact version, with their numbers


def parse_pins(text: str) -> Pins:
    pins = Pins({}, [])
    for number, raw in enumerate(text.splitlines(), 1):
        line = re.split(r"(?:^|\s)(?:#|--hash)", raw)[0].strip().removesuffix("\\").strip()
        if not line or (line.startswith("-") and not re.match(r"-[er]|--editable|--requirement", line)):
            continue
        try:
            requirement = Requirement(line)
        except InvalidRequirement:
            pins.loose.append((number, line))
            continue
        exact = [
            s.version for s in requirement.specifier if s.operator in ("==", "===") and "*" not in s.version
        ]
        if exact and (requirement.marker is None or requirement.marker.evaluate()):
            pins.versions[canonicalize_name(requirement.name)] = exact[0]
        elif not exact and not re.search(r"@[0-9a-f]{40}\b|#sha256=", requirement.url or ""):
            pins.loose.append((number, line))
    return pins


def mismatches(pins: Pins, installed: Mapping[str, str]) -> list[str]:
    """A local suffix, such as torch's `+cpu`, is no mismatch."""
    have: dict[str, str] = {canonicalize_name(name): version for name, version in installed.items()}
    return [
        f"{name} is {have.get(name, 'missing')}, and pinned to {pinned}"
        for name, pinned in pins.versions.items()
        if name not in have or not _same(have[name], pinned)
    ]


def _same(first: str, second: str) -> bool:
    try:
        return Version(Version(first).public) == Version(Version(second).public)
    except ValueError:
        return first == second

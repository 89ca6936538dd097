"""Expands a sweep into its trials, and checks every one before any starts."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from procgen_kit.config.checking import RANGES
from procgen_kit.config.loader import Draft
from procgen_kit.config.schema import Experiment
from procgen_kit.runs.folder import slug
from procgen_kit.system.errors import Problem, Refused

MAX_TRIALS = 2000


@dataclass
class Trial:
    name: str  # of its folder, and the same whenever the sweep is repeated or extended
    experiment: Experiment
    values: dict[str, Any]


def expand(
    draft: Draft, games: list[str], seeds: int, samples: int | None = None
) -> tuple[list[Trial], list[str]]:
    axes = dict(_grids(draft.document.data, ""))
    if games:
        axes["config.env_config.env_name"] = games
    ranges = dict(_ranges(draft.document.data, "")) if samples else {}
    if samples and not ranges:
        raise Refused("--samples needs a range, such as --set 'config.lr={loguniform: [1e-4, 1e-2]}'.")
    grid = itertools.product(range(min(samples or 1, MAX_TRIALS + 1)), *axes.values())
    combinations = list(itertools.islice(grid, MAX_TRIALS + 1))
    if len(combinations) * seeds > MAX_TRIALS:
        raise Refused(f"This sweep has more than {MAX_TRIALS} trials. Split it.")
    trials: dict[str, Trial] = {}
    notices: dict[str, None] = {}
    problems: dict[Problem, None] = {}
    for sample, *combination in combinations:
        drawn = {key: _draw(key, *kind_and_values, sample) for key, kind_and_values in ranges.items()}
        values = drawn | dict(zip(axes, combination, strict=True))
        point = draft.with_values(values)
        point.document.overridden = draft.document.overridden  # errors point at the grid's own line
        try:
            first, said = point.check()
        except Refused as refusal:
            if not refusal.problems:
                raise
            problems.update(dict.fromkeys(refusal.problems))
            continue
        notices.update(dict.fromkeys(said))
        varied = {k: v for k, v in values.items() if k not in ("config.env_config.env_name", "config.seed")}
        for seed in range(first.config.seed or 0, (first.config.seed or 0) + seeds):
            name = "_".join(
                [slug(first.game), *([f"sample{sample}"] if samples else []), *_labels(varied), f"seed{seed}"]
            )
            trials[name] = Trial(name, point.with_values({"config.seed": seed}).check()[0], varied)
    if problems:
        raise Refused(list(problems))
    return list(trials.values()), list(notices)


def _grids(node: Any, path: str) -> Iterator[tuple[str, list[Any]]]:
    if isinstance(node, dict) and "grid_search" in node:
        if len(node) > 1 or not isinstance(node["grid_search"], list) or not node["grid_search"]:
            raise Refused(f"{path}: write a grid as {{grid_search: [first, second]}}.")
        yield path, node["grid_search"]
    elif isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _grids(child, f"{path}.{key}".lstrip("."))


def _ranges(node: Any, path: str) -> Iterator[tuple[str, tuple[str, list[Any]]]]:
    if isinstance(node, dict) and len(node) == 1 and set(node) <= set(RANGES):
        ((kind, values),) = node.items()
        kind, numbers = (
            re.sub("[_-]", "", kind),
            isinstance(values, list) and all(type(v) in (int, float) for v in values),
        )
        is_span = (
            numbers
            and len(values) == 2
            and (0 if kind == "loguniform" else -math.inf) < values[0] < values[1] < math.inf
        )
        if not (isinstance(values, list) and values if kind == "choice" else is_span):
            raise Refused(
                f"{path}: write a range as {{uniform: [low, high]}}, as {{loguniform: [low, high]}} with low "
                "above 0, or as {choice: [first, second]}."
            )
        yield path, (kind, values)
    elif isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _ranges(child, f"{path}.{key}".lstrip("."))


def _draw(key: str, kind: str, values: list[Any], sample: int) -> Any:
    """The same for one key and sample whenever it is drawn, so a sweep resumes, and can be extended."""
    from ray import tune

    rng = np.random.default_rng([sample, *key.encode()])
    if kind == "choice":
        return values[tune.choice(range(len(values))).sample(random_state=rng)]
    drawn = getattr(tune, kind)(*values).sample(random_state=rng)
    digits = 3 + max(0, round(math.log10(max(map(abs, values)) / (values[1] - values[0]))))
    return min(max(float(f"{drawn:.{digits}g}"), values[0]), values[1])


def _labels(values: dict[str, Any]) -> list[str]:
    """Readable, and distinct: a value that does not fit in a file name gets a short hash."""
    labels = []
    for key, value in values.items():
        text = value if isinstance(value, str) else json.dumps(value, sort_keys=True)
        if len(text) > 20 or slug(text) != text.replace(".", "-"):
            text = f"{slug(text)[:13]}-{hashlib.sha256(text.encode()).hexdigest()[:6]}"
        labels.append(f"{slug(key.rpartition('.')[2])}={text}")
    return labels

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
_GAME = "config.env_config.env_name"


@dataclass
class Trial:
    name: str  # of its folder, and the same whenever the sweep is repeated or extended
    experiment: Experiment
    values: dict[str, Any]
    sample: int


class Grid:
    """Games x seeds x the values of each grid x samples of the ranges."""

    def __init__(self, draft: Draft, games: list[str], seeds: int, samples: int | None = None) -> None:
        self.draft = draft
        self.games = games
        self.seeds = seeds
        self.samples = samples
        self.axes = dict(_grids(draft.document.data, ""))
        self.ranges = dict(_ranges(draft.document.data, "")) if samples else {}
        self.notices: dict[str, None] = {}
        self.skipped: dict[int, Refused] = {}  # the samples that are no valid experiment
        if samples and not self.ranges:
            raise Refused("--samples needs a range, such as --set 'config.lr={loguniform: [1e-4, 1e-2]}'.")
        self._crossed = self.axes | ({_GAME: games} if games else {})
        if math.prod(map(len, self._crossed.values())) * seeds * (samples or 1) > MAX_TRIALS:
            raise Refused(f"This sweep has more than {MAX_TRIALS} trials. Split it.")

    def trials(self) -> list[Trial]:
        """With samples that are drawn at random. It is refused if none of them is valid."""
        found = [
            trial for number in range(self.samples or 1) for trial in self.sample(number, self._drawn(number))
        ]
        if not found:
            raise self.skipped[0]
        return found

    def space(self) -> dict[str, Any]:
        """The ranges as Tune's own. A choice is by index, as its values may be lists."""
        from ray import tune

        return {
            key: tune.choice(list(range(len(values)))) if kind == "choice" else getattr(tune, kind)(*values)
            for key, (kind, values) in self.ranges.items()
        }

    def sample(self, number: int, point: dict[str, Any]) -> list[Trial]:
        """The trials at one point of `space`. None if any is invalid, and `skipped` then has the reason."""
        drawn = {key: _rounded(point[key], *self.ranges[key]) for key in self.ranges}
        trials: dict[str, Trial] = {}
        problems: dict[Problem, None] = {}
        for combination in itertools.product(*self._crossed.values()):
            values = drawn | dict(zip(self._crossed, combination, strict=True))
            draft = self.draft.with_values(values)
            draft.document.overridden = self.draft.document.overridden  # errors point at the grid's own line
            first, faults, said = draft.examine()
            problems.update(dict.fromkeys(faults))
            self.notices.update(dict.fromkeys(said))
            varied = {key: value for key, value in values.items() if key not in (_GAME, "config.seed")}
            for seed in (
                [] if faults else range(first.config.seed or 0, (first.config.seed or 0) + self.seeds)
            ):
                sample = [f"sample{number}"] if self.samples else []
                name = "_".join([slug(first.game), *sample, *_labels(varied), f"seed{seed}"])
                trials[name] = Trial(
                    name, draft.with_values({"config.seed": seed}).check()[0], varied, number
                )
        if problems:
            self.skipped[number] = Refused(list(problems))
        return [] if problems else list(trials.values())

    def _drawn(self, number: int) -> dict[str, Any]:
        """The same for one key and sample whenever it is drawn, so a sweep resumes, and can be extended."""
        domains = self.space() if self.ranges else {}
        return {
            key: each.sample(random_state=np.random.default_rng([number, *key.encode()]))
            for key, each in domains.items()
        }


def by_setting(trials: list[Trial]) -> list[list[Trial]]:
    """Those that differ only in game and seed."""
    found: dict[str, list[Trial]] = {}
    for trial in trials:
        found.setdefault(json.dumps([trial.sample, trial.values]), []).append(trial)
    return list(found.values())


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
        kind = re.sub("[_-]", "", kind)
        numbers = isinstance(values, list) and all(type(v) in (int, float) for v in values)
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


def _rounded(drawn: Any, kind: str, values: list[Any]) -> Any:
    if kind == "choice":
        return values[drawn]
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

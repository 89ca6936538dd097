"""A sweep that learns as it goes: Tune's Optuna searcher proposes settings, and its ASHA stops bad ones.

One of Tune's trials is a setting, with a run for each game and seed. A resumed search goes through its
earlier settings again. They report their stored scores, which brings both back to where they were, and each
keeps the decisions that were made about it.
"""

import json
import logging
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

from procgen_kit.cluster.grid import MAX_TRIALS, Grid, Trial, by_setting
from procgen_kit.cluster.sweep import bench_for, claimed, conclude, objective
from procgen_kit.cluster.trials import OUTCOME, Announcer, Bench
from procgen_kit.system import project
from procgen_kit.system.errors import Refused
from procgen_kit.system.files import read_json, write_json

log = logging.getLogger(__name__)
RECORD = "search.json"
RUNGS = (1, 3, 9)  # in ninths of the budget. The best third goes on from each.
RANDOM_SAMPLES = 5  # before Optuna begins to model the scores


@dataclass
class Search:
    grid: Grid
    bayes: bool
    stop_early: bool
    seed: int = 0  # of Optuna's draws

    def run(self, output: Path | None, episodes: int, ray_address: str | None) -> dict[str, Any]:
        grid = self.grid
        stops = self.stop_early
        if self.bayes and not find_spec("optuna"):
            raise Refused(f"Optuna is not installed. {project.how_to_install('search')}")
        if self.bayes and (not grid.samples or grid.axes):
            raise Refused(
                "--search bayes needs --samples N, and in place of each grid a range like {choice: [1, 2]}."
            )
        what = [grid.draft.document.data, grid.games, grid.seeds, self.bayes, self.stop_early, episodes]
        with claimed(output, grid.draft.name, what) as root:
            stored = read_json(root / RECORD) or {"of": what, "settings": []}
            if stored["of"] != what:
                raise Refused(
                    f"{root} holds another search. Only --samples may change. Choose another --output."
                )
            settings = _Settings(self, root, stored)
            log.info("Search in %s, over %d setting(s).", root, settings.count)
            # Optuna learns only from the trials that have ended, so it gets at least four rounds.
            with bench_for(
                root, episodes, -(-settings.count // 4) if self.bayes else settings.count, ray_address
            ) as bench:
                scheduler = _Halving(settings) if self.stop_early else None
                bench.run(
                    lambda config: _run_setting(config, bench, RUNGS if stops else RUNGS[-1:]),
                    Announcer(root),
                    metric="score",
                    mode="max",
                    search_alg=settings,
                    scheduler=scheduler,
                    num_samples=-1,
                    max_concurrent_trials=bench.at_once,
                    reuse_actors=True,
                )
            return settings.conclusion()


class _Halving(ASHAScheduler):
    """ASHA decides by the scores that have come in so far, and those come in another order after a resume."""

    def __init__(self, settings: "_Settings") -> None:
        super().__init__("ninths", max_t=RUNGS[-1], reduction_factor=3)
        self.settings = settings

    def on_trial_result(self, controller: Any, trial: Any, result: dict[str, Any]) -> Any:
        decision = super().on_trial_result(controller, trial, result)
        if "ninths" not in result or result["ninths"] == RUNGS[-1]:
            return decision
        return (
            self.CONTINUE
            if self.settings.goes_on(trial.trial_id, result["ninths"], decision == self.CONTINUE)
            else self.STOP
        )

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "settings"}


class _Settings(Searcher):
    """Hands Tune each valid setting with what is known of it, and keeps that in the search's record."""

    def __init__(self, search: Search, root: Path, stored: dict[str, Any]) -> None:
        super().__init__("score", "max")
        self.grid = search.grid
        self.root = root
        self.stored = stored
        self.records: list[dict[str, Any]] = stored["settings"]
        self.optuna: Any = self._optuna(search.seed) if search.bayes else None
        self.listed = [] if search.bayes else by_setting(self.grid.trials())
        self.count = max(len(self.records), self.grid.samples or 0) if search.bayes else len(self.listed)
        self.trials: list[list[Trial]] = []  # of each setting so far
        self.numbers: dict[str, int] = {}  # by Tune's id

    def suggest(self, trial_id: str) -> Any:
        while (number := len(self.trials)) < self.count:
            point = self.optuna and self.optuna.suggest(str(number))
            if number == len(self.records):
                self.records.append({"point": point, "scores": {}, "is_stopped": False})
                write_json(self.root / RECORD, self.stored)
            self.trials.append(self.grid.sample(number, point) if point else self.listed[number])
            if trials := self.trials[number]:
                self.numbers[trial_id] = number
                for trial in trials:
                    (self.root / trial.name / OUTCOME).unlink(missing_ok=True)
                experiments = [trial.experiment.to_data() for trial in trials]
                return {
                    "runs": [trial.name for trial in trials],
                    "job": json.dumps([experiments, self.records[number]]),
                }
            self.optuna.on_trial_complete(str(number))  # with no result: pruned
        return Searcher.FINISHED

    def goes_on(self, trial_id: str, ninths: int, proposed: bool) -> bool:
        """Whether a setting is promoted from this rung. Once it has been, that stands."""
        record = self.records[self.numbers[trial_id]]
        if proposed or any(int(rung) > ninths for rung in record["scores"]):
            record["promoted_from"] = max(ninths, record.get("promoted_from", 0))
            write_json(self.root / RECORD, self.stored)
        return bool(record.get("promoted_from", 0) >= ninths)

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        if "score" in result:
            self.records[self.numbers[trial_id]]["scores"][str(result["ninths"])] = result["score"]
            write_json(self.root / RECORD, self.stored)

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        number = self.numbers[trial_id]
        result = result or {}
        has_failed = error or any(
            (read_json(self.root / t.name / OUTCOME) or {}).get("error") for t in self.trials[number]
        )
        self.records[number]["is_stopped"] = not has_failed and result.get("ninths", RUNGS[-1]) < RUNGS[-1]
        self.on_trial_result(trial_id, result)
        if self.optuna:
            # Optuna ignores a failed trial, and avoids a pruned one.
            self.optuna.on_trial_complete(str(number), None if has_failed else result)

    def conclusion(self) -> dict[str, Any]:
        pairs = zip(self.trials, self.records, strict=False)
        stopped = frozenset(
            trial.name for trials, record in pairs for trial in trials if record["is_stopped"]
        )
        return conclude(
            self.root,
            [trial for each in self.trials for trial in each],
            stopped,
            len(self.trials) < self.count,
        )

    def _optuna(self, seed: int) -> Any:
        import optuna
        from ray.tune.search.optuna import OptunaSearch

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        # A resumed search must not draw its first points again.
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=RANDOM_SAMPLES, seed=seed * MAX_TRIALS + len(self.records)
        )
        space = OptunaSearch.convert_search_space(self.grid.space())
        return OptunaSearch(space, "score", "max", [record["point"] for record in self.records], sampler)


def _run_setting(config: dict[str, Any], bench: Bench, rungs: tuple[int, ...]) -> None:
    experiments, record = json.loads(config["job"])
    for ninths in rungs:
        if (score := record["scores"].get(str(ninths))) is None:
            if record["is_stopped"]:
                return
            scores = []
            for name, data in zip(config["runs"], experiments, strict=True):
                scores.append(bench.train_and_score(name, data, ninths / RUNGS[-1]))
                if scores[-1] is None:
                    return
            score = objective(scores)
        tune.report({"score": score, "ninths": ninths})

"""A round: the games, budgets and limits under which submissions are compared."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from procgen_kit.config.checking import Checker
from procgen_kit.config.games import GAMES, MAX_LEVEL
from procgen_kit.config.loader import Draft
from procgen_kit.config.reader import read_yaml
from procgen_kit.config.schema import PROCGEN
from procgen_kit.errors import Refused, suggest
from procgen_kit.project import PACKAGE
from procgen_kit.settings import setting

SHIPPED = PACKAGE / "rounds"
ROUND_VARIABLE = "PROCGEN_KIT_ROUND"


@dataclass
class Round:
    games: dict[str, float] = setting({}, "Each game with its weight, or a plain list of games.")
    distribution_mode: Literal["easy", "hard"] = setting("easy", "For training and rollout.")
    num_levels: int = setting(0, "Training levels. 0: all. Rollout uses all.", ge=0, le=MAX_LEVEL)
    timesteps_total: int = setting(8_000_000, "Game steps of training, for each game.", ge=1)
    time_total_s: float = setting(7200.0, "Seconds of training, for each game.", gt=0)
    episodes: int = setting(1000, "Rollout episodes, for each game.", ge=1, le=1_000_000)
    rollout_time_s: float = setting(1800.0, "Seconds for one game's rollout.", gt=0)
    startup_time_s: float = setting(120.0, "Added to both time limits, to start and to save.", ge=0)
    build_time_s: float = setting(3600.0, "Seconds for the image build.", gt=0)
    cpus: int = setting(8, "Cores of a container, if the engine has that many.", ge=1)
    memory_gb: float = setting(60.0, "Memory of a container, if the engine has that much.", ge=0.1)
    disk_gb: float = setting(50.0, "What training on one game may write.", gt=0)
    gpu: bool = setting(False, "Gives each container one GPU, if the engine has one.")

    name = "round"

    def conflicts(self) -> list[tuple[str, str, str]]:
        found = [("games", f"unknown game `{g}`", suggest(g, GAMES)) for g in self.games if g not in GAMES]
        if not self.games or not all(0 < weight < float("inf") for weight in self.games.values()):
            found.append(("games", "needs games with positive weights", "Write `games: {coinrun: 1}`."))
        return found

    def scoring(self) -> dict[str, Any]:
        """The keys that decide what a score means. The others are limits, which may be mended midway."""
        keys = ("games", "distribution_mode", "num_levels", "timesteps_total", "time_total_s", "episodes")
        return {key: getattr(self, key) for key in keys}

    def overrides(self, game: str) -> dict[str, Any]:
        """What it sets in a submission's experiment. The game's other options are the defaults."""
        env_config = {
            "env_name": game,
            "distribution_mode": self.distribution_mode,
            "num_levels": self.num_levels,
        }
        stop = {"timesteps_total": self.timesteps_total, "time_total_s": self.time_total_s}
        return {"config.env_config": env_config, "stop": stop}


def load_round(name: str) -> Round:
    shipped = {path.stem: path for path in sorted(SHIPPED.glob("*.yaml"))}
    path = shipped.get(name, Path(name))
    if not path.is_file():
        raise Refused(f"--round {name}: there is no such round or file. {suggest(name, shipped)}")
    checker = Checker(read_yaml(path), "round-invalid")
    given = checker.mapping(checker.document.data, ())
    games = given.get("games")
    if isinstance(games, list | dict):
        weights = games if isinstance(games, dict) else dict.fromkeys(map(str, games), 1)
        given["games"] = {game.lower(): weight for game, weight in weights.items()}
    loaded = checker.build(Round, given, ())
    checker.raise_problems()
    loaded.name = re.sub(r"[^\w-]+", "-", path.stem)
    return loaded


def apply_round(draft: Draft, environ: Mapping[str, str]) -> Draft:
    """Inside an evaluation's container, the round has the last word."""
    if ROUND_VARIABLE not in environ:
        return draft
    if (env := draft.document.data.get("env", PROCGEN)) not in (PROCGEN, "stacked_procgen_env"):
        raise Refused(f"env: a round refuses the custom env `{env}`. Use {PROCGEN}, with wrappers.")
    # Scoring during training would show the submission levels beyond the round's training levels.
    return draft.with_values({**json.loads(environ[ROUND_VARIABLE]), "config.evaluation_interval": None})

"""A round: the games, budgets and limits under which submissions are compared."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal
from zoneinfo import ZoneInfo

from procgen_kit.config.checking import Checker
from procgen_kit.config.games import GAMES, MAX_LEVEL
from procgen_kit.config.loader import Draft
from procgen_kit.config.reader import read_yaml
from procgen_kit.config.schema import PROCGEN
from procgen_kit.config.settings import setting
from procgen_kit.system.errors import Refused, suggest
from procgen_kit.system.project import PACKAGE, ROUND_VARIABLE

SHIPPED = PACKAGE / "rounds"


@dataclass
class Round:
    games: dict[str, float] = setting({}, "Each game with its weight, or a plain list of games.")
    distribution_mode: Literal["easy", "hard"] = setting(
        "easy", "The games' difficulty, in training and at rollout."
    )
    num_levels: int = setting(
        0, "The number of training levels. 0 uses all, as a rollout always does.", ge=0, le=MAX_LEVEL
    )
    timesteps_total: int = setting(8_000_000, "Game steps of training, for each game.", ge=1)
    time_total_s: float = setting(7200.0, "Seconds of training, for each game.", gt=0)
    episodes: int = setting(1000, "Rollout episodes, for each game.", ge=1, le=1_000_000)
    rollout_time_s: float = setting(1800.0, "Seconds for one game's rollout.", gt=0)
    startup_time_s: float = setting(120.0, "Added to both time limits, to start and to save.", ge=0)
    build_time_s: float = setting(3600.0, "Seconds for the image build.", gt=0)
    cpus: int = setting(8, "Cores of a container, if the engine has that many.", ge=1)
    memory_gb: float = setting(60.0, "Memory of a container, if the engine has that much.", ge=0.1)
    disk_gb: float = setting(50.0, "What training on one game may write.", gt=0)
    gpu: bool = setting(False, "Gives each container one GPU, if the machine has one.")
    opens: str | None = setting(
        None, "When a server first takes uploads, such as `2027-03-01 09:00 Europe/Paris`."
    )
    closes: str | None = setting(None, "When it stops taking them. Both need a time zone, or an offset.")

    name = "round"

    def conflicts(self) -> list[tuple[str, str, str]]:
        found = [("games", f"unknown game `{g}`", suggest(g, GAMES)) for g in self.games if g not in GAMES]
        if not self.games or not all(0 < weight < float("inf") for weight in self.games.values()):
            found.append(("games", "needs games with positive weights", "Write `games: {coinrun: 1}`."))
        times = {key: parse_time(text) for key in ("opens", "closes") if (text := getattr(self, key))}
        fix = "Write it like 2027-03-01 09:00 Europe/Paris, or 2027-03-01 09:00 +01:00."
        found += [(key, "is no date with a time and a time zone", fix) for key in times if times[key] is None]
        if (opens := times.get("opens")) and (closes := times.get("closes")) and closes <= opens:
            found.append(("closes", "is not after the round's opening", "Correct one of the times."))
        return found

    def shown(self, key: str) -> str:
        """`opens` or `closes`, in the organiser's zone and in UTC."""
        time = parse_time(getattr(self, key))
        assert time
        form = "%Y-%m-%d %H:%M:%S %Z" if time.second else "%Y-%m-%d %H:%M %Z"
        return time.strftime(form) + (f" ({time.astimezone(UTC):{form}})" if time.utcoffset() else "")

    def seconds_until(self, key: str) -> float | None:
        time = parse_time(getattr(self, key) or "")
        return (time - datetime.now(UTC)).total_seconds() if time else None

    def has_closed(self) -> bool:
        return (self.seconds_until("closes") or 0) < 0

    def closed_reason(self) -> str | None:
        """Why no upload is taken now, if none is."""
        if (self.seconds_until("opens") or 0) > 0:
            return f"The round opens at {self.shown('opens')}."
        if self.has_closed():
            return f"The round closed at {self.shown('closes')}."
        return None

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


def parse_time(text: str) -> datetime | None:
    """A date and a time of day, then an offset or a zone's name."""
    found = re.fullmatch(
        r"(\d{4}-\d\d-\d\d)[ T]+(\d?\d(?::\d\d){1,2}) *(?:(?:UTC|GMT)?([+-][\d:]+)|([A-Z][\w/+-]*))",
        text.strip(),
    )
    if found is None:
        return None
    day, clock, offset, zone = found.groups()
    try:
        clock = clock.zfill(5 if clock.count(":") == 1 else 8)
        time = datetime.fromisoformat(f"{day} {clock}{re.sub(r'^(.)(.)(?=:|$)', _padded, offset or '')}")
        return time if offset else time.replace(tzinfo=UTC if zone in ("Z", "UTC") else ZoneInfo(zone))
    except (ValueError, LookupError, OSError):
        return None


def _padded(hour: re.Match[str]) -> str:
    return f"{hour[1]}0{hour[2]}"


def load_round(name: str) -> Round:
    shipped = {path.stem: path for path in sorted(SHIPPED.glob("*.yaml"))}
    path = shipped.get(name.lower(), Path(os.path.expanduser(name)))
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
    # Scoring during training would show levels beyond the round's own, and a logger has no network here.
    return draft.with_values(
        {**json.loads(environ[ROUND_VARIABLE]), "config.evaluation_interval": None, "config.loggers": []}
    )

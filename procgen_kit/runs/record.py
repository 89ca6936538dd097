"""run.json: a run's experiment as it was asked for and as it was resolved, and its code."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.version import Version

from procgen_kit import __version__
from procgen_kit.config.schema import Experiment, settings_of
from procgen_kit.runs.migrations import migrated
from procgen_kit.system.files import read_json, write_atomic, write_json

RECORD = "run.json"
EXPERIMENT = "experiment.yaml"
OUTSIDE = "outside"  # the `run` of a policy that the kit has only scored
_LAST_UNNAMED_RELEASE = "1.2.0"


@dataclass
class Record:
    asked: dict[str, Any]
    resolved: dict[str, Any]
    code: list[dict[str, Any]]  # each version that it has had
    release: str  # of the kit that began it, whose defaults it keeps

    @classmethod
    def read(cls, run: Path) -> "Record | None":
        """With today's keys. None if it is missing or damaged. No code is imported."""
        content: Any = read_json(run / RECORD)
        try:
            asked = migrated(content["asked"])
            resolved = migrated(content["resolved"])
            for body in (*asked.values(), *resolved.values()):
                if not settings_of(body).keys() >= {"env", "stop.timesteps_total", "config.seed"}:
                    return None
            release = str(Version(content.get("release", _LAST_UNNAMED_RELEASE)))
            code = [
                {"commit": each["commit"], "from_step": int(each["from_step"]), "files": dict(each["files"])}
                for each in content.get("code", [])
            ]
        except (LookupError, TypeError, ValueError, AttributeError):
            return None
        return cls(asked, resolved, code, release)


def write_record(run: Path, asked: Experiment, resolved: Experiment, code: list[dict[str, Any]]) -> None:
    earlier = Record.read(run)
    release = earlier.release if earlier else __version__
    content = {"release": release, "asked": asked.to_data(), "resolved": resolved.to_data(), "code": code}
    write_json(run / RECORD, content)
    write_atomic(run / EXPERIMENT, resolved.to_yaml())

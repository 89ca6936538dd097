"""The final ranking: each team's best submission, played again on new secret levels."""

import logging
from collections.abc import Callable

from procgen_kit.competition.evaluate import RECORD
from procgen_kit.server.job import evaluate_stored
from procgen_kit.server.store import Row, Store
from procgen_kit.system.errors import Refused
from procgen_kit.system.files import read_json
from procgen_kit.system.locks import locked

log = logging.getLogger(__name__)


def ranking(store: Store) -> list[Row] | None:
    """None unless a published one still holds. A submission that failed on the new levels has no rank."""
    if (rows := store.setting("final")) is None or why_withheld(store):
        return None
    best = {row["id"] for row in store.leaderboard()}
    shown = enumerate((row for row in rows if row["id"] in best), 1)
    return [{"rank": None if row["score"] is None else rank, **row} for rank, row in shown]


def failure_of(store: Store, submission: int) -> dict[str, str]:
    """The `phase` in which a submission failed in the final, and the `reason`. They are for its team only."""
    record = read_json(store.root / "final" / str(submission) / RECORD) or {}
    return {
        key: record[key].encode(errors="replace").decode() for key in ("phase", "reason") if key in record
    }


def why_withheld(store: Store) -> str | None:
    if (rows := store.setting("final")) is None:
        return None
    if (round_ := store.round()) and round_.closes and not round_.has_closed():
        return "the round has not closed"
    missing = {row["id"] for row in store.leaderboard()} - {row["id"] for row in rows}
    return "a team's best submission has changed since it was played" if missing else None


def publish(store: Store, echo: Callable[[str], None]) -> list[Row]:
    """Plays each team's best submission on new secret levels, then publishes the ranking."""
    round_ = store.round()
    best = store.leaderboard()
    if not (round_ and best):
        raise Refused(f"{store.root} has no scored submission to rank. Check --data.")
    if round_.closes and not round_.has_closed():
        raise Refused(
            f"The round is open until {round_.shown('closes')}, and teams could tune to a final ranking. "
            "Wait for that, or restart the server with an earlier `closes`."
        )
    if store.queue() or not round_.closes:
        log.warning("Submissions may still come or are under way. Repeat this command to take them in.")
    with locked(store.root / "final", "Another `admin final` is under way: wait for it."):
        seed = store.seed("final/seed")
        rows = []
        for row in best:
            echo(f"==== {row['team']}: submission {row['id']}\n")
            output = store.root / "final" / str(row["id"])
            weights = store.evaluation(row["id"])
            result = evaluate_stored(store, row["id"], round_, seed, output, echo=echo, weights=weights)
            games = {
                name: {k: v for k, v in game.items() if k != "returns"}
                for name, game in result["games"].items()
            }
            about = {key: row[key] for key in ("id", "team", "name")}
            rows.append(
                {**about, **{key: result[key] for key in ("status", "score", "ci95")}, "games": games}
            )
        rows.sort(key=lambda row: (row["score"] is None, -(row["score"] or 0), row["id"]))
        store.set_setting("final", rows)
    return ranking(store) or []

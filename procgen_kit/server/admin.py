"""The organiser's export and final ranking. Both work beside a running server."""

import logging
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from procgen_kit.report.tables import as_csv
from procgen_kit.server.job import evaluate_stored
from procgen_kit.server.store import Row, Store
from procgen_kit.system.errors import Refused
from procgen_kit.system.files import check_writable, locked, write_atomic

log = logging.getLogger(__name__)


def export(store: Store, path: Path) -> int:
    """A row for each submission, and for each team that has none. Returns how many rows there are."""
    check_writable(path, "export")
    round_ = store.round()
    games = list(round_.games) if round_ else []
    ranks, finals = (
        {row["id"]: row for row in rows} for rows in (store.leaderboard(), store.final_ranking() or [])
    )

    def scores(result: dict[str, Any], prefix: str) -> dict[str, Any]:
        low, high = result.get("ci95") or (None, None)
        cells = {"score": result.get("score"), "ci95_low": low, "ci95_high": high}
        for game in games:
            played = result.get("games", {}).get(game, {})
            cells |= {
                f"{game}_return": played.get("mean_return"),
                f"{game}_score": played.get("normalized_score"),
            }
        return {prefix + key: value for key, value in cells.items()}

    def cells(row: Row) -> dict[str, Any]:
        result, final = row.get("result", {}), finals.get(row.get("id"), {})
        return {
            **{
                key: row.get(key)
                for key in ("team", "id", "name", "description", "status", "debug", "hidden")
            },
            "sent": "created" in row and f"{datetime.fromtimestamp(row['created'], UTC):%Y-%m-%dT%H:%M:%SZ}",
            "failed_in": result.get("phase"),
            "rank": ranks.get(row.get("id"), {}).get("rank"),
            **scores({} if row.get("debug") else result, ""),
            "final_rank": final.get("rank"),
            **scores(final, "final_"),
        }

    rows = []
    for team in store.teams():
        sent = (store.submission(each) or {} for each in store.ids_of(team))
        rows += [cells(row) for row in sent] or [cells({"team": team}) | {"sent": None}]
    write_atomic(path, as_csv([list(cells({})), *(list(row.values()) for row in rows)]))
    return len(rows)


def final(store: Store, echo: Callable[[str], None]) -> list[Row]:
    """Plays each team's best submission on new secret levels, then publishes the ranking."""
    round_, best = store.round(), store.leaderboard()
    if not (round_ and best):
        raise Refused(f"{store.root} has no scored submission to rank. Check --data.")
    if store.queue() or not round_.closed_reason():
        log.warning("Submissions may still come or are under way. Repeat this command to take them in.")
    with locked(store.root / "final", "Another `admin final` is under way: wait for it."):
        seed, rows = store.seed("final/seed"), []
        for row in best:
            echo(f"==== {row['team']}: submission {row['id']}\n")
            output, weights = store.root / "final" / str(row["id"]), store.evaluation(row["id"])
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
    return store.final_ranking() or []

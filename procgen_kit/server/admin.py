"""The organiser's export of all results. It works beside a running server."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from procgen_kit.reporting.tables import as_csv
from procgen_kit.server import final
from procgen_kit.server.store import Row, Store
from procgen_kit.system.files import check_writable, write_for_user


def export(store: Store, path: Path) -> int:
    """A row for each submission, and for each team that has none. Returns how many rows there are."""
    check_writable(path, "export")
    round_ = store.round()
    games = list(round_.games) if round_ else []
    ranks, finals = (
        {row["id"]: row for row in rows} for rows in (store.leaderboard(), final.ranking(store) or [])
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
        result = row.get("result", {})
        last = finals.get(row.get("id"), {})
        return {
            **{
                key: row.get(key)
                for key in ("team", "id", "name", "description", "status", "debug", "hidden")
            },
            "sent": "created" in row and f"{datetime.fromtimestamp(row['created'], UTC):%Y-%m-%dT%H:%M:%SZ}",
            "failed_in": result.get("phase"),
            "rank": ranks.get(row.get("id"), {}).get("rank"),
            **scores({} if row.get("debug") else result, ""),
            "final_rank": last.get("rank"),
            **scores(last, "final_"),
        }

    rows = []
    for team in store.teams():
        sent = (store.submission(each) or {} for each in store.ids_of(team))
        rows += [cells(row) for row in sent] or [cells({"team": team}) | {"sent": None}]
    write_for_user(path, as_csv([list(cells({})), *(list(row.values()) for row in rows)]))
    return len(rows)

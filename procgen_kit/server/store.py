"""The server's data folder: teams, submissions and the queue in SQLite, and each submission's files."""

import hashlib
import json
import secrets
import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from procgen_kit.competition.rounds import Round
from procgen_kit.competition.submit import checked_name
from procgen_kit.server.schema import MIGRATIONS
from procgen_kit.system.errors import Refused, suggest
from procgen_kit.system.files import sync, write_atomic

Row = dict[str, Any]
DAY_SECONDS = 86_400
_WAITING = "status IN ('queued', 'running')"
_RANKED = "status = 'scored' AND NOT debug AND NOT hidden"
# Teams take turns: a job comes a turn after its team's last waiting one, and in no turn that is over.
_NEXT_TURN = f"""max(
    coalesce((SELECT max(turn) + 1 FROM submissions WHERE {_WAITING} AND team = :team), 0),
    coalesce((SELECT min(turn) FROM submissions WHERE {_WAITING} AND status = 'queued'), 0)
)"""
_QUEUE_AGAIN = f"""
    UPDATE submissions SET status = 'queued', starts = 0, result = '{{}}', turn = {_NEXT_TURN} WHERE id = :id
"""


class BadToken(Refused):
    def __init__(self) -> None:
        super().__init__(
            "The token is missing, wrong or revoked. Set PROCGEN_KIT_TOKEN to your team's token."
        )


class OverQuota(Refused):
    pass


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self._writing() as db:
                (version,) = db.execute("PRAGMA user_version").fetchone()
                if version > len(MIGRATIONS):
                    raise Refused(
                        f"{root} has schema version {version}, and this kit reads up to "
                        f"{len(MIGRATIONS)}. Update procgen-kit."
                    )
                for statement in ";".join(MIGRATIONS[version:]).split(";"):
                    db.execute(statement)
                db.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
        except (OSError, sqlite3.DatabaseError) as error:
            raise Refused(f"Cannot use {root}: {error}. Restore it, or choose another --data.") from None

    def folder(self, submission: int) -> Path:
        return self.root / "submissions" / str(submission)

    def archive(self, submission: int) -> Path:
        return self.folder(submission) / "code.tar.gz"

    def evaluation(self, submission: int) -> Path:
        return self.folder(submission) / "evaluation"

    def seed(self, name: str = "seed") -> int:
        """The secret from which rollouts' levels come. It is drawn on first use."""
        path = self.root / name
        if not path.exists():
            write_atomic(path, f"{secrets.randbits(128)}\n")
            path.chmod(0o600)
        if not (text := path.read_text(errors="replace").strip()).isdecimal():
            raise Refused(f"{path} must hold one whole number. Restore it.")
        return int(text)

    def setting(self, key: str) -> Any:
        rows = self._read("SELECT value FROM settings WHERE key = ?", key)
        return json.loads(rows[0]["value"]) if rows else None

    def set_setting(self, key: str, value: Any) -> None:
        self._write("INSERT OR REPLACE INTO settings VALUES (?, ?)", key, json.dumps(value))

    def round(self) -> Round | None:
        """The one that the server last ran."""
        if (stored := self.setting("round")) is None:
            return None
        round_ = Round(**stored["keys"])
        round_.name = stored["name"]
        return round_

    def teams(self) -> list[str]:
        return [row["name"] for row in self._read("SELECT name FROM teams ORDER BY name")]

    def known_team(self, name: str) -> str | None:
        return next((row["name"] for row in self._read("SELECT name FROM teams WHERE name = ?", name)), None)

    def add_token(self, team: str) -> str:
        team = checked_name(team, "team")
        token = f"pk_{secrets.token_urlsafe(32)}"
        added = self._write(
            "INSERT INTO teams VALUES (?, ?) ON CONFLICT (name) "
            "DO UPDATE SET token_hash = excluded.token_hash WHERE token_hash IS NULL",
            team,
            _hashed(token),
        )
        if not added:
            raise Refused(f"The team {team} has a token. To replace it, run `token revoke` first.")
        return token

    def revoke_token(self, team: str) -> None:
        if not self._write("UPDATE teams SET token_hash = NULL WHERE name = ?", checked_name(team, "team")):
            teams = self.teams()
            fix = suggest(team, teams) if teams else "It has no teams: check --data."
            raise Refused(f"{self.root} has no team {team}. {fix}")

    def team_of(self, token: str) -> str | None:
        rows = self._read("SELECT name FROM teams WHERE token_hash = ?", _hashed(token))
        return rows[0]["name"] if rows else None

    def check_quota(self, team: str, per_day: int) -> None:
        query = "SELECT created FROM submissions WHERE team = ? AND created > ? ORDER BY created DESC"
        today = self._read(query, team, time.time() - DAY_SECONDS)
        if len(today) >= per_day:
            hours = (today[per_day - 1]["created"] + DAY_SECONDS - time.time()) / 3600
            raise OverQuota(f"The limit is {per_day} submissions in 24 hours. Try again in {hours:.1f} h.")

    def accept(self, upload: Path, per_day: int, token: str, **fields: Any) -> tuple[int, bool]:
        """Queues an upload, durably. Returns its id, and whether this team had sent the tree before."""
        sync(upload)
        folder = None
        try:
            with self._writing() as db:
                if (team := self.team_of(token)) is None:  # it was revoked while the upload arrived
                    raise BadToken
                fields |= {"team": team, "created": time.time()}
                query = "SELECT id, result FROM submissions WHERE team = :team AND digest = :digest"
                if known := db.execute(query, fields).fetchone():
                    if json.loads(known["result"]).get("phase") == "server":  # no fault of the team's
                        db.execute(_QUEUE_AGAIN, {"id": known["id"], "team": team})
                    return known["id"], True
                self.check_quota(team, per_day)
                submission = db.execute(
                    "INSERT INTO submissions (team, name, description, digest, debug, created, turn) "
                    f"VALUES (:team, :name, :description, :digest, :debug, :created, {_NEXT_TURN})",
                    fields,
                ).lastrowid
                assert submission
                folder = self.folder(submission)
                folder.mkdir(parents=True, exist_ok=True)
                upload.replace(self.archive(submission))
                for each in (folder, folder.parent, self.root):
                    sync(each)
        except (OSError, sqlite3.Error):
            with closing(self.connect()) as db:  # under the lock, as another upload may get the same id
                db.execute("BEGIN IMMEDIATE")
                if folder and not self.submission(int(folder.name)):
                    shutil.rmtree(folder, ignore_errors=True)
            raise
        return submission, False

    def queue(self, limit: int = -1) -> list[int]:
        """The running submissions, then the queued ones in their order."""
        query = f"SELECT id FROM submissions WHERE {_WAITING} ORDER BY status DESC, turn, id LIMIT ?"
        return self._ids(query, limit)

    def status(self, submission: int) -> str:
        return str(self._read("SELECT status FROM submissions WHERE id = ?", submission)[0]["status"])

    def begin(self, submission: int) -> int:
        """How often it has now been started, or 0 if it is no longer queued."""
        change = "status = 'running', starts = starts + 1, untidy = 1"
        if not self._write(f"UPDATE submissions SET {change} WHERE id = ? AND status = 'queued'", submission):
            return 0
        return int(self._read("SELECT starts FROM submissions WHERE id = ?", submission)[0]["starts"])

    def put_back(self, submission: int, counts: bool = False) -> None:
        """Queues a running job again. Unless it `counts`, the job is not blamed for this start."""
        change = "status = 'queued', starts = starts - ?"
        self._write(
            f"UPDATE submissions SET {change} WHERE id = ? AND status = 'running'", not counts, submission
        )

    def requeue_running(self) -> None:
        self._write(f"UPDATE submissions SET status = 'queued' WHERE {_WAITING} AND status = 'running'")

    def retry(self, submission: int) -> None:
        with self._writing() as db:
            row = self._existing(submission)
            if row["status"] != "failed":
                raise Refused(
                    f"Submission {submission} is {row['status']}. Only a failed one can be retried."
                )
            db.execute(_QUEUE_AGAIN, {"id": submission, "team": row["team"]})

    def cancel(self, submission: int) -> None:
        result = {
            "status": "failed",
            "phase": "cancelled",
            "reason": "The organisers cancelled this evaluation.",
        }
        if not self.finish(submission, result):
            status = self._existing(submission)["status"]
            raise Refused(
                f"Submission {submission} has {status} already. `admin hide` takes it off the pages."
            )

    def hide(self, submission: int, hidden: bool) -> None:
        self._existing(submission)
        self._write("UPDATE submissions SET hidden = ? WHERE id = ?", hidden, submission)

    def untidy(self) -> list[int]:
        return self._ids(f"SELECT id FROM submissions WHERE untidy AND NOT {_WAITING}")

    def note_tidied(self, submission: int) -> None:
        self._write("UPDATE submissions SET untidy = 0 WHERE id = ?", submission)

    def enter_phase(self, submission: int, phase: str, game: str | None) -> None:
        self._write("INSERT INTO phases VALUES (?, ?, ?, ?)", submission, phase, game, time.time())

    def finish(self, submission: int, result: dict[str, Any]) -> bool:
        """False if it has ended already, as a cancelled one has."""
        query = f"UPDATE submissions SET status = ?, score = ?, result = ? WHERE id = ? AND {_WAITING}"
        return bool(self._write(query, result["status"], result.get("score"), json.dumps(result), submission))

    def submission(self, submission: int) -> Row | None:
        rows = self._read("SELECT * FROM submissions WHERE id = ?", submission)
        return {**rows[0], "result": json.loads(rows[0]["result"])} if rows else None

    def phases(self, submission: int) -> list[Row]:
        query = "SELECT phase, game, started FROM phases WHERE submission = ? ORDER BY rowid"
        return self._read(query, submission)

    def leaderboard(self, limit: int = -1, skip: int = 0) -> list[Row]:
        """Each team's best score, the earlier first in a tie. It reads one index entry for each team."""
        query = f"""
            SELECT id, team, name, score, json_extract(result, '$.ci95') AS ci95
            FROM submissions WHERE id IN (
                SELECT id FROM teams CROSS JOIN submissions AS s ON s.id = (
                    SELECT id FROM submissions WHERE team = teams.name AND {_RANKED}
                    ORDER BY score DESC, id LIMIT 1
                )
                ORDER BY score DESC, id LIMIT ? OFFSET ?
            )
            ORDER BY score DESC, id
        """
        rows = enumerate(self._read(query, limit, skip), skip + 1)
        return [{"rank": rank, **row, "ci95": json.loads(row["ci95"] or "null")} for rank, row in rows]

    def ranked_teams(self) -> int:
        scored = f"SELECT 1 FROM submissions INDEXED BY best WHERE team = teams.name AND {_RANKED}"
        return self._ids(f"SELECT count(*) FROM teams WHERE EXISTS ({scored})")[0]

    def ranked_of(self, team: str) -> list[int]:
        """A team's submissions that count, the best first."""
        return self._ids(
            f"SELECT id FROM submissions WHERE team = ? AND {_RANKED} ORDER BY score DESC, id", team
        )

    def newest(
        self, limit: int, skip: int = 0, team: str | None = None, with_hidden: bool = False
    ) -> list[Row]:
        query = "SELECT id, team, name, status, score, debug, hidden, created"
        query += ", json_extract(result, '$.phase') AS phase"
        where, values = _listed(team, with_hidden)
        return self._read(
            f"{query} FROM submissions {where} ORDER BY id DESC LIMIT ? OFFSET ?", *values, limit, skip
        )

    def count(self, team: str | None = None, with_hidden: bool = False) -> int:
        where, values = _listed(team, with_hidden)
        return self._ids(f"SELECT count(*) FROM submissions {where}", *values)[0]

    def ids_of(self, team: str) -> list[int]:
        return self._ids("SELECT id FROM submissions WHERE team = ? ORDER BY id", team)

    def _existing(self, submission: int) -> Row:
        if (row := self.submission(submission)) is None:
            raise Refused(f"{self.root} has no submission {submission}. Check the id and --data.")
        return row

    def _ids(self, query: str, *values: Any) -> list[int]:
        with closing(self.connect()) as db:
            db.row_factory = None
            return [first for (first,) in db.execute(query, values)]

    def connect(self) -> sqlite3.Connection:
        db = sqlite3.connect(self.root / "server.db", timeout=60, isolation_level=None)
        db.row_factory = sqlite3.Row
        return db

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        with closing(self.connect()) as db:
            db.execute("PRAGMA journal_mode = WAL")
            db.execute("PRAGMA synchronous = FULL")
            db.execute("BEGIN IMMEDIATE")
            with db:
                yield db

    def _write(self, statement: str, *values: Any) -> int:
        with self._writing() as db:
            return db.execute(statement, values).rowcount

    def _read(self, query: str, *values: Any) -> list[Row]:
        with closing(self.connect()) as db:
            return [dict(row) for row in db.execute(query, values)]


def _listed(team: str | None, with_hidden: bool) -> tuple[str, list[str]]:
    where = "WHERE hidden IN (0, 1)" if with_hidden else "WHERE hidden = 0"
    return (f"{where} AND team = ?", [team]) if team else (where, [])


def _hashed(token: str) -> str:
    """A token is 256 random bits, so a fast hash hides it well enough."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()

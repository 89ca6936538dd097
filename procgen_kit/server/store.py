"""The server's data folder: teams, submissions and the queue in SQLite, and each submission's files."""

import hashlib
import json
import secrets
import sqlite3
import time
import unicodedata
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from procgen_kit.errors import Refused, suggest
from procgen_kit.files import sync, write_atomic

Row = dict[str, Any]
DAY_SECONDS = 86_400
# Entry N takes a database from schema version N to N + 1. A released entry never changes.
MIGRATIONS = [
    """
    CREATE TABLE teams (name TEXT PRIMARY KEY COLLATE NOCASE, token_hash TEXT UNIQUE);
    CREATE TABLE settings (key TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE submissions (
        id INTEGER PRIMARY KEY,
        team TEXT NOT NULL COLLATE NOCASE REFERENCES teams,
        name TEXT NOT NULL,
        description TEXT NOT NULL,
        digest TEXT NOT NULL,
        debug INTEGER NOT NULL,
        created REAL NOT NULL,
        status TEXT NOT NULL DEFAULT 'queued',
        starts INTEGER NOT NULL DEFAULT 0,
        score REAL,
        result TEXT NOT NULL DEFAULT '{}',
        UNIQUE (team, digest)
    );
    CREATE TABLE phases (
        submission INTEGER NOT NULL REFERENCES submissions,
        phase TEXT NOT NULL,
        game TEXT,
        started REAL NOT NULL
    );
    CREATE INDEX best ON submissions (team, score DESC, id) WHERE status = 'scored' AND NOT debug;
    CREATE INDEX queue ON submissions (id) WHERE status IN ('queued', 'running');
    CREATE INDEX recent ON submissions (team, created);
    CREATE INDEX history ON phases (submission)
    """
]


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

    def seed(self) -> int:
        """The secret from which every rollout's levels come. It is drawn on first use."""
        path = self.root / "seed"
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

    def add_token(self, team: str) -> str:
        team = _team_name(team)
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
        if not self._write("UPDATE teams SET token_hash = NULL WHERE name = ?", _team_name(team)):
            teams = [row["name"] for row in self._read("SELECT name FROM teams")]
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

    def accept(self, upload: Path, per_day: int, **fields: Any) -> tuple[int, bool]:
        """Queues an upload, durably. Returns its id, and whether this team had sent the tree before."""
        sync(upload)
        with self._writing() as db:
            query = "SELECT id, result FROM submissions WHERE team = :team AND digest = :digest"
            if known := db.execute(query, fields).fetchone():
                if json.loads(known["result"]).get("phase") == "server":  # no fault of the team's
                    again = "UPDATE submissions SET status = 'queued', starts = 0, result = '{}' WHERE id = ?"
                    db.execute(again, (known["id"],))
                return known["id"], True
            self.check_quota(fields["team"], per_day)
            (submission,) = db.execute(
                "INSERT INTO submissions (team, name, description, digest, debug, created) "
                "VALUES (:team, :name, :description, :digest, :debug, :created) RETURNING id",
                {**fields, "created": time.time()},
            ).fetchone()
            folder = self.folder(submission)
            folder.mkdir(parents=True, exist_ok=True)
            upload.replace(self.archive(submission))
            for each in (folder, folder.parent, self.root):
                sync(each)
            return submission, False

    def next_job(self) -> Row | None:
        """The oldest unfinished submission, which is the interrupted one if there is one."""
        rows = self._read(
            "SELECT * FROM submissions WHERE status IN ('queued', 'running') ORDER BY id LIMIT 1"
        )
        return rows[0] if rows else None

    def set_status(self, submission: int, status: str, starts: int) -> None:
        self._write("UPDATE submissions SET status = ?, starts = ? WHERE id = ?", status, starts, submission)

    def enter_phase(self, submission: int, phase: str, game: str | None) -> None:
        self._write("INSERT INTO phases VALUES (?, ?, ?, ?)", submission, phase, game, time.time())

    def finish(self, submission: int, result: dict[str, Any]) -> None:
        query = "UPDATE submissions SET status = ?, score = ?, result = ? WHERE id = ?"
        self._write(query, result["status"], result.get("score"), json.dumps(result), submission)

    def submission(self, submission: int) -> Row | None:
        rows = self._read("SELECT * FROM submissions WHERE id = ?", submission)
        return {**rows[0], "result": json.loads(rows[0]["result"])} if rows else None

    def phases(self, submission: int) -> list[Row]:
        query = "SELECT phase, game, started FROM phases WHERE submission = ? ORDER BY rowid"
        return self._read(query, submission)

    def ahead_of(self, submission: int) -> int:
        query = "SELECT count(*) AS n FROM submissions WHERE status IN ('queued', 'running') AND id < ?"
        return int(self._read(query, submission)[0]["n"])

    def leaderboard(self) -> list[Row]:
        """Each team's best score, the earlier first in a tie. It reads one index entry for each team."""
        rows = self._read("""
            SELECT id, team, s.name, score, json_extract(result, '$.ci95') AS ci95
            FROM teams CROSS JOIN submissions AS s ON s.id = (
                SELECT id FROM submissions WHERE team = teams.name AND status = 'scored' AND NOT debug
                ORDER BY score DESC, id LIMIT 1
            )
            ORDER BY score DESC, id
        """)
        return [{"rank": rank, **row, "ci95": json.loads(row["ci95"])} for rank, row in enumerate(rows, 1)]

    def newest(self, count: int) -> list[Row]:
        query = "SELECT id, team, name, status, score, debug FROM submissions ORDER BY id DESC LIMIT ?"
        return self._read(query, count)

    def _connect(self) -> sqlite3.Connection:
        db = sqlite3.connect(self.root / "server.db", timeout=60, isolation_level=None)
        db.row_factory = sqlite3.Row
        return db

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        with closing(self._connect()) as db:
            db.execute("PRAGMA journal_mode = WAL")
            db.execute("PRAGMA synchronous = FULL")
            db.execute("BEGIN IMMEDIATE")
            with db:
                yield db

    def _write(self, statement: str, *values: Any) -> int:
        with self._writing() as db:
            return db.execute(statement, values).rowcount

    def _read(self, query: str, *values: Any) -> list[Row]:
        with closing(self._connect()) as db:
            return [dict(row) for row in db.execute(query, values)]


def _hashed(token: str) -> str:
    """A token is 256 random bits, so a fast hash hides it well enough."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def _team_name(text: str) -> str:
    name = unicodedata.normalize("NFC", " ".join(text.split()))
    if not 1 <= len(name) <= 64 or not name.isprintable():
        raise Refused(f"{text!a} cannot name a team. Use 1 to 64 printable characters.")
    return name

"""The database's tables. Entry N takes it from schema version N to N + 1, and never changes once released."""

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
    """,
    # `turn` orders the queue. `untidy` marks a job whose containers and checkpoints are still to be
    # cleared. It starts at 0 for what an earlier release stored, so that opening a folder deletes nothing.
    """
    ALTER TABLE submissions ADD COLUMN hidden INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE submissions ADD COLUMN turn INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE submissions ADD COLUMN untidy INTEGER NOT NULL DEFAULT 0;
    UPDATE submissions SET turn = (
        SELECT count(*) FROM submissions AS earlier
        WHERE earlier.team = submissions.team AND earlier.id < submissions.id
            AND earlier.status IN ('queued', 'running')
    ) WHERE status IN ('queued', 'running');
    DROP INDEX best;
    DROP INDEX queue;
    CREATE INDEX best ON submissions (team, score DESC, id)
        WHERE status = 'scored' AND NOT debug AND NOT hidden;
    CREATE INDEX queue ON submissions (status DESC, turn, id) WHERE status IN ('queued', 'running');
    CREATE INDEX listed ON submissions (hidden, id);
    CREATE INDEX listed_by_team ON submissions (team, hidden, id);
    CREATE INDEX to_tidy ON submissions (id) WHERE untidy
    """,
]

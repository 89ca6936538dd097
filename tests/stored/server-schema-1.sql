BEGIN TRANSACTION;
CREATE TABLE phases (
        submission INTEGER NOT NULL REFERENCES submissions,
        phase TEXT NOT NULL,
        game TEXT,
        started REAL NOT NULL
    );
INSERT INTO "phases" VALUES(1,'rollout','maze',1.79828092889393019674e+09);
CREATE TABLE settings (key TEXT PRIMARY KEY, value TEXT NOT NULL);
INSERT INTO "settings" VALUES('round','{"name": "round", "keys": {"games": {"maze": 1}, "distribution_mode": "easy", "num_levels": 0, "timesteps_total": 8000000, "time_total_s": 7200.0, "episodes": 2, "rollout_time_s": 1800.0, "startup_time_s": 120.0, "build_time_s": 3600.0, "cpus": 8, "memory_gb": 60.0, "disk_gb": 50.0, "gpu": false}}');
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
INSERT INTO "submissions" VALUES(1,'first','v','<script>alert(1)</script><b>''";--','0',0,1.79828092888805079457e+09,'scored',0,0.0,'{"status": "scored", "score": 0.0, "ci95": [-12.7, 12.7], "games": {"maze": {"game": "maze", "episodes": 2, "mean_return": 5.0, "ci95": [-58.5, 68.5], "normalized_score": 0.0, "returns": [0.0, 10.0], "play_seconds": 1.0}}}');
INSERT INTO "submissions" VALUES(2,'Zweite Gruppe','v','<script>alert(1)</script><b>''";--','1',0,1.79828092889802551267e+09,'failed',0,NULL,'{"status": "failed", "phase": "train", "game": "maze", "reason": "It ended with exit status 1"}');
INSERT INTO "submissions" VALUES(3,'first','v','<script>alert(1)</script><b>''";--','2',0,1.79828092890432071678e+09,'queued',0,NULL,'{"status": "queued"}');
CREATE TABLE teams (name TEXT PRIMARY KEY COLLATE NOCASE, token_hash TEXT UNIQUE);
INSERT INTO "teams" VALUES('first','806cbfc3cda3b9b1a2e7c1ee7888cb6cf7c4ef35ab29674b13ab1e0db933147c');
INSERT INTO "teams" VALUES('Zweite Gruppe','3fe6fb739c35a6cb8dec7ec916840be3e95827613ad508fde66f7081087cc0b9');
CREATE INDEX best ON submissions (team, score DESC, id) WHERE status = 'scored' AND NOT debug;
CREATE INDEX queue ON submissions (id) WHERE status IN ('queued', 'running');
CREATE INDEX recent ON submissions (team, created);
CREATE INDEX history ON phases (submission)
    ;
COMMIT;
PRAGMA user_version = 1;

"""A real server on loopback, under 50 simultaneous uploads and with a long history."""

import io
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import requests

from benchmarks.harness import ROOT, print_ratio
from procgen_kit.competition.tree import Tree
from procgen_kit.server.store import Store

UPLOADS, SUBMISSIONS_PER_TEAM = 50, 20


@contextmanager
def serving(store: Store) -> Iterator[str]:
    """It is given no engine, so that nothing leaves the queue."""
    command = [sys.executable, "-m", "procgen_kit", "serve", "--data", str(store.root), "--port", "0"]
    env = {"DOCKER_HOST": f"unix://{store.root}/none"}
    with subprocess.Popen(command, cwd=ROOT, env=env, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(
                found[0] for line in server.stderr or () if (found := re.search(r"http://127\S+", line))
            )
        finally:
            server.kill()


def uploads(store: Store) -> None:
    tokens, tree, archive = (
        [store.add_token(f"team {n}") for n in range(UPLOADS)],
        Tree.of_checkout(ROOT),
        io.BytesIO(),
    )
    tree.write_archive(tree.sent(), archive, compressed=True)
    content = archive.getvalue()
    with serving(store) as url, ThreadPoolExecutor(UPLOADS) as pool:

        def send(token: str) -> int:
            headers = {"Authorization": f"Bearer {token}"}
            return int(
                requests.post(f"{url}/api/submissions", content, headers=headers, timeout=300).json()["id"]
            )

        started = time.monotonic()
        ids = set(pool.map(send, tokens))
        seconds = time.monotonic() - started
    kept = sum(
        store.submission(each) is not None and store.archive(each).read_bytes() == content for each in ids
    )
    print(
        f"{kept} of {UPLOADS} uploads of {len(content) / 1e6:.1f} MB, sent in {seconds:.1f} s, "
        "survive a kill."
    )


def leaderboard_milliseconds(store: Store, count: int) -> dict[str, float]:
    """Teams grow with the submissions, so the page has ten times the rows too."""
    rng, teams = random.Random(0), count // SUBMISSIONS_PER_TEAM
    games = {"coinrun": {"returns": [10.0] * 1000}}
    with store._writing() as db:
        db.executemany("INSERT INTO teams (name) VALUES (?)", [(f"team {n}",) for n in range(teams)])
        for n in range(count):
            score = rng.random()
            result = json.dumps({"ci95": [score - 0.01, score + 0.01], "games": games})
            db.execute(
                "INSERT INTO submissions (team, name, description, digest, debug, created, status, "
                "score, result) "
                "VALUES (?, 'v', '', ?, 0, 0, 'scored', ?, ?)",
                (f"team {n % teams}", str(n), score, result),
            )
    with serving(store) as url:

        def once(route: str) -> float:
            started = time.perf_counter()
            requests.get(url + route, timeout=60).raise_for_status()
            return 1000 * (time.perf_counter() - started)

        return {route: median(once(route) for _ in range(50)) for route in ("/", "/api/leaderboard")}


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        uploads(Store(Path(scratch, "uploads")))
        large, small = (leaderboard_milliseconds(Store(Path(scratch, str(n))), n) for n in (10_000, 1000))
    for route in large:
        print_ratio(
            f"GET {route} at 10,000 / at 1,000 submissions, in ms", [(large[route], small[route])], "<= 10"
        )


if __name__ == "__main__":
    main()

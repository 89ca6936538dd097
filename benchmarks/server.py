"""A real server on loopback, under 50 simultaneous uploads, with a long history, and with parallel jobs."""

import argparse
import io
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import requests

from benchmarks.harness import EXPERIMENT, ROOT, print_ratio
from procgen_kit.competition.scaffold import write_repository
from procgen_kit.competition.tree import Tree
from procgen_kit.server.store import Store
from procgen_kit.system.project import DEFAULT_EXPERIMENT

UPLOADS = 50
SUBMISSIONS_PER_TEAM = 20


@contextmanager
def serving(store: Store, *options: str) -> Iterator[str]:
    """Without options it is given no engine, so that nothing leaves the queue."""
    command = [
        sys.executable,
        "-m",
        "procgen_kit",
        "serve",
        "--data",
        str(store.root),
        "--port",
        "0",
        *options,
    ]
    env = dict(os.environ) if options else {"DOCKER_HOST": f"unix://{store.root}/none"}
    with subprocess.Popen(command, cwd=ROOT, env=env, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(
                found[0] for line in server.stderr or () if (found := re.search(r"http://127\S+", line))
            )
        finally:
            server.kill()


def uploads(store: Store) -> None:
    tokens = [store.add_token(f"team {n}") for n in range(UPLOADS)]
    tree = Tree.of_checkout(ROOT)
    archive = io.BytesIO()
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


def pages(store: Store, count: int = 10_000) -> None:
    """A tenth of the submissions are queued, and a tenth are one team's. A result has 6,000 returns."""
    rng = random.Random(0)
    teams = count // SUBMISSIONS_PER_TEAM
    played = {
        "episodes": 1000,
        "mean_return": 5.0,
        "ci95": [4, 6],
        "normalized_score": 0.1,
        "returns": [10.0] * 1000,
    }
    games = dict.fromkeys(("coinrun", "bigfish", "miner", "chaser", "starpilot", "plunder"), played)
    with store._writing() as db:
        db.executemany("INSERT INTO teams (name) VALUES (?)", [(f"team {n}",) for n in range(teams)])
        for n in range(count):
            score = rng.random()
            team = f"team {n % teams if n % 10 else 0}"
            result = json.dumps({"ci95": [score - 0.01, score + 0.01], "games": games})
            state = ("scored", score, result) if n < 0.9 * count else ("queued", None, "{}")
            db.execute(
                "INSERT INTO submissions (team, name, description, digest, debug, created, status, "
                "score, result) VALUES (?, 'v', '', ?, 0, 0, ?, ?, ?)",
                (team, str(n), *state),
            )
    store.set_setting("final", store.leaderboard())
    routes = ["/", "/?page=9", "/submissions", "/submissions?page=200", "/submissions?team=team+0&page=20"]
    routes += ["/submissions/1", f"/submissions/{count}", "/api/submissions/1", "/api/leaderboard"]
    with serving(store) as url:

        def once(route: str) -> float:
            started = time.perf_counter()
            requests.get(url + route, timeout=60).raise_for_status()
            return 1000 * (time.perf_counter() - started)

        for route in routes:
            times = [once(route) for _ in range(30)]
            print(f"GET {route}: median {median(times):.1f} ms, slowest {max(times):.1f} (target < 100)")


def jobs(store: Store) -> None:
    """Two teams' submissions, each of which trains and plays on one core. It needs Docker."""
    code = store.root / "code"
    round_file = store.root / "round.yaml"
    write_repository(code)
    shutil.copyfile(EXPERIMENT, code / DEFAULT_EXPERIMENT)
    round_file.write_text("{games: [starpilot], timesteps_total: 4096, episodes: 16, cpus: 1, memory_gb: 4}")
    tree = Tree.of_checkout(code)

    def finish(count: int, at_once: int) -> float:
        own = Store(Path(tempfile.mkdtemp(dir=store.root)))
        for team in range(count):
            with (own.root / "upload").open("wb") as file:
                tree.write_archive(tree.sent(), file, compressed=True)
            own.accept(
                own.root / "upload",
                9,
                own.add_token(str(team)),
                name="v",
                description="",
                digest="",
                debug=False,
            )
        with serving(own, f"--round={round_file}", f"--jobs={at_once}"):
            started = time.monotonic()
            while own.queue():
                time.sleep(0.1)
            seconds = time.monotonic() - started
        if len(own.leaderboard()) < count:
            raise SystemExit(f"A job failed: {own.submission(1)}")
        return seconds

    finish(1, 1)  # fills the engine's cache
    print_ratio("The queue's seconds with one job / with two", [(finish(2, 1), finish(2, 2))], ">= 1.6")


def main() -> None:
    checks: dict[str, Callable[[Store], None]] = {check.__name__: check for check in (uploads, pages, jobs)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=checks, default=list(checks))
    for name in parser.parse_args().only:
        with tempfile.TemporaryDirectory() as scratch:
            checks[name](Store(Path(scratch)))


if __name__ == "__main__":
    main()

"""Bounds the disk that finished jobs use: only what the pages and `admin final` need is kept."""

import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import docker

from procgen_kit.competition import untrusted
from procgen_kit.competition.evaluate import RESULT, TRAINED
from procgen_kit.server.job import image_repository
from procgen_kit.server.store import Store

KEPT_OF_A_TEAM = 3  # with weights, so that hiding its best still leaves some for the final ranking
NEWEST_IMAGES = 2  # their layers make the next build quick


def clear_checkpoints(store: Store, submission: int) -> None:
    """Of a finished job, and of any that it has pushed out of its team's best."""
    row = store.submission(submission)
    assert row
    ranked = store.ranked_of(row["team"])
    kept = submission in ranked[:KEPT_OF_A_TEAM] or (row["hidden"] and row["status"] == "scored")
    for game in _games(store, submission):
        if kept:
            _keep_newest_checkpoint(game / "outputs")
        elif row["status"] == "failed":  # another try then trains every game again
            for name in (TRAINED, RESULT):
                (game / name).unlink(missing_ok=True)
    for each in {*ranked[KEPT_OF_A_TEAM : KEPT_OF_A_TEAM + 1], *([] if kept else [submission])}:
        for game in _games(store, each):
            shutil.rmtree(game / "outputs", ignore_errors=True)
    store.note_tidied(submission)


def clear_images(client: Any, store: Store) -> None:
    repository = image_repository(store)
    tags = [tag.partition(":") for image in client.images.list(repository) for tag in image.tags]
    own = [name for place, _, name in tags if place == repository]
    built = sorted(int(name) for name in own if name.isdecimal())
    kept = {*built[-NEWEST_IMAGES:], *store.queue(), *(row["id"] for row in store.leaderboard())}
    for name in set(own) - set(map(str, kept)):
        with suppress(docker.errors.APIError):  # someone is using it
            client.images.remove(f"{repository}:{name}")


def _games(store: Store, submission: int) -> list[Path]:
    return untrusted.subfolders(store.evaluation(submission))


def _keep_newest_checkpoint(outputs: Path) -> None:
    run = untrusted.find_run(outputs)
    steps = (
        [p for p in untrusted.subfolders(run / "checkpoints") if re.fullmatch(r"step-\d+", p.name)]
        if run
        else []
    )
    for old in sorted(steps, key=lambda path: int(path.name.removeprefix("step-")))[:-1]:
        shutil.rmtree(old, ignore_errors=True)

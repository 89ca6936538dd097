"""Evaluates one submission. The scheduler runs each in a process of its own, which it can end."""

import ctypes
import json
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from procgen_kit.competition import image
from procgen_kit.competition.engine import Slot
from procgen_kit.competition.evaluate import evaluate, owner_of
from procgen_kit.competition.rounds import Round, load_round
from procgen_kit.server.archive import unpack
from procgen_kit.server.store import Store
from procgen_kit.system.errors import Refused, describe

SERVER_FAILURE = {
    "status": "failed",
    "phase": "server",
    "reason": "The server could not finish this evaluation. Tell the organisers, or submit it again.",
}


def image_repository(store: Store) -> str:
    return f"procgen-kit-server-{owner_of(store.root)}"


def evaluate_stored(
    store: Store, submission: int, round_: Round, seed: int, output: Path, **options: Any
) -> dict[str, Any]:
    """The result, without the secret levels."""
    (store.root / "scratch").mkdir(exist_ok=True)
    tag = f"{image_repository(store)}:{submission}"
    with tempfile.TemporaryDirectory(dir=store.root / "scratch", ignore_cleanup_errors=True) as code:
        tree = unpack(store.archive(submission), Path(code), check_end=False)
        result = evaluate(
            tree, round_, seed, output, tag, failed_tag=f"{tag}-failed", on_server=True, **options
        )
    for game in result["games"].values():
        for key in ("levels", "lengths", "outcomes"):
            game.pop(key, None)
    if "reason" in result:
        result["reason"] = result["reason"].encode(errors="replace").decode()
    shown = ("status", "score", "ci95", "games", "phase", "game", "reason")
    return {key: result[key] for key in shown if key in result}


def work_on(store: Store, submission: int, slot: Slot) -> None:
    row = store.submission(submission)
    round_ = store.round()
    assert row
    assert round_
    on_phase: Callable[..., None] = partial(store.enter_phase, submission)
    round_, seed = (load_round("smoke"), 0) if row["debug"] else (round_, store.seed())
    try:
        result = evaluate_stored(
            store, submission, round_, seed, store.evaluation(submission), on_phase=on_phase, slot=slot
        )
    except Exception as error:
        print(f"Submission {submission}: {describe(error)}", file=sys.stderr)
        result = SERVER_FAILURE
    if result["status"] == "failed" and not _engine_answers():
        store.put_back(submission)
    else:
        store.finish(submission, result)


def _engine_answers() -> bool:
    with suppress(Refused), image.connect():
        return True
    return False


if __name__ == "__main__":
    set_parent_death_signal = 1  # the next start of the server goes on with this job
    ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that its containers are removed
    given = Slot(**json.loads(sys.argv[3]))
    if given.cores:
        os.sched_setaffinity(0, given.cores)
    with suppress(KeyboardInterrupt):
        work_on(Store(Path(sys.argv[1])), int(sys.argv[2]), given)

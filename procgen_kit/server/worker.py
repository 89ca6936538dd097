"""Evaluates the queue, one submission at a time, with the code that `evaluate` runs."""

import logging
import shutil
import threading
from contextlib import suppress
from functools import partial
from typing import Any

import docker

from procgen_kit.competition import image
from procgen_kit.competition.containers import remove_leftovers
from procgen_kit.competition.evaluate import evaluate, owner_of
from procgen_kit.competition.rounds import Round, load_round
from procgen_kit.errors import Refused, describe
from procgen_kit.server.archive import unpack
from procgen_kit.server.store import Row, Store

log = logging.getLogger(__name__)
MAX_STARTS = 5  # a job that keeps bringing the server down must not block the queue
KEPT_IMAGES = 2  # their layers make the next build quick
RETRY_SECONDS = 15


class Worker:
    def __init__(self, store: Store, round_: Round) -> None:
        self.store, self.round, self.seed = store, round_, store.seed()
        self.wake = threading.Event()
        self.repository = f"procgen-kit-server-{owner_of(store.root)}"

    def run(self) -> None:
        while True:
            self.wake.clear()
            try:
                job = self.store.next_job()
                if job:
                    self.work_on(job)
                else:
                    self.wake.wait()
            except Exception as error:  # the engine or the disk: the job waits until it is mended
                log.warning("The queue is paused. %s", describe(error))
                self.wake.wait(RETRY_SECONDS)

    def work_on(self, job: Row) -> None:
        submission, starts = job["id"], job["starts"]
        with image.connect() as client:
            remove_leftovers(client, owner_of(self.store.evaluation(submission)))
            self.store.set_status(submission, "running", starts + 1)
            log.info("Submission %d, of %s: started.", submission, job["team"])
            try:
                result = self._evaluate(job) if starts < MAX_STARTS else _server_failure()
            except KeyboardInterrupt:
                self.store.set_status(submission, "queued", starts)
                raise
            except Exception as error:
                log.warning("Submission %d: %s", submission, describe(error))
                result = _server_failure()
            if result["status"] == "failed" and not _engine_answers():
                self.store.set_status(submission, "queued", starts)
                return
            self.store.finish(submission, result)
            log.info("Submission %d: %s.", submission, result["status"])
            self._prune_images(client)

    def _evaluate(self, job: Row) -> dict[str, Any]:
        code = self.store.root / "scratch" / "job"
        shutil.rmtree(code, ignore_errors=True)
        try:
            result = evaluate(
                unpack(self.store.archive(job["id"]), code),
                load_round("smoke") if job["debug"] else self.round,
                0 if job["debug"] else self.seed,
                self.store.evaluation(job["id"]),
                tag=f"{self.repository}:{job['id']}",
                on_phase=partial(self.store.enter_phase, job["id"]),
            )
        finally:
            shutil.rmtree(code, ignore_errors=True)
        for game in result["games"].values():
            del game["levels"]
        if "reason" in result:
            result["reason"] = result["reason"].encode(errors="replace").decode()
        shown = ("status", "score", "ci95", "games", "phase", "game", "reason")
        return {key: result[key] for key in shown if key in result}

    def _prune_images(self, client: Any) -> None:
        tags = [tag for each in client.images.list(self.repository) for tag in each.tags]
        own = [int(tag.partition(":")[2]) for tag in tags if tag.startswith(f"{self.repository}:")]
        for submission in sorted(own)[:-KEPT_IMAGES]:
            with suppress(docker.errors.APIError):  # someone is using it
                client.images.remove(f"{self.repository}:{submission}")


def _server_failure() -> dict[str, Any]:
    reason = "The server could not finish this evaluation. Tell the organisers, then submit it again."
    return {"status": "failed", "phase": "server", "reason": reason}


def _engine_answers() -> bool:
    with suppress(Refused), image.connect():
        return True
    return False

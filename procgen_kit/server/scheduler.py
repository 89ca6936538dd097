"""Starts the queue's jobs in free slots, ends cancelled ones, and tidies up after them."""

import json
import logging
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict

from procgen_kit.competition import image
from procgen_kit.competition.containers import remove_leftovers
from procgen_kit.competition.engine import Slot, has_gpu
from procgen_kit.competition.evaluate import owner_of
from procgen_kit.server import job, tidy
from procgen_kit.server.store import Store
from procgen_kit.system.errors import describe

log = logging.getLogger(__name__)
MAX_STARTS = 5  # a job that keeps bringing the server down must not block the queue
POLL_SECONDS = 0.25  # `admin` commands come through the database
RETRY_SECONDS = 15
END_SECONDS = 30


class Scheduler:
    def __init__(self, store: Store, slots: list[Slot]) -> None:
        self.store = store
        self.free = list(slots)
        self.running: dict[int, tuple[subprocess.Popen[bytes], Slot]] = {}
        self.wake = threading.Event()
        self.paused_until = 0.0
        self.prune_images = False
        store.seed()  # drawn now, before jobs could race to
        store.requeue_running()

    def run(self) -> None:
        try:
            while True:
                self.wake.clear()
                try:
                    self.tick()
                except Exception as error:  # the engine or the disk: the queue waits until it is mended
                    log.warning("The queue is paused. %s", describe(error))
                    self.paused_until = time.monotonic() + RETRY_SECONDS
                self.wake.wait(POLL_SECONDS)
        finally:
            for submission in list(self.running):
                self._end(submission)
                self.store.put_back(submission)

    def tick(self) -> None:
        if time.monotonic() < self.paused_until and not self.running:
            return
        for submission, (process, _) in list(self.running.items()):
            if process.poll() is not None or self.store.status(submission) != "running":
                self._end(submission)
                self.store.put_back(submission, counts=True)  # if its process died with no result
                row = self.store.submission(submission) or {}
                is_cancelled = row["result"].get("phase") == "cancelled"
                log.info("Submission %d: %s.", submission, "cancelled" if is_cancelled else row["status"])
        untidy = [submission for submission in self.store.untidy() if submission not in self.running]
        waiting = self.store.queue(len(self.running) + len(self.free))[len(self.running) :]
        if time.monotonic() < self.paused_until or not (untidy or waiting or self._may_prune()):
            return
        with image.connect() as client:
            for submission in untidy:
                remove_leftovers(client, owner_of(self.store.evaluation(submission)))
                tidy.clear_checkpoints(self.store, submission)
                self.prune_images = True
            if self._may_prune():
                tidy.clear_images(client, self.store)
                self.prune_images = False
            for submission in waiting:
                has_gpu(client, self.store.round())  # an engine that was away at the start is checked now
                self._start(submission)

    def _may_prune(self) -> bool:
        """Not beside a build, which may be using the layers."""
        phases = (self.store.phases(submission)[-1:] for submission in self.running)
        return self.prune_images and all(last and last[0]["phase"] in ("train", "rollout") for last in phases)

    def _start(self, submission: int) -> None:
        starts = 0 if submission in self.running else self.store.begin(submission)
        if starts > MAX_STARTS:
            self.store.finish(submission, job.SERVER_FAILURE)
        elif starts:
            log.info("Submission %d: started.", submission)
            arguments = [str(self.store.root), str(submission), json.dumps(asdict(self.free[0]))]
            environ = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
            # In a session of its own, so that Ctrl-C reaches it once, through `_end`.
            process = subprocess.Popen(
                [sys.executable, "-m", job.__name__, *arguments], env=environ, start_new_session=True
            )
            self.running[submission] = process, self.free.pop(0)

    def _end(self, submission: int) -> None:
        process, slot = self.running.pop(submission)
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(END_SECONDS)
        process.kill()
        process.wait()
        self.free.append(slot)

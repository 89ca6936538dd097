"""Several learners as one replica. Ray places them, and each plays and learns from its share of a batch."""

import ctypes
import logging
import math
import os
import signal
import socket
import tempfile
import threading
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil
import ray
from torch import distributed
from torch.distributed import FileStore, TCPStore  # type: ignore[attr-defined]

from procgen_kit.acting.actor import action_rule
from procgen_kit.acting.sampler import Request, Sample, derive_seed, joined
from procgen_kit.cluster.session import RaySession, check_node, on_this_node, visible_gpus
from procgen_kit.config.schema import Experiment
from procgen_kit.envs.state import WrapperState
from procgen_kit.learning.averaging import PeerLost
from procgen_kit.learning.tensors import Batch, use_own_stream
from procgen_kit.runs.checkpoint import Tensors
from procgen_kit.system import clock
from procgen_kit.system.errors import Failed, Refused, describe, logged
from procgen_kit.system.threads import START_SECONDS, Cancelled, Threads, Watchdog
from procgen_kit.training.collector import LocalCollector
from procgen_kit.training.plan import Plan
from procgen_kit.training.process import tuned_for_training
from procgen_kit.training.replica import Replica

log = logging.getLogger(__name__)
WAIT_SECONDS = 0.5
CAUSE_SECONDS = 3.0  # after one learner's failure, for the others to give theirs
PLACING_SECONDS = 180


class LearnerGroup:
    """`Learners`, of `training/replica.py`, with a replica in each process. It is its own `Collector`."""

    def __init__(
        self, plan: Plan, watchdog: Watchdog, initial: Tensors | None, log_file: Path | None = None
    ) -> None:
        self.plan = plan
        self.watchdog = watchdog
        self.count = plan.layout.num_learners
        self.optimizer_steps = 0  # so an update that is cut short does not count as trained
        self.uncounted = 0
        self.actors: list[Any] = []
        self.session = RaySession(log_file)
        try:
            self.session.start(plan.store_bytes)
            self.actors = [self._place(rank) for rank in range(self.count)]
            self._wait([actor.ready.remote() for actor in self.actors], PLACING_SECONDS)
            if plan.machine.cluster is None:  # a file, so that nothing listens or looks up a name
                place: Any = str(Path(self.session.enter_context(tempfile.TemporaryDirectory()), "store"))
            else:
                (place,) = self._wait([self.actors[0].listen.remote()])
            parts = (
                plan.experiment.to_data(),
                plan.rule is not None,
                replace(plan, experiment=Experiment(), rule=None),
            )
            plan.experiment.config.precision, notices = self._all("build", *parts, place, initial)[0]
            for notice in notices:
                log.info("%s", notice)
        except BaseException:
            self.close()
            raise

    def start_acting(self, seed: int) -> "LearnerGroup":
        calls = [
            actor.call.remote("start_acting", derive_seed(seed, rank))
            for rank, actor in enumerate(self.actors)
        ]
        self._wait(calls)
        return self

    def level_weights(self) -> None:
        """Several learners are refused for an agent that chooses levels."""

    def launch(self, request: Request, cost: int) -> None:
        self.uncounted = cost
        self._all("launch", replace(request, allowance=request.allowance // self.count), cost // self.count)

    def collect(self, may_retry: Callable[[], bool]) -> tuple[Sample, Batch]:
        sample = joined(self._all("collect"))
        self.uncounted = 0
        return sample, {}

    def abandon(self) -> int:
        steps = self.uncounted
        self.uncounted = 0
        return steps

    def learn(
        self, batch: Batch, env_steps: int, lag: int, updates: int, time_share: float
    ) -> dict[str, float]:
        results = self._all("learn", env_steps, lag, updates, time_share)
        return {name: fmean(each[name] for each in results if name in each) for name in results[0]}

    def score(self, episodes: int, wrapper_state: WrapperState) -> dict[str, Any]:
        return dict(self._wait([self.actors[0].call.remote("score", episodes, wrapper_state)])[0])

    def tensors(self) -> tuple[Batch, Batch]:
        model, state = self._wait([self.actors[0].tensors.remote()], PLACING_SECONDS, cancellable=False)[0]
        return model, state

    def load(self, saved: Tensors) -> None:
        self._all("load", ray.put(saved))

    def close(self) -> None:
        with self.session:
            for actor in self.actors if ray.is_initialized() and not self.session.owns_node else ():
                ray.kill(actor)

    def _place(self, rank: int) -> Any:
        layout = self.plan.layout
        environ = {}
        if self.plan.machine.cluster is None:
            options = on_this_node()
            environ["CUDA_VISIBLE_DEVICES"] = visible_gpus(self.plan.machine)[rank] if layout.num_gpus else ""
        else:
            cpus = max(layout.learner_threads, layout.env_threads)
            options = {"num_cpus": cpus, "num_gpus": layout.num_gpus, "scheduling_strategy": "SPREAD"}
        # The second thread lets `tensors` cut an update short.
        return ray.remote(LearnerActor).options(max_concurrency=2, **options).remote(rank, environ)

    def _all(self, method: str, *arguments: Any) -> list[Any]:
        return self._wait([actor.call.remote(method, *arguments) for actor in self.actors])

    def _wait(self, references: list[Any], seconds: float = math.inf, cancellable: bool = True) -> list[Any]:
        """Every learner's answer. One that fails or dies ends the wait: the others may wait for it."""
        started = clock.now()
        answers = {}
        deadline = started + seconds
        while (pending := [each for each in references if each not in answers]) and clock.now() < deadline:
            if cancellable:
                self.watchdog.beat()
            check_node()
            for reference in ray.wait(pending, timeout=WAIT_SECONDS)[0]:
                try:
                    answers[reference] = ray.get(reference)
                except ray.exceptions.RayError:
                    check_node()
                    cause = "Its process died. A crash, too little memory or a lost node does that."
                    answers[reference] = Failed(f"{cause} See ray.log in the run's folder.")
                now = clock.now()
                patience = 2 * self.plan.experiment.config.stall_timeout_s + START_SECONDS
                failed = isinstance(answers[reference], Exception)
                deadline = min(deadline, now + (CAUSE_SECONDS if failed else patience + 5 * (now - started)))
        results = [
            answers.get(each, PeerLost("It does not answer: it is frozen, or Ray cannot place it."))
            for each in references
        ]
        errors = {rank: result for rank, result in enumerate(results) if isinstance(result, Exception)}
        causes = {rank: error for rank, error in errors.items() if not isinstance(error, PeerLost)} or errors
        for error in causes.values():
            if isinstance(error, Refused):
                raise error
        if causes:
            ranks = {str(error): rank for rank, error in reversed(causes.items())}
            raise Failed("\n".join(f"Learner {rank}: {cause}" for cause, rank in ranks.items()))
        return results


class LearnerActor:
    def __init__(self, rank: int, environ: dict[str, str]) -> None:
        os.environ.update(environ)
        set_parent_death_signal = 1  # so that even a stuck learner ends with its Ray node
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)
        self.rank = rank
        self.watchdog = Watchdog()
        self.busy = threading.Lock()
        self.thread = Threads(1, self.watchdog)
        self.patience = START_SECONDS
        self.listener: socket.socket | None = None

    def ready(self) -> None:
        pass

    def listen(self) -> tuple[str, int]:
        """Where the learners of a cluster find each other."""
        self.listener = socket.create_server((ray.util.get_node_ip_address(), 0))
        return self.listener.getsockname()[:2]  # type: ignore[no-any-return]

    def call(self, method: str, *arguments: Any) -> Any:
        """A method of the replica. An error comes back as a value, its cause intact."""
        work = getattr(self, f"_{method}", None) or getattr(self.replica, method)
        patience = max(self.patience, START_SECONDS) if method == "start_acting" else self.patience
        with self.busy:
            try:
                return self.watchdog.wait(self.thread.submit(partial(work, *arguments)), patience)
            except (Refused, PeerLost) as error:
                return error
            except Cancelled:
                return None
            except (Exception, SystemExit) as error:
                return Failed(describe(error))

    def tensors(self) -> tuple[Batch, Batch]:
        if self.busy.locked():  # the run is ending in the middle of an update
            self.watchdog.cancel()
        with self.busy:
            model, state = ({k: v.detach().cpu() for k, v in each.items()} for each in self.replica.tensors())
        return model, state

    def _build(
        self, data: dict[str, Any], own_actions: bool, plan: Plan, place: Any, initial: Tensors | None
    ) -> tuple[str, list[str]]:
        """Returns the precision that the model runs in, and what the user is to be told."""
        plan.experiment = Experiment.stored(data, "experiment", with_agent=True)
        plan.rule = action_rule(plan.experiment) if own_actions else None
        self.settings = tuned_for_training(plan.experiment.config.deterministic)
        self.settings.__enter__()  # for as long as this process lives
        use_own_stream(plan.device)
        self._join(place, plan.layout.num_learners, "nccl" if plan.layout.num_gpus else "gloo")
        collector = partial(LocalCollector, first_env=sum(plan.layout.envs[: self.rank]))
        with logged(logging.INFO) as notices:
            self.replica = Replica(plan, self.watchdog, initial, collector)
        self.patience = plan.stall_seconds
        return self.replica.network.precision, notices

    def _start_acting(self, seed: int) -> None:
        self.collector = self.replica.start_acting(seed)

    def _launch(self, request: Request, cost: int) -> None:
        self.collector.launch(request, cost)

    def _collect(self) -> Sample:
        sample, self.batch = self.collector.collect(lambda: False)
        return sample

    def _learn(self, *progress: Any) -> dict[str, float]:
        batch = self.batch
        self.batch = {}
        return self.replica.learn(batch, *progress)

    def _join(self, place: Any, count: int, backend: str) -> None:
        address = "127.0.0.1" if isinstance(place, str) else ray.util.get_node_ip_address()
        for name, addresses in psutil.net_if_addrs().items():  # a host's name may lead to another interface
            if address in (each.address for each in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
                os.environ.setdefault("NCCL_SOCKET_IFNAME", name)
        if isinstance(place, str):
            store: Any = FileStore(place, count)
        else:
            own = self.listener.detach() if self.listener else None
            store = TCPStore(place[0], place[1], count, self.rank == 0, master_listen_fd=own)
        # The group notices a lost learner, so no exchange needs a time limit of its own.
        distributed.init_process_group(
            backend, store=store, rank=self.rank, world_size=count, timeout=timedelta(days=1)
        )

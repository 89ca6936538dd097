"""One run from start to end: resume, train within both budgets, log, save, and say why it stopped."""

import logging
import math
import platform
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

import ray

import procgen_kit
from procgen_kit import doctor
from procgen_kit.errors import Refused, describe
from procgen_kit.experiment.schema import Experiment
from procgen_kit.files import FORMAT_VERSION, locked, read_json, write_json
from procgen_kit.learning import pulse
from procgen_kit.machine import Machine, this_machine
from procgen_kit.training import advice, checkpoint, folder, ray_session
from procgen_kit.training.algorithm import ProcgenAlgorithm
from procgen_kit.training.plan import Plan, make_plan
from procgen_kit.training.progress import Counters, ProgressLog, Row

log = logging.getLogger(__name__)
REPORT_SECONDS = 3.0
CHECKPOINT_SECONDS = 120.0
GRACE_SECONDS = 5.0  # after a signal, for batches under way to be learnt from
DISK_BYTES_PER_SECOND = 100e6  # assumed until a save has been timed
Listener = Callable[[Row], None]


def train(
    experiment: Experiment,
    output: Path | None = None,
    *,
    fresh: bool = False,
    ray_address: str | None = None,
    machine: Machine | None = None,
    on_report: Listener = lambda row: None,
    on_save: Callable[[], None] = lambda: None,
    should_stop: Callable[[], bool] = lambda: False,
) -> dict[str, Any]:
    """Trains, and returns the run's summary. A failure in training is a summary too."""
    with ray_session.ray_scope():
        plan = prepare(experiment, machine or this_machine(), ray_address)
        path = output or folder.choose(experiment, fresh)
        with locked(path, "Wait for it to end, or start another run with --fresh."):
            used = folder.check_continues(path, experiment, fresh)
            if used:
                plan.experiment.config.seed = used["config.seed"]
            stored = read_json(path / "summary.json")
            same_budgets = used and all(used[f"stop.{k}"] == v for k, v in asdict(experiment.stop).items())
            if (
                stored
                and same_budgets
                and folder.is_finished(path)
                and checkpoint.newest(path / "checkpoints")
            ):
                log.info("%s is finished already. Raise its budget to go on.", path)
                return {**stored, "run": str(path)}
            for warning in doctor.before_training(plan, path):
                log.warning("%s", warning)
            ray_session.log_ray_to(path / "ray.log")
            return _Run(path, plan, on_report, on_save, should_stop).execute(experiment)


def prepare(experiment: Experiment, machine: Machine, ray_address: str | None = None) -> Plan:
    if ray_address:
        ray_session.join_cluster(ray_address)
        free = ray.available_resources()
        machine = replace(machine, cluster_cpus=int(free.get("CPU", 0)), cluster_gpus=free.get("GPU", 0))
    ray_session.stay_on_loopback()
    plan = make_plan(experiment, machine)
    for notice in plan.notices:
        log.info("%s", notice)
    return plan


class _Run:
    def __init__(
        self,
        path: Path,
        plan: Plan,
        on_report: Listener,
        on_save: Callable[[], None],
        should_stop: Callable[[], bool],
    ) -> None:
        self.path, self.plan, self.on_report, self.on_save = path, plan, on_report, on_save
        self.should_stop = should_stop
        self.algorithm: ProcgenAlgorithm | None = None
        self.counters = Counters()
        self.interrupted = False
        self.saved_step = -1
        self.step_seconds = self.save_seconds = 0.0
        self.origin = time.monotonic()  # when training would have begun, had it never paused

    def execute(self, asked: Experiment) -> dict[str, Any]:
        error = None
        with self._signals(), ExitStack() as stack:
            try:
                reason = self._train(asked, stack)
            except Refused:
                raise
            except pulse.Cancelled:  # during start-up
                reason = "interrupted"
            except (Exception, SystemExit) as caught:
                reason, error = "failed", describe(caught)
            summary = self._summary(reason, error)
            with suppress(OSError if error else ()):  # type: ignore[arg-type]
                write_json(self.path / "summary.json", summary)
        return {"format_version": FORMAT_VERSION, **summary}

    def _train(self, asked: Experiment, stack: ExitStack) -> str:
        if not (self.path / folder.RECORD).exists():
            folder.record(self.path, asked, self.plan.experiment)
        self.progress = ProgressLog(self.path)
        self.counters = logged = Counters.of(self.progress.last or {})
        stack.callback(self._close_log)
        self.algorithm = algorithm = ProcgenAlgorithm(plan=self.plan)
        stack.callback(algorithm.stop)
        self._resume(algorithm, logged)
        folder.record(self.path, asked, self.plan.experiment)
        # Until this stretch ends, the run counts as interrupted: a kill leaves no chance to say so.
        write_json(self.path / "summary.json", self._summary("interrupted", None))
        log.info("Training in %s: %s.", self.path, self.plan.layout)
        algorithm.start_runners()
        try:
            with suppress(pulse.Cancelled):
                self._loop(algorithm)
            self._settle(algorithm)
            self._save(algorithm)
        except BaseException:
            self._settle(algorithm)  # the weights may be bad now, so the last checkpoint stays the last
            raise
        finally:
            with suppress(OSError):
                self._report(algorithm)
        if algorithm.budget_spent and not (
            self.interrupted and self.counters.trained_steps < self.counters.env_steps
        ):
            return "steps"
        return "interrupted" if self.interrupted else "time"

    def _resume(self, algorithm: ProcgenAlgorithm, logged: Counters) -> None:
        if saved := checkpoint.newest(self.path / "checkpoints"):
            algorithm.load_checkpoint(str(saved.path))
            self.saved_step = saved.counters.env_steps
        # What was logged after the checkpoint is lost to the weights, but stays spent.
        self.counters = max(algorithm.counters, logged, key=lambda c: (c.env_steps, c.train_seconds))
        algorithm.counters = self.counters
        if self.counters.env_steps:
            source = saved.path.name if saved else "new weights, as it has no checkpoint"
            log.info(
                "Resuming %s from %s, with %s steps spent.", self.path, source, f"{self.counters.env_steps:,}"
            )

    def _loop(self, algorithm: ProcgenAlgorithm) -> None:
        experiment, counters = self.plan.experiment, self.counters
        self.origin = time.monotonic() - counters.train_seconds
        self.reported = (counters.trained_steps, counters.train_seconds)
        self.save_seconds = self.plan.buffer_bytes / DISK_BYTES_PER_SECOND
        watch = advice.SpeedWatch(experiment.stop, counters)
        saved_at, first = counters.train_seconds, True
        # A batch that is launched now ends after the update under way, and then needs its own.
        batches_ahead = 2 if self.plan.layout.num_workers else 1
        algorithm.may_sample = lambda: (
            not self.interrupted
            and (time.monotonic() + 1.2 * batches_ahead * self.step_seconds < self._deadline())
        )
        while not algorithm.finished:
            pulse.cancel_at = min(pulse.cancel_at if self.interrupted else math.inf, self._deadline())
            started = time.monotonic()
            algorithm.step()
            self.step_seconds = time.monotonic() - started
            now = counters.train_seconds = time.monotonic() - self.origin
            by_count = experiment.checkpoint_freq and counters.updates % experiment.checkpoint_freq == 0
            due = by_count or now - saved_at + self.step_seconds > max(
                CHECKPOINT_SECONDS, 10 * self.save_seconds
            )
            if due:
                self._save(algorithm)
                saved_at = now
            if due or first or now - self.reported[1] >= REPORT_SECONDS:
                self._report(algorithm)
            first = False
            self.interrupted = self.interrupted or self.should_stop()
            for warning in watch.warnings(counters):
                log.warning("%s", warning)

    def _settle(self, algorithm: ProcgenAlgorithm) -> None:
        algorithm.abandon_sample()
        self.counters.train_seconds = time.monotonic() - self.origin

    def _deadline(self) -> float:
        limit = self.plan.experiment.stop.time_total_s or math.inf
        return self.origin + limit - min(1.0, limit / 10) - 2 * self.save_seconds

    def _save(self, algorithm: ProcgenAlgorithm) -> None:
        step = self.counters.env_steps
        if step != self.saved_step:
            started, keep = time.monotonic(), self.plan.experiment.keep_checkpoints_num
            checkpoint.add(self.path / "checkpoints", step, algorithm.save_checkpoint, keep)
            self.saved_step, self.save_seconds = step, time.monotonic() - started
            self.on_save()

    def _report(self, algorithm: ProcgenAlgorithm) -> None:
        counters, recent = self.counters, algorithm.recent
        steps, seconds = counters.trained_steps - self.reported[0], counters.train_seconds - self.reported[1]
        self.reported = (counters.trained_steps, counters.train_seconds)
        row: Row = {
            "env_steps": counters.env_steps,
            "mean_return": fmean(recent.returns) if recent.returns else math.nan,
            "steps_per_second": steps / max(seconds, 1e-9),
            **asdict(counters),
            **{f"learner/{name}": value for name, value in recent.stats.items()},
        }
        if counters.env_steps > (self.progress.last or {}).get("env_steps", 0):
            self.progress.add(row)
            self.on_report(row)

    def _close_log(self) -> None:
        with suppress(OSError):
            self.progress.close()

    def _summary(self, reason: str, error: str | None) -> dict[str, Any]:
        counters, layout = self.counters, self.plan.layout
        returns = self.algorithm.recent.returns if self.algorithm else []
        packages = {name: version(name) for name in ("torch", "ray", "envpool", "gymnasium", "numpy")}
        return {
            "run": str(self.path),
            "game": self.plan.experiment.game,
            "stop_reason": reason,
            "error": error,
            "env_steps": counters.env_steps,
            "trained_steps": counters.trained_steps,
            "updates": counters.updates,
            "episodes": counters.episodes,
            "mean_return": fmean(returns) if returns else None,
            "train_seconds": counters.train_seconds,
            "steps_per_second": counters.steps_per_second,
            "max_policy_lag": counters.max_policy_lag,
            **advice.profile(counters, self.plan.overlapped, layout.num_gpus > 0),
            "versions": {
                "procgen_kit": procgen_kit.__version__,
                "python": platform.python_version(),
                **packages,
            },
        }

    @contextmanager
    def _signals(self) -> Iterator[None]:
        def stop(*_: Any) -> None:
            # A second signal, such as another Ctrl-C, skips the wait. It still saves.
            pulse.cancel_at = min(
                pulse.cancel_at, time.monotonic() + (0 if self.interrupted else GRACE_SECONDS)
            )
            self.interrupted = True

        in_main = threading.current_thread() is threading.main_thread()
        numbers = [signal.SIGINT, signal.SIGTERM] if in_main else []
        if in_main and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # not under nohup
            numbers.append(signal.SIGHUP)
        previous = {number: signal.signal(number, stop) for number in numbers}
        try:
            yield
        finally:
            pulse.cancel_at = math.inf
            for number, handler in previous.items():
                signal.signal(number, handler)

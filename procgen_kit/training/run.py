"""One run from start to end: resume, train, log, save, and say why it stopped."""

import logging
import math
import os
import platform
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import procgen_kit
from procgen_kit.config.schema import Experiment
from procgen_kit.runs import checkpoint, code, folder, resuming, trust
from procgen_kit.runs.best import BestCheckpoint
from procgen_kit.runs.loggers import Loggers
from procgen_kit.runs.progress import Counters, ProgressLog, Row, read_rows
from procgen_kit.runs.record import Record, write_record
from procgen_kit.system import clock, project
from procgen_kit.system.errors import Refused, describe
from procgen_kit.system.files import FORMAT_VERSION, read_json, set_aside, write_json
from procgen_kit.system.locks import locked
from procgen_kit.system.machine import cpu_name
from procgen_kit.system.threads import Cancelled
from procgen_kit.training import advice
from procgen_kit.training.budget import spent_share
from procgen_kit.training.plan import Plan
from procgen_kit.training.trainer import Remote, Trainer

log = logging.getLogger(__name__)
REPORT_SECONDS = 3.0
CHECKPOINT_SECONDS = 120.0
DISK_BYTES_PER_SECOND = 100e6  # assumed for a buffer, which grows from one save to the next


@dataclass
class Hooks:
    on_report: Callable[[Row], None] = lambda row: None
    on_save: Callable[[], None] = lambda: None
    should_stop: Callable[[], bool] = lambda: False
    pause_at: float = math.inf  # the share of the budget after which it stops as if interrupted
    on_signal: Callable[[int], None] = lambda number: None
    remote: Remote | None = None  # a trainer's, which also takes `log_file`


def run(asked: Experiment, plan: Plan, output: Path | None, fresh: bool, hooks: Hooks) -> dict[str, Any]:
    """Trains, and returns the run's summary. A failure in training is a summary too."""
    for notice in plan.notices:
        log.info("%s", notice)
    path = output or folder.new_folder(resuming.stem_of(asked))
    folder.refuse_links(path)
    with locked(path, "Wait for it to end, or start another run with --fresh and without this --output."):
        used = resuming.check_continues(path, asked, fresh)
        if used:
            plan.experiment.config.seed = used["config.seed"]
        stored = read_json(path / folder.SUMMARY)
        saved = checkpoint.newest(path / "checkpoints", to_resume=True)
        same_budgets = used and all(used.get(f"stop.{k}") == v for k, v in asdict(asked.stop).items())
        is_last = stored and saved and Path(stored.get("checkpoint") or saved.path).name == saved.path.name
        if stored and is_last and same_budgets and folder.is_finished(path):
            log.info("%s is finished already. Raise its budget to go on.", path)
            return {**stored, "run": str(path)}
        for warning in plan.warnings(path):
            log.warning("%s", warning)
        return _Run(path, plan, saved, hooks).execute(asked)


class _Run:
    def __init__(self, path: Path, plan: Plan, saved: checkpoint.Checkpoint | None, hooks: Hooks) -> None:
        self.path = path
        self.plan = plan
        self.hooks = hooks
        self.resumed = saved
        self.trainer = Trainer(plan, hooks.remote and partial(hooks.remote, log_file=path / "ray.log"))
        self.budget = self.trainer.budget
        self.checkpoint = saved.path if saved else None
        self.saved = replace(saved.counters) if saved else Counters()  # as that checkpoint has them
        self.code = record.code if (record := Record.read(path)) else []
        self.best = BestCheckpoint(path, plan.experiment.checkpoint_score_attr)

    def execute(self, asked: Experiment) -> dict[str, Any]:
        error = None
        with self._signals(), closing(self.trainer), ExitStack() as stack:
            try:
                reason = self._train(asked, stack)
            except Refused:
                raise
            except Cancelled:  # during start-up
                reason = "interrupted"
            except (Exception, SystemExit) as caught:
                reason = "failed"
                error = describe(caught)
            summary = self._summary(reason, error)
            with suppress(OSError if error else ()):  # type: ignore[arg-type]
                write_json(self.path / folder.SUMMARY, summary)
        return {"format_version": FORMAT_VERSION, **summary}

    def _train(self, asked: Experiment, stack: ExitStack) -> str:
        trainer = self.trainer
        budget = self.budget
        if not self.resumed:
            write_record(self.path, asked, self.plan.experiment, self.code)
            self._start_again_if_all_is_lost()
        self.progress = stack.enter_context(closing(ProgressLog(self.path)))
        counters = self._spent_so_far()
        try:
            trainer.build(self.resumed)
        finally:
            budget.resume(counters)
        self.code = code.keep(self.path, trainer.code, self.code, self.saved.env_steps)
        write_record(self.path, asked, self.plan.experiment, self.code)
        trust.note_trained(self.path, self.plan.experiment)
        # Until this stretch ends, the run counts as interrupted: a kill leaves no chance to say so.
        write_json(self.path / folder.SUMMARY, self._summary("interrupted", None))
        self.loggers = Loggers(self.path, self.plan.experiment)
        stack.callback(lambda: self.loggers.close(hurried=budget.interrupted))
        log.info("Training in %s: %s.", self.path, self.plan)
        trainer.start_acting()
        self.reported = replace(counters)
        try:
            self._loop()
            self._save()  # not after a failure: the weights may be bad, so the last checkpoint stays the last
        finally:
            with suppress(OSError):
                self._report()
        if budget.interrupted and counters.trained_steps < counters.env_steps:
            return "interrupted"
        return budget.ending() or ("interrupted" if budget.interrupted else "time")

    def _start_again_if_all_is_lost(self) -> None:
        """A run without a checkpoint has new weights, so it gets its whole budget.

        A round allows no such thing.
        """
        if project.ROUND_VARIABLE not in os.environ and read_rows(self.path):
            reason = "is of a run that left no checkpoint, which starts again with its whole budget"
            set_aside(self.path / "progress.csv", reason)
            for path in list(self.path.glob("events.out.*")):  # TensorBoard would draw both curves as one
                path.rename(path.with_name(path.name.replace("events.out.tfevents", "events-kept")))

    def _spent_so_far(self) -> Counters:
        """What was played after the last checkpoint counts against the budgets, but not as trained."""
        saved = self.saved
        stop = self.plan.experiment.stop
        spent = max(
            saved, Counters.of(self.progress.last or {}), key=lambda c: (c.env_steps, c.train_seconds)
        )
        steps = f"{spent.env_steps:,}"
        lost = f"{spent.env_steps - saved.env_steps:,}"
        if self.checkpoint:
            log.info("Resuming %s from %s, with %s steps spent.", self.path, self.checkpoint.name, steps)
            if spent.env_steps > saved.env_steps:
                log.warning(
                    "What was learnt from the last %s was not saved. They still count as spent.", lost
                )
        elif spent.env_steps:
            message = (
                f"{self.path} has spent {steps} steps and has no checkpoint, so all its learning is lost."
            )
            no_steps = stop.timesteps_total - spent.env_steps < self.budget.batch_cost
            if no_steps or spent.train_seconds > 0.9 * (stop.time_total_s or math.inf):
                raise Refused(f"{message} Its budget is used up.")
            log.warning("%s It goes on with new weights and the rest of its budget.", message)
        return replace(spent, trained_steps=saved.trained_steps, updates=saved.updates)

    def _loop(self) -> None:
        trainer = self.trainer
        budget = self.budget
        experiment = self.plan.experiment
        counters = trainer.counters
        watch = advice.SpeedWatch(experiment.stop, trainer.counters)
        budget.save_seconds = self.plan.buffer_bytes / DISK_BYTES_PER_SECOND
        budget.read_clock()
        saved_at = counters.train_seconds
        first = True
        while not trainer.finished:
            trainer.step()
            now = counters.train_seconds
            by_count = experiment.checkpoint_freq and counters.updates % experiment.checkpoint_freq == 0
            by_clock = now - saved_at + budget.step_seconds > max(
                CHECKPOINT_SECONDS, 10 * budget.save_seconds
            )
            if by_count or by_clock or self.best.is_beaten_by(trainer.tally.tested):
                self._save()
                saved_at = now
            due = first or bool(trainer.tally.tested) or now - self.reported.train_seconds >= REPORT_SECONDS
            if due or saved_at == now:
                self._report()
            first = False
            budget.interrupted |= (
                self.hooks.should_stop()
                or spent_share(experiment.stop, vars(counters)) >= self.hooks.pause_at
            )
            for warning in watch.warnings(counters):
                log.warning("%s", warning)

    def _save(self) -> None:
        counters = self.trainer.counters
        if self.checkpoint is None or counters.env_steps != self.saved.env_steps:
            started = clock.now()
            keep = self.plan.experiment.keep_checkpoints_num
            self.checkpoint = checkpoint.add(self.path / "checkpoints", counters.env_steps, self.trainer.save)
            self.best.note(self.checkpoint, self._row())
            checkpoint.prune(self.checkpoint, keep, self.best.path)
            folder.set_scores_aside(self.path, self.checkpoint)
            self.saved = replace(counters)
            self.budget.save_seconds = max(
                clock.now() - started, self.plan.buffer_bytes / DISK_BYTES_PER_SECOND
            )
            self.hooks.on_save()

    def _row(self) -> Row:
        trainer = self.trainer
        counters = self.trainer.counters
        before = self.reported
        steps = counters.trained_steps - before.trained_steps
        seconds = counters.train_seconds - before.train_seconds
        return {
            "env_steps": counters.env_steps,
            **trainer.tally.recent(),
            "test_return": math.nan,
            **trainer.tally.tested,
            "steps_per_second": steps / max(seconds, 1e-9),
            **asdict(counters),
            **{f"learner/{name}": value for name, value in trainer.tally.metrics.items()},
        }

    def _report(self) -> None:
        row = self._row()
        self.reported = replace(self.trainer.counters)
        if row["env_steps"] > (self.progress.last or {}).get("env_steps", 0):
            self.progress.add(row)
            self.loggers.send("log", {key: value for key, value in row.items() if math.isfinite(value)})
            self.hooks.on_report(row)

    def _summary(self, reason: str, error: str | None) -> dict[str, Any]:
        counters = self.trainer.counters
        layout = self.plan.layout
        mean_return = self.trainer.tally.recent()["mean_return"]
        packages = {name: version(name) for name in ("torch", "ray", "envpool", "gymnasium", "numpy")}
        return {
            "run": str(self.path),
            "game": self.plan.experiment.game,
            "stop_reason": reason,
            "error": error,
            "checkpoint": self.checkpoint and str(self.checkpoint),
            "best_checkpoint": self.best.path and str(self.best.path),
            "env_steps": counters.env_steps,
            "trained_steps": self.saved.trained_steps,
            "updates": self.saved.updates,
            "episodes": counters.episodes,
            "mean_return": None if math.isnan(mean_return) else mean_return,
            "train_seconds": counters.train_seconds,
            "steps_per_second": counters.steps_per_second,
            "max_policy_lag": counters.max_policy_lag,
            **advice.profile(counters, layout.overlapped, layout.num_gpus > 0),
            "commit": self.code[-1]["commit"] if self.code else None,
            "cpu": cpu_name(),
            "versions": {
                "procgen_kit": procgen_kit.__version__,
                "python": platform.python_version(),
                **packages,
            },
        }

    @contextmanager
    def _signals(self) -> Iterator[None]:
        """SIGUSR1 is the warning that SLURM gives before a time limit."""
        in_main = threading.current_thread() is threading.main_thread()
        numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1] if in_main else []
        if in_main and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # not under nohup
            numbers.append(signal.SIGHUP)

        def interrupt(number: int, _: Any) -> None:
            self.hooks.on_signal(number)
            self.trainer.interrupt()

        previous = {number: signal.signal(number, interrupt) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

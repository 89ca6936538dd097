"""Scores a checkpoint in this process."""

import errno
import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from procgen_kit.config.games import FRAME_SHAPE
from procgen_kit.config.loader import with_conditions
from procgen_kit.config.schema import PROCGEN, Experiment
from procgen_kit.envs.assembly import make_base
from procgen_kit.runs import checkpoint, folder, trust
from procgen_kit.runs.loggers import Loggers
from procgen_kit.runs.record import RECORD
from procgen_kit.scoring.playing import ALL_LEVELS, Levels, score
from procgen_kit.scoring.policy import Policy
from procgen_kit.scoring.recording import MAX_EPISODES, Recorder
from procgen_kit.scoring.video import check_video_path, write_short_clip, write_video
from procgen_kit.system import project
from procgen_kit.system.errors import Failed, Refused, describe
from procgen_kit.system.files import (
    FORMAT_VERSION,
    check_writable,
    read_json,
    replacing,
    set_aside,
    write_json,
    writing_for_user,
)
from procgen_kit.system.machine import usable_cpus
from procgen_kit.system.threads import START_SECONDS, Threads, Watchdog

log = logging.getLogger(__name__)
Result = TypeVar("Result")
_READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)


def with_policy(
    saved: checkpoint.Checkpoint,
    threads: int,
    work: Callable[[Policy], Result],
    conditions: Mapping[str, Any] | None = None,
) -> Result:
    """Does some work with a checkpoint's policy, on threads that are watched for a stall."""
    watchdog = Watchdog("The rollout")
    before = torch.get_num_threads()
    patience = with_conditions(saved.experiment, conditions or {}).config.stall_timeout_s
    try:
        with closing(Threads(1, watchdog)) as thread:
            loading = thread.submit(lambda: Policy.of(saved, watchdog, threads=threads))
            policy = watchdog.wait(loading, max(patience, START_SECONDS))
            policy.experiment = with_conditions(policy.experiment, conditions or {})
            with closing(policy.network.compute.lanes):
                return watchdog.wait(thread.submit(lambda: work(policy)), patience)
    finally:
        torch.set_num_threads(before)


def rollout(
    path: Path,
    episodes: int = 100,
    seed: int = 0,
    level: int | None = None,
    video: Path | None = None,
    threads: int | None = None,
    conditions: Mapping[str, Any] | None = None,
    record: Path | None = None,
    store: str | None = None,
) -> dict[str, Any]:
    """Plays all levels, or one. The best-founded score of a run, as it was trained, is kept in its folder."""
    path = project.find_file(path)
    check_outputs(episodes, video, record)
    saved = checkpoint.find(path)
    conditions = dict(conditions or {})
    cores = threads or usable_cpus()
    experiment = with_conditions(saved.experiment, conditions)
    if store is not None:
        _check_store(path, store, experiment.game)
    levels, name = levels_to_play(experiment, level, conditions)

    def play(policy: Policy) -> tuple[dict[str, Any], list[np.ndarray]]:
        check_envs(policy, film=video is not None)
        with ExitStack() as stack:
            recorder = stack.enter_context(Recorder(record.parent, with_obs=True)) if record else None
            result, clip = score(policy, episodes, seed, cores, levels, recorder)
            if record and recorder:
                recorder.save(record, policy.network.compute.watchdog.beat)
        if name == "unseen levels":
            result["on_training_levels"], _ = score(policy, episodes, seed, cores, levels={})
        return result, clip

    result, clip = with_policy(saved, cores, play, conditions)
    result.update(on=name, conditions=conditions, seed=seed, checkpoint=str(saved.path))
    try:
        if store:
            _store_by_name(folder.score_file(path, store), result)
        elif level is None and not conditions and (path / RECORD).exists():
            _keep(result, clip if experiment.env == PROCGEN else [], saved)
    except OSError as error:
        if error.errno not in _READ_ONLY:
            said = f"The mean return is {result['mean_return']:.2f}, but it could not be stored."
            raise Failed(f"{said} {describe(error)}") from None
        log.warning("%s cannot be written to, so this score is not stored.", path)
    if video:
        with writing_for_user(video) as partial:
            write_video(clip, partial)
    return {"format_version": FORMAT_VERSION, **result}


def levels_to_play(
    experiment: Experiment, level: int | None, conditions: Mapping[str, Any]
) -> tuple[Levels, str]:
    """The levels, and what to call them."""
    env_config = experiment.config.env_config
    if experiment.env != PROCGEN:
        if level is not None:
            raise Refused(f"--level needs a Procgen game, and this run's env is {experiment.env}.")
        return ALL_LEVELS, "its env"
    if env_config["distribution_mode"] == "exploration":
        if level is not None:
            raise Refused("--level: exploration mode has one fixed level. Leave --level out.")
        return ALL_LEVELS, "the one exploration level"
    if level is not None:
        return {"num_levels": 1, "start_level": level}, f"level {level}"
    count = env_config["num_levels"]
    first = env_config["start_level"]
    if not {f"config.env_config.{key}" for key in ALL_LEVELS} & set(conditions):
        return ALL_LEVELS, "unseen levels" if count else "all levels"
    if count:
        return {"num_levels": count, "start_level": first}, f"{count} level(s) from {first}"
    if conditions.get("config.env_config.start_level"):
        raise Refused(
            "--set config.env_config.start_level can have no effect while num_levels is 0, which means all "
            f"levels. Set config.env_config.num_levels too, or play one level with --level {first}."
        )
    return ALL_LEVELS, "all levels"


def check_envs(policy: Policy, film: bool = False) -> None:
    with closing(make_base(policy.experiment, 1, 0)) as envs:
        shape: Any = envs.single_observation_space.shape
        actions = policy.with_wrappers(envs).single_action_space
    if film and (len(shape) != len(FRAME_SHAPE) or shape[-1] != 3):
        raise Refused(f"--video needs RGB frames, and this env's have the shape {shape}.")
    if actions != policy.network.spaces[1]:
        raise Refused(
            f"The policy has the actions {policy.network.spaces[1]}, and {policy.experiment.game} with "
            f"the run's wrappers has {actions}. Score it on the game that it was trained on."
        )


def check_outputs(episodes: int, video: Path | None, record: Path | None) -> None:
    if video:
        check_video_path(video)
        check_writable(video, "--video")
    if record:
        if record.suffix != ".npz" or episodes > MAX_EPISODES:
            raise Refused(
                f"--record {record}: give a name that ends in .npz, and {MAX_EPISODES:,} episodes at most."
            )
        check_writable(record, "--record")


def _check_store(run: Path, name: str, game: str) -> None:
    if not (run / RECORD).exists():
        raise Refused(f"--store keeps a score in a run's folder, and {run} is none. Name the run.")
    check_writable(folder.score_file(run, name), "--store")
    earlier = read_json(folder.score_file(run, name)) or {}
    if earlier.get("game", game) != game:
        raise Refused(
            f"--store {name}: that name holds this run's score on {earlier['game']}. Choose another name, "
            "or score both at once with --set "
            f"config.env_config.env_name={earlier['game'].replace('+', ',')},{game}"
        )


def _store_by_name(path: Path, result: dict[str, Any]) -> None:
    earlier = read_json(path)
    if earlier and any(earlier.get(key) != result[key] for key in ("conditions", "on")):
        set_aside(path, "holds a score under other conditions")
    write_json(path, result)


def _keep(result: dict[str, Any], clip: list[np.ndarray], saved: checkpoint.Checkpoint) -> None:
    """Stores a score, unless one of these weights is stored that has more episodes, or came with them."""
    run = saved.run
    stored = folder.stored_score(run, saved.path)
    if stored and (stored["episodes"] > result["episodes"] or not saved.can_resume):
        log.info("The run keeps its stored score, which is of %d episodes.", stored["episodes"])
        return
    write_json(run / folder.SCORE, result)
    if clip:
        with replacing(run / folder.CLIP) as partial:
            write_short_clip(clip, partial)
    if not (saved.can_resume and saved.experiment.config.loggers):
        return
    if trust.is_trusted(run) or trust.may_feed_loggers(run, saved.experiment):
        with closing(Loggers(run, saved.experiment)) as loggers:
            loggers.send("score", result, str((run / folder.CLIP).resolve()) if clip else None)
    else:
        log.info(
            "This run was not trained here, so its loggers are not run. %s", trust.how_to_trust(run / "code")
        )

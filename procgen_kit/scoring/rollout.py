"""Scores a checkpoint in this process."""

import logging
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, TypeVar

import torch

from procgen_kit.config.games import FRAME_SHAPE
from procgen_kit.config.loader import with_conditions
from procgen_kit.config.schema import PROCGEN, Experiment
from procgen_kit.envs.assembly import make_base, wrap
from procgen_kit.runs import checkpoint, folder
from procgen_kit.runs.loggers import Loggers
from procgen_kit.scoring.policy import Policy
from procgen_kit.scoring.recording import MAX_EPISODES, Recorder
from procgen_kit.scoring.referee import SHORT_CLIP_STEPS
from procgen_kit.scoring.video import check_video_path, write_video
from procgen_kit.system import project
from procgen_kit.system.errors import Refused
from procgen_kit.system.files import FORMAT_VERSION, check_writable, write_json
from procgen_kit.system.machine import usable_cpus
from procgen_kit.system.threads import START_SECONDS, Pulse, Threads

log = logging.getLogger(__name__)
Result = TypeVar("Result")


def with_policy(
    saved: checkpoint.Checkpoint,
    threads: int,
    work: Callable[[Policy], Result],
    conditions: Mapping[str, Any] | None = None,
) -> Result:
    """Does some work with a checkpoint's policy, on threads that are watched for a stall."""
    pulse = Pulse("The rollout")
    before = torch.get_num_threads()
    patience = with_conditions(saved.experiment, conditions or {}).config.stall_timeout_s
    try:
        with closing(Threads(1, pulse)) as thread:
            loading = thread.submit(lambda: Policy.of(saved, pulse, threads=threads))
            policy = pulse.wait(loading, max(patience, START_SECONDS))
            policy.experiment = with_conditions(policy.experiment, conditions or {})
            with closing(policy.network.compute.lanes):
                return pulse.wait(thread.submit(lambda: work(policy)), patience)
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
    _check_outputs(path, episodes, video, record, store)
    saved = checkpoint.find(path)
    conditions = dict(conditions or {})
    cores = threads or usable_cpus()
    experiment = with_conditions(saved.experiment, conditions)
    levels, name = levels_to_play(experiment, level, conditions)

    def play(policy: Policy) -> tuple[dict[str, Any], list[Any]]:
        check_envs(policy, film=video is not None)
        with Recorder(record.parent if record else path) as recorder:
            result, clip = policy.score(episodes, seed, cores, recorder if record else None, **levels)
            if record:
                recorder.save(record, policy.network.compute.pulse.beat)
        if name == "unseen levels":
            result["on_training_levels"] = policy.score(episodes, seed, cores)[0]
        return result, clip

    result, clip = with_policy(saved, cores, play, conditions)
    result.update(on=name, conditions=conditions, seed=seed, checkpoint=str(saved.path))
    if store:
        write_json(folder.score_file(path, store), result)
    elif level is None and not conditions and (path / folder.RECORD).exists():
        _keep(result, clip if experiment.env == PROCGEN else [], saved)
    if video:
        write_video(clip, video)
    return {"format_version": FORMAT_VERSION, **result}


def levels_to_play(
    experiment: Experiment, level: int | None, conditions: Mapping[str, Any]
) -> tuple[dict[str, int], str]:
    """`num_levels` and `start_level`, and what to call them."""
    env_config = experiment.config.env_config
    every = {"num_levels": 0, "start_level": 0}
    if experiment.env != PROCGEN:
        if level is not None:
            raise Refused(f"--level needs a Procgen game, and this run's env is {experiment.env}.")
        return every, "its env"
    if env_config["distribution_mode"] == "exploration":
        if level is not None:
            raise Refused("--level: exploration mode has one fixed level. Leave --level out.")
        return every, "the one exploration level"
    if level is not None:
        return {"num_levels": 1, "start_level": level}, f"level {level}"
    if env_config["num_levels"] and {f"config.env_config.{key}" for key in every} & set(conditions):
        return {key: env_config[key] for key in every}, "{num_levels} level(s) from {start_level}".format(
            **env_config
        )
    return every, "unseen levels" if env_config["num_levels"] else "all levels"


def check_envs(policy: Policy, film: bool = False) -> None:
    with closing(make_base(policy.experiment, 1, 0)) as envs:
        shape: Any = envs.single_observation_space.shape
        actions = wrap(envs, policy.experiment.config.wrappers, policy.trained.games).single_action_space
    if film and (len(shape) != len(FRAME_SHAPE) or shape[-1] != 3):
        raise Refused(f"--video needs RGB frames, and this env's have the shape {shape}.")
    if actions != policy.network.spaces[1]:
        raise Refused(
            f"The policy has the actions {policy.network.spaces[1]}, and {policy.experiment.game} with "
            f"the run's wrappers has {actions}. Score it on the game that it was trained on."
        )


def _check_outputs(
    path: Path, episodes: int, video: Path | None, record: Path | None, store: str | None
) -> None:
    if video:
        check_video_path(video)
        check_writable(video, "--video")
    if record:
        if record.suffix != ".npz" or episodes > MAX_EPISODES:
            raise Refused(
                f"--record {record}: give a name that ends in .npz, and {MAX_EPISODES:,} episodes at most."
            )
        check_writable(record, "--record")
    if store is not None:
        if not (path / folder.RECORD).exists():
            raise Refused(f"--store keeps a score in a run's folder, and {path} is none. Name the run.")
        check_writable(folder.score_file(path, store), "--store")


def _keep(result: dict[str, Any], clip: list[Any], saved: checkpoint.Checkpoint) -> None:
    """Stores a score, unless one of these weights is stored that has more episodes, or came with them."""
    run = saved.run
    stored = folder.stored_score(run, saved.path)
    if stored and (stored["episodes"] > result["episodes"] or not saved.can_resume):
        log.info("The run keeps its stored score, which is of %d episodes.", stored["episodes"])
        return
    with suppress(OSError):  # a read-only run can still be scored
        write_json(run / folder.SCORE, result)
        if clip:
            write_video(clip[:SHORT_CLIP_STEPS], run / folder.CLIP, scale=2)
        if saved.can_resume:  # an exported agent's loggers are its sender's
            with closing(Loggers(run, saved.experiment)) as loggers:
                loggers.send("score", result, str((run / folder.CLIP).resolve()) if clip else None)

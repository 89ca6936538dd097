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
from procgen_kit.scoring.referee import SHORT_CLIP_STEPS
from procgen_kit.scoring.video import check_video_path, write_video
from procgen_kit.system.errors import Refused
from procgen_kit.system.files import FORMAT_VERSION, check_writable, read_json, write_json
from procgen_kit.system.machine import usable_cpus
from procgen_kit.system.threads import START_SECONDS, Pulse, Threads

log = logging.getLogger(__name__)
Result = TypeVar("Result")


def with_policy(saved: checkpoint.Checkpoint, threads: int, work: Callable[[Policy], Result]) -> Result:
    """Does some work with a checkpoint's policy, on threads that are watched for a stall."""
    pulse, patience, before = (
        Pulse("The rollout"),
        saved.experiment.config.stall_timeout_s,
        torch.get_num_threads(),
    )
    try:
        with closing(Threads(1, pulse)) as thread:
            loading = thread.submit(lambda: Policy.of(saved, pulse, threads=threads))
            policy = pulse.wait(loading, max(patience, START_SECONDS))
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
) -> dict[str, Any]:
    """Plays all levels, or one. The best-founded score of a run, as it was trained, is kept in its folder."""
    if video:
        check_video_path(video)
        check_writable(video, "--video")
    saved, conditions, cores = checkpoint.find(path), dict(conditions or {}), threads or usable_cpus()
    experiment = saved.experiment = with_conditions(saved.experiment, conditions)
    env_config, is_procgen = experiment.config.env_config, experiment.env == PROCGEN
    exploring = is_procgen and env_config["distribution_mode"] == "exploration"
    if level is not None and not is_procgen:
        raise Refused(f"--level needs a Procgen game, and this run's env is {experiment.env}.")
    if level is not None and exploring:
        raise Refused("--level: exploration mode has one fixed level. Leave --level out.")
    levels, name = {"num_levels": 0, "start_level": 0}, "all levels" if is_procgen else "its env"
    if level is not None:
        levels, name = {"num_levels": 1, "start_level": level}, f"level {level}"
    elif exploring:
        name = "the one exploration level"
    elif (
        is_procgen
        and env_config["num_levels"]
        and {f"config.env_config.{k}" for k in levels} & set(conditions)
    ):
        levels = {key: env_config[key] for key in levels}
        name = f"{levels['num_levels']} level(s) from {levels['start_level']}"
    limited = name == "all levels" and env_config["num_levels"]

    def play(policy: Policy) -> tuple[dict[str, Any], list[Any]]:
        _check_envs(policy, film=video is not None)
        referee = policy.score(episodes, seed, cores, **levels)
        trained_on = {"on_training_levels": policy.score(episodes, seed, cores).result()} if limited else {}
        return referee.result() | trained_on, referee.clip

    result, clip = with_policy(saved, cores, play)
    result.update(on="unseen levels" if limited else name, conditions=conditions)
    result.update(seed=seed, checkpoint=str(saved.path))
    if level is None and not conditions and (path / folder.RECORD).exists():
        _keep(result, clip if is_procgen else [], path, experiment)
    if video:
        write_video(clip, video)
    return {"format_version": FORMAT_VERSION, **result}


def _check_envs(policy: Policy, film: bool) -> None:
    with closing(make_base(policy.experiment, 1, 0)) as envs:
        shape: Any = envs.single_observation_space.shape
        actions = wrap(envs, policy.experiment.config.wrappers).single_action_space
    if film and (len(shape) != len(FRAME_SHAPE) or shape[-1] != 3):
        raise Refused(f"--video needs RGB frames, and this env's have the shape {shape}.")
    if actions != policy.network.spaces[1]:
        raise Refused(
            f"The policy has the actions {policy.network.spaces[1]}, and {policy.experiment.game} with "
            f"the run's wrappers has {actions}. Score it on the game that it was trained on."
        )


def _keep(result: dict[str, Any], clip: list[Any], run: Path, experiment: Experiment) -> None:
    """Stores a score, unless the stored one is of newer weights, or of these over more episodes."""

    def worth(score: dict[str, Any]) -> tuple[int, int]:
        return folder.step_of(Path(score["checkpoint"])), score["episodes"]

    if (stored := read_json(run / folder.SCORE)) and worth(stored) > worth(result):
        log.info("The run keeps its stored score, which is of %d episodes.", stored["episodes"])
        return
    with suppress(OSError):  # a read-only run can still be scored
        write_json(run / folder.SCORE, result)
        if clip:
            write_video(clip[:SHORT_CLIP_STEPS], run / folder.CLIP, scale=2)
        with closing(Loggers(run, experiment)) as loggers:
            loggers.send("score", result, str((run / folder.CLIP).resolve()) if clip else None)

"""Scores a checkpoint in this process."""

from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from gymnasium.vector import VectorEnv

from procgen_kit.envs.games import FRAME_SHAPE
from procgen_kit.envs.stack import make_base
from procgen_kit.errors import Refused
from procgen_kit.evaluation.policy import Policy
from procgen_kit.evaluation.referee import SHORT_CLIP_STEPS, Referee, play, stream_seed
from procgen_kit.evaluation.video import check_video_path, write_video
from procgen_kit.experiment.schema import PROCGEN
from procgen_kit.files import FORMAT_VERSION, write_json
from procgen_kit.machine import usable_cpus
from procgen_kit.training import checkpoint, folder


def rollout(
    path: Path,
    episodes: int = 100,
    seed: int = 0,
    level: int | None = None,
    video: Path | None = None,
    threads: int | None = None,
) -> dict[str, Any]:
    """Plays all levels, or one. The score of a whole run on all levels is kept in its folder."""
    if video:
        check_video_path(video)
    threads = threads or usable_cpus()
    policy = Policy(checkpoint.find(path), seed, threads)
    experiment = policy.experiment
    env_config, is_procgen = experiment.config.env_config, experiment.env == PROCGEN
    if level is not None and not is_procgen:
        raise Refused(f"--level needs a Procgen game, and this run's env is {experiment.env}.")

    if level is not None and env_config["distribution_mode"] == "exploration":
        raise Refused("--level: exploration mode has one fixed level. Leave --level out.")

    def played(film: Path | None, **levels: int) -> Referee:
        def make(num_envs: int, env_seed: int) -> VectorEnv:
            return make_base(experiment, num_envs, env_seed, threads, **(levels if is_procgen else {}))

        with closing(Referee(make, episodes, seed)) as referee:
            shape: Any = referee.single_observation_space.shape
            if film and (len(shape) != len(FRAME_SHAPE) or shape[-1] != 3):
                raise Refused(f"--video needs RGB frames, and this env's have the shape {shape}.")
            play(policy, referee, stream_seed("actions", seed))
        return referee

    mode = env_config.get("distribution_mode", "")
    referee = played(video, num_levels=int(level is not None), start_level=level or 0)
    result = referee.result(experiment.game, mode)
    if is_procgen and env_config["num_levels"] and level is None:
        result["on_training_levels"] = played(None).result(experiment.game, mode)
    result.update(seed=seed, checkpoint=str(policy.checkpoint))
    if level is None and (path / folder.RECORD).exists():
        with suppress(OSError):  # a read-only run can still be scored
            write_json(path / folder.SCORE, result)
            if is_procgen:
                write_video(referee.clip[:SHORT_CLIP_STEPS], path / folder.CLIP, scale=2)
    if video:
        write_video(referee.clip, video)
    return {"format_version": FORMAT_VERSION, **result}

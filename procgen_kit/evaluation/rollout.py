"""Scores a checkpoint in this process."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from gymnasium.vector import VectorEnv

from procgen_kit.envs.games import FRAME_SHAPE
from procgen_kit.envs.stack import make_base
from procgen_kit.errors import Refused
from procgen_kit.evaluation.policy import Policy
from procgen_kit.evaluation.referee import Referee, play, stream_seed
from procgen_kit.evaluation.video import check_video_path, write_video
from procgen_kit.experiment.schema import PROCGEN
from procgen_kit.files import FORMAT_VERSION, write_json
from procgen_kit.machine import usable_cpus
from procgen_kit.training import checkpoint
from procgen_kit.training.folder import RECORD

log = logging.getLogger(__name__)
RESULT = "rollout.json"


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

    def score(film: Path | None, **levels: int) -> dict[str, Any]:
        def make(num_envs: int, env_seed: int) -> VectorEnv:
            return make_base(experiment, num_envs, env_seed, threads, **(levels if is_procgen else {}))

        referee = Referee(make, episodes, seed)
        try:
            shape: Any = referee.single_observation_space.shape
            if film and (len(shape) != len(FRAME_SHAPE) or shape[-1] != 3):
                raise Refused(f"--video needs RGB frames, and this env's have the shape {shape}.")
            play(policy, referee, stream_seed("actions", seed))
        finally:
            referee.close()
        if film:
            write_video(referee.clip, film)
        return referee.result(experiment.game, env_config.get("distribution_mode", ""))

    result = score(video, num_levels=int(level is not None), start_level=level or 0)
    if is_procgen and env_config["num_levels"] and level is None:
        result["on_training_levels"] = score(None)
    result.update(seed=seed, checkpoint=str(policy.checkpoint))
    if level is None and (path / RECORD).exists():
        with suppress(OSError):  # a read-only run can still be scored
            write_json(path / RESULT, result)
    return {"format_version": FORMAT_VERSION, **result}

"""Lets any player play some episodes of each of its games, under a referee."""

from collections.abc import Mapping
from contextlib import closing
from functools import partial
from typing import Any, Protocol

import numpy as np

from procgen_kit.acting.actor import Watcher
from procgen_kit.config.schema import Experiment
from procgen_kit.envs.assembly import make_base
from procgen_kit.scoring.recording import Recorder
from procgen_kit.scoring.referee import Referee, combined, stream_seed

Levels = Mapping[str, int]  # `num_levels` and `start_level`, or nothing for those that it trained on
ALL_LEVELS: Levels = {"num_levels": 0, "start_level": 0}


class Player(Protocol):
    experiment: Experiment  # says which games it is scored on

    def play(self, envs: Any, seed: int, watch: Watcher | None = None) -> None:
        """Acts until `envs.playing` says that every env has filled its quota."""


def referee_for(
    experiment: Experiment, game: str, episodes: int, seed: int, threads: int, levels: Levels
) -> Referee:
    options: Any = {"env_name": game, **levels} if experiment.games else {}
    mode = experiment.config.env_config.get("distribution_mode", "easy")
    return Referee(partial(make_base, experiment, threads=threads, **options), episodes, seed, game, mode)


def score(
    player: Player, episodes: int, seed: int, threads: int, levels: Levels, recorder: Recorder | None = None
) -> tuple[dict[str, Any], list[np.ndarray]]:
    """The result of so many episodes of each game, and a clip."""
    results = []
    clip = []
    for game in player.experiment.games or [player.experiment.game]:
        with closing(referee_for(player.experiment, game, episodes, seed, threads, levels)) as referee:
            player.play(
                referee, stream_seed("actions", seed), partial(recorder.watch, referee) if recorder else None
            )
        results.append(referee.result())
        clip += referee.clip
    return combined(results), clip

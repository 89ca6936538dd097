"""Gives Gymnasium an id for each game. It imports neither torch nor EnvPool."""

import gymnasium

from procgen_kit.config.games import GAMES


def register_games() -> None:
    for game in GAMES:
        if f"procgen-{game}-v0" not in gymnasium.registry:
            gymnasium.register(
                f"procgen-{game}-v0",
                entry_point="procgen_kit.envs.standard:Game",
                vector_entry_point="procgen_kit.envs.standard:Games",
                kwargs={"env_name": game},
            )

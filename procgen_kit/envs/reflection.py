"""Makes more training levels of a few, by showing each episode in a mirror."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from procgen_kit.config.games import FRAME_SHAPE, MIRRORS, NUM_ACTIONS
from procgen_kit.envs.wrappers import Step


class View(NamedTuple):
    pixels: np.ndarray  # for each value of the frame that is shown, its place in the game's frame
    moves: np.ndarray  # the game's action for each of the agent's, by left to right, then by down to up


def views_of(game: str) -> list[View]:
    """The game as it is, and in each combination of its mirrors."""
    views = [View(np.arange(np.prod(FRAME_SHAPE)).reshape(FRAME_SHAPE), np.arange(9).reshape(3, 3))]
    mirrors = MIRRORS.get(game, ())
    if "left-right" in mirrors:
        views += [View(pixels[:, ::-1], moves[::-1]) for pixels, moves in views]
    if "up-down" in mirrors:
        views += [View(pixels[::-1], moves[:, ::-1]) for pixels, moves in views]
    if "diagonal" in mirrors:  # left becomes up, and right becomes down
        views += [View(pixels.swapaxes(0, 1), moves[::-1, ::-1].T) for pixels, moves in views]
    return [View(pixels.copy(), moves) for pixels, moves in views]


class Reflected(VectorWrapper):
    """Draws a view for each episode. Moves are reflected with the frames, so "left" still looks like left."""

    def __init__(self, env: VectorEnv, games: Sequence[str], seed: int) -> None:
        """`games` has the game of each env."""
        super().__init__(env)
        by_game = {game: views_of(game) for game in set(games)}
        self._choices = [by_game[game] for game in games]
        self._pixels = [views[0].pixels for views in self._choices]
        self._actions = np.tile(np.arange(NUM_ACTIONS), (env.num_envs, 1))
        self._rng = np.random.default_rng(seed)

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        self._draw(np.ones(self.num_envs, bool))
        return self._shown(obs), info

    def step(self, actions: Any) -> Step:
        played = self._actions[np.arange(self.num_envs), self.unwrapped.checked(actions)]
        obs, rewards, terminated, truncated, info = self.env.step(played)
        self._draw(terminated | truncated)
        return self._shown(obs), rewards, terminated, truncated, info

    def _draw(self, starting: np.ndarray) -> None:
        for index in np.flatnonzero(starting):
            views = self._choices[index]
            pixels, moves = views[self._rng.integers(len(views))]
            self._pixels[index] = pixels
            self._actions[index, : moves.size] = moves.ravel()

    def _shown(self, obs: np.ndarray) -> np.ndarray:
        shown = np.empty_like(obs)
        for frame, pixels, out in zip(obs, self._pixels, shown, strict=True):
            frame.take(pixels, out=out, mode="clip")  # the default mode would make a copy, to check it
        return shown

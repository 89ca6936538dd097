"""Facts about the 16 games, and their options."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from procgen_kit.config.settings import setting

GameName = Literal[
    "bigfish", "bossfight", "caveflyer", "chaser", "climber", "coinrun", "dodgeball", "fruitbot",
    "heist", "jumper", "leaper", "maze", "miner", "ninja", "plunder", "starpilot",
]  # fmt: skip
Mode = Literal["easy", "hard", "extreme", "memory", "exploration"]
MAX_LEVEL = 2**31 - 2
NUM_ACTIONS = 15
NOOP = 4
FRAME_SHAPE = (64, 64, 3)
FRAMES_PER_SECOND = 15
MOVE_NAMES = ("left+down", "left", "left+up", "down", "no-op", "up", "right+down", "right", "right+up")
SPECIAL_KEYS = ("D", "A", "W", "S", "Q", "E")  # of the original package, for the other six actions
# What those six do, in the games that use any.
_SPECIAL_NAMES = {
    "bossfight": ("fire",),
    "caveflyer": ("fire",),
    "dodgeball": ("throw",),
    "fruitbot": ("throw a key",),
    "ninja": ("throw ahead", "throw up and ahead", "throw up", "throw down and ahead"),
    "plunder": ("fire",),
    "starpilot": ("fire right", "fire left"),
}
# The games in which "up" and "down" do not move the player that way.
_VERTICAL_NAMES = {
    **{game: {"up": "jump"} for game in ("climber", "coinrun", "jumper", "ninja")},
    "caveflyer": {"up": "thrust", "down": "reverse", "left": "turn left", "right": "turn right"},
}
# Nothing kills the player here. Plunder ends when its own timer runs out, which shots speed up.
CANNOT_DIE = ("heist", "maze", "plunder")
# The mirrors in which a game's levels look like other levels of it. Coinrun and ninja lead to the right,
# under gravity, and plunder shows its target in one corner.
MIRRORS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("chaser", "dodgeball", "heist", "maze"), ("left-right", "up-down", "diagonal")),
    **dict.fromkeys(
        ("bossfight", "caveflyer", "climber", "fruitbot", "jumper", "leaper", "miner"), ("left-right",)
    ),
    "bigfish": ("left-right", "up-down"),
    "starpilot": ("up-down",),
}
_STEP_LIMITS = {"bigfish": 6000, "bossfight": 4000, "leaper": 500, "maze": 500, "plunder": 4000}


class Game(NamedTuple):
    easy: tuple[float, float]  # the competition's blind and maximum returns
    hard: tuple[float, float]
    extra_modes: tuple[Mode, ...]
    actions: tuple[int, ...]  # one of each set of actions that do the same


_MOVES = tuple(range(9))
_JUMPS = (1, 2, 4, 5, 7, 8)
_GRID = (1, 3, 4, 5, 7)
_SLIDES = (1, 4, 7, 9)
GAMES: dict[str, Game] = {
    "bigfish": Game((1, 40), (0, 40), (), _MOVES),
    "bossfight": Game((0.5, 13), (0.5, 13), (), (*_MOVES, 9)),
    "caveflyer": Game((3.5, 12), (2, 13.4), ("memory", "exploration"), (*_MOVES, 9)),
    "chaser": Game((0.5, 13), (0.5, 14.2), ("extreme",), _MOVES),
    "climber": Game((2, 12.6), (1, 12.6), ("exploration",), _JUMPS),
    "coinrun": Game((5, 10), (5, 10), ("exploration",), _MOVES),
    "dodgeball": Game((1.5, 19), (1.5, 19), ("extreme", "memory"), (*_MOVES, 9)),
    "fruitbot": Game((-1.5, 32.4), (-0.5, 27.2), (), _SLIDES),
    "heist": Game((3.5, 10), (2, 10), ("memory", "exploration"), _MOVES),
    "jumper": Game((1, 10), (1, 10), ("memory", "exploration"), _JUMPS),
    "leaper": Game((1.5, 10), (1.5, 10), ("extreme", "exploration"), _GRID),
    "maze": Game((5, 10), (4, 10), ("memory", "exploration"), _GRID),
    "miner": Game((1.5, 13), (1.5, 20), ("memory",), _GRID),
    "ninja": Game((3.5, 10), (2, 10), ("exploration",), (*_JUMPS, 9, 10, 11, 12)),
    "plunder": Game((4.5, 30), (3, 30), (), _SLIDES),
    "starpilot": Game((2.5, 64), (1.5, 35), ("extreme",), (*_MOVES, 9, 10)),
}


# Round 2's private games are in no package, so they can be scored but not played. Easy mode only.
PRIVATE_GAMES: dict[str, tuple[float, float]] = {
    "caterpillar": (8.25, 24),
    "gemjourney": (1.1, 16),
    "hovercraft": (0.2, 18),
    "safezone": (0.2, 10),
}


def step_limit(game: str, mode: str) -> int:
    """The steps after which the game ends an episode."""
    return 2000 if (game, mode) == ("jumper", "memory") else _STEP_LIMITS.get(game, 1000)


def action_name(games: Iterable[str], action: int) -> str:
    """What an action does in these games."""
    return " / ".join(dict.fromkeys(_action_name(game, action) for game in games))


def _action_name(game: str, action: int) -> str:
    if action < len(MOVE_NAMES):
        return "+".join(
            _VERTICAL_NAMES.get(game, {}).get(part, part) for part in MOVE_NAMES[action].split("+")
        )
    special = action - len(MOVE_NAMES)
    names = _SPECIAL_NAMES.get(game, ())
    return names[special] if special < len(names) else f"spare key {SPECIAL_KEYS[special]}"


def distinct_actions(games: Iterable[str]) -> list[int]:
    """The actions that differ in any of these games."""
    return sorted({action for game in games for action in GAMES[game].actions})


def normalize(game: str, mode: str, value: float) -> float | None:
    """The competition's score for a return: 0 is a blind policy, 1 the maximum. Not clipped."""
    if game in PRIVATE_GAMES and mode == "easy":
        blind, best = PRIVATE_GAMES[game]
    elif game in GAMES and mode in ("easy", "hard"):
        blind, best = getattr(GAMES[game], mode)
    else:
        return None
    return float((value - blind) / (best - blind))


@dataclass
class EnvConfig:
    env_name: GameName | list[GameName] = setting("coinrun", "The game, or a list of games.")
    distribution_mode: Mode = setting("easy", "Every game has `easy` and `hard`.")
    num_levels: int = setting(0, "The number of training levels. 0 uses all of them.", ge=0, le=MAX_LEVEL)
    start_level: int = setting(0, "The first of `num_levels` levels.", ge=0, le=MAX_LEVEL)
    center_agent: bool = setting(True, "The view follows the agent.")
    paint_vel_info: bool = setting(False, "Paints the agent's velocity into a corner.")
    use_backgrounds: bool = setting(True, "`false` leaves the background black.")
    use_generated_assets: bool = setting(False, "Random sprites in place of the drawn ones.")
    use_monochrome_assets: bool = setting(False, "Plain rectangles in place of sprites.")
    restrict_themes: bool = setting(False, "Uses one theme of sprites only.")

    def __post_init__(self) -> None:
        if len(self.games) == 1:
            self.env_name = self.games[0]

    @property
    def games(self) -> list[GameName]:
        return self.env_name if isinstance(self.env_name, list) else [self.env_name]

    def conflicts(self) -> list[tuple[str, str, str]]:
        found = []
        if not self.games or len(set(self.games)) < len(self.games):
            found.append(("env_name", "needs different games", "Write it like [coinrun, miner]."))
        for game in self.games:
            if self.distribution_mode not in (modes := ("easy", "hard", *GAMES[game].extra_modes)):
                problem = f"{game} has no {self.distribution_mode} mode"
                found.append(("distribution_mode", problem, f"Use one of: {', '.join(modes)}."))
        if self.distribution_mode == "exploration" and (self.num_levels or self.start_level):
            problem = "exploration mode has one fixed level"
            found.append(("distribution_mode", problem, "Set num_levels and start_level to 0."))
        if self.start_level + self.num_levels > MAX_LEVEL + 1:
            found.append(("num_levels", f"the last level is {MAX_LEVEL}", "Lower start_level."))
        return found

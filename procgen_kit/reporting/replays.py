"""Packs recorded episodes for the script of the `inspect` page, within a budget of frames."""

import io
from typing import Any

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

from procgen_kit.reporting.html import inline
from procgen_kit.scoring.examination import Examination

MAX_FRAMES = 3000  # in a page, at about 3 kB each
LAST_STEPS = 60  # how an episode ended is always shown in full
SHEET_COLUMNS = 50


def replays(agents: list[Examination], indices: list[int]) -> dict[int, list[dict[str, Any]]]:
    """Each agent's episode at each index. Long episodes lose frames evenly, and short ones none."""
    lengths = np.array([len(agent.episodes[index].steps) for agent in agents for index in indices])
    most = max(size for size in range(MAX_FRAMES + 1) if np.minimum(lengths, size).sum() <= MAX_FRAMES)
    found: dict[int, list[dict[str, Any]]] = {index: [] for index in indices}
    for agent in agents:
        episodes = [agent.episodes[index] for index in indices]
        shown = [_shown_steps(len(episode.steps), most) for episode in episodes]
        rows = [episode.steps[steps] for episode, steps in zip(episodes, shown, strict=True)]
        frames = rows[0]["frames"]
        is_picture = frames.dtype == np.uint8 and frames.shape[3:] == (3,)
        has_overlay = is_picture and rows[0]["obs"].ndim == 4
        heats = agent.saliencies(rows) if has_overlay else [None] * len(rows)
        for index, episode, steps, row, heat in zip(indices, episodes, shown, rows, heats, strict=True):
            found[index].append(
                {
                    "steps": steps.tolist(),
                    "size": frames.shape[1:3],
                    "frames": _sheet(row["frames"]) if is_picture else None,
                    "heat": None if heat is None else _sheet(_smoothed(heat)),
                    "actions": row["actions"].tolist(),
                    "chances": _numbers(agent.probabilities(episode)[steps]),
                    "values": _numbers(agent.values(episode)),
                    "returns": _numbers(agent.returns(episode)),
                    "rewards": _numbers(episode["rewards"]),
                    "surprises": agent.surprises(episode),
                    "ending": episode.played.outcome,
                }
            )
    return found


def _shown_steps(count: int, most: int) -> np.ndarray:
    if count <= most:
        return np.arange(count)
    early = np.linspace(0, count - LAST_STEPS, most - LAST_STEPS, endpoint=False).astype(int)
    return np.concatenate([early, np.arange(count - LAST_STEPS, count)])


def _smoothed(heat: np.ndarray) -> np.ndarray:
    """Each frame's on a scale of its own. Squaring lets the strongest places stand out."""
    blurred = gaussian_filter(np.nan_to_num(heat), (0, 1.2, 1.2))
    return np.asarray(255 * (blurred / blurred.max((1, 2), keepdims=True).clip(1e-20)) ** 2, np.uint8)


def _sheet(frames: np.ndarray) -> str:
    """One picture of them all, row after row."""
    padded = np.concatenate([frames, np.zeros((-len(frames) % SHEET_COLUMNS, *frames.shape[1:]), np.uint8)])
    rows = [np.hstack(list(row)) for row in np.split(padded, len(padded) // SHEET_COLUMNS)]
    picture = io.BytesIO()
    Image.fromarray(np.vstack(rows)).save(
        picture, "JPEG", quality=80 if frames.ndim == 4 else 50, subsampling=0, optimize=True
    )
    return inline("image/jpeg", picture.getvalue())


def _numbers(values: np.ndarray) -> Any:
    return np.nan_to_num(values.astype(float)).round(3).tolist()

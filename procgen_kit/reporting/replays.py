"""Packs recorded episodes for the script of the `inspect` page, within a budget of frames."""

import io
from typing import Any

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

from procgen_kit.reporting.html import inline
from procgen_kit.scoring.examination import Examination, Pictures
from procgen_kit.scoring.recording import Episode

MAX_FRAMES = 3000  # in a page, at about 3 kB each
LAST_STEPS = 45  # how an episode ended is always shown in full
SHEET_COLUMNS = 50


def replays(agents: list[Examination], indices: list[int]) -> dict[int, list[dict[str, Any]]]:
    """Each agent's episode at each index. Long episodes lose frames evenly, and short ones none."""
    lengths = np.array([len(agent.episodes[index]) for agent in agents for index in indices])
    most = max(size for size in range(MAX_FRAMES + 1) if np.minimum(lengths, size).sum() <= MAX_FRAMES)
    found: dict[int, list[dict[str, Any]]] = {index: [] for index in indices}
    for agent in agents:
        shown = {index: _shown_steps(agent, agent.episodes[index], most) for index in indices}
        pictures = agent.pictures(shown)
        for index, steps in shown.items():
            found[index].append(_packed(agent, agent.episodes[index], steps, pictures[index]))
    return found


def _packed(agent: Examination, episode: Episode, steps: np.ndarray, pictures: Pictures) -> dict[str, Any]:
    frames = pictures.frames
    is_picture = frames.dtype == np.uint8 and frames.shape[3:] == (3,)
    return {
        "steps": steps.tolist(),
        "size": frames.shape[1:3],
        "frames": _sheet(frames) if is_picture else None,
        "heat": _sheet(_smoothed(pictures.heat)) if is_picture and pictures.heat is not None else None,
        "actions": episode["actions"][steps].tolist(),
        "chances": _numbers(agent.probabilities(episode)[steps]),
        "values": _numbers(agent.values(episode)),
        "returns": _numbers(agent.returns(episode)),
        "rewards": _numbers(episode["rewards"]),
        "clipping": agent.clipping(episode),
        "surprises": agent.surprises(episode),
        "ending": episode.played.outcome,
    }


def _shown_steps(agent: Examination, episode: Episode, most: int) -> np.ndarray:
    """The ending, every reward and every surprise, and as many others as there is room for."""
    count = len(episode)
    if count <= most:
        return np.arange(count)
    marked = [*np.flatnonzero(episode["rewards"]), *agent.surprises(episode)]
    kept = np.union1d(marked, np.arange(count - LAST_STEPS, count)).astype(int)
    room = max(most - len(kept), LAST_STEPS)
    return np.union1d(kept, np.linspace(0, count - LAST_STEPS, room, endpoint=False).astype(int))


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

"""Random changes to a batch of `[N, H, W, C]` frames, made on the frames' own device."""

import torch
from torch import Tensor

from procgen_kit.config.keys import Augment


def augment(frames: Tensor, config: Augment, rng: torch.Generator) -> Tensor:
    """New frames: each is shifted with its edges repeated, then has one box painted over."""
    count, height, width, channels = frames.shape
    device = frames.device
    rows = torch.arange(height, device=device)[None, :, None]
    columns = torch.arange(width, device=device)[None, None, :]

    def draw(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high + 1, (count, 1, 1, *shape), generator=rng, device=device)

    if shift := config.translate:
        y = (rows + draw(-shift, shift)).clamp(0, height - 1)
        x = (columns + draw(-shift, shift)).clamp(0, width - 1)
        first = torch.arange(count, device=device)[:, None, None] * height * width
        pixels = frames.reshape(-1, channels).index_select(0, (first + y * width + x).flatten())
        frames = pixels.view(frames.shape)
    if size := config.cutout:
        top = draw(0, height - 1)
        left = draw(0, width - 1)
        in_rows = (rows >= top) & (rows < top + draw(1, size))
        in_columns = (columns >= left) & (columns < left + draw(1, size))
        colour = draw(0, 255, channels).to(frames.dtype)
        frames = torch.where((in_rows & in_columns)[..., None], colour, frames)
    return frames

"""A first convolution that sees whitened frames, at no cost for each frame.

Nearly all of a frame's variance is in its still, smooth background, and gradients follow the variance.
So a small sprite is learnt late, or never. A fixed linear filter evens that out. It is applied to the
kernels, which gives the same result as applying it to every patch of every frame.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from procgen_kit import Refused

COLOURS = 3
GAIN = 2.0  # of the finest grey detail that stands still
MOTION_GAIN = 8.0  # of what differs between the stacked frames, over what they share
COLOUR_GAIN = 2.0  # of hue, over brightness
DETAIL_POWER = 0.7  # a spatial frequency's gain grows with this power of it, between these two:
LOWEST_FREQUENCY = 0.05
HIGHEST_FREQUENCY = 0.55


class WhitenedConv2d(nn.Conv2d):
    whitening: Tensor

    def __init__(self, depth: int, width: int, size: int, stride: int, padding: int) -> None:
        if depth % COLOURS:
            raise Refused(
                f"`whiten` needs stacked RGB frames, and the wrappers give {depth} channel(s). "
                "Set config.model.custom_model_config.whiten to false."
            )
        super().__init__(depth, width, size, stride, padding)
        channels = torch.kron(_contrast(depth // COLOURS, MOTION_GAIN), _contrast(COLOURS, COLOUR_GAIN))
        self.register_buffer("whitening", GAIN * torch.kron(channels, _sharpening(size)), persistent=False)

    def forward(self, frames: Tensor) -> Tensor:
        with torch.autocast(frames.device.type, enabled=False):
            kernels = (self.weight.flatten(1) @ self.whitening).view(self.weight.shape)
        kernels = kernels.contiguous(memory_format=torch.channels_last)
        return functional.conv2d(frames, kernels, self.bias, self.stride, self.padding)


def _contrast(count: int, gain: float) -> Tensor:
    """The matrix that keeps the mean of `count` values, and multiplies their differences from it."""
    mean = torch.full((count, count), 1 / count)
    return mean + gain * (torch.eye(count) - mean)


def _sharpening(size: int) -> Tensor:
    """The matrix that damps the low frequencies of a square patch, by a discrete cosine transform."""
    frequencies = torch.arange(size) / size
    cosines = functional.normalize(torch.cos(torch.pi * torch.outer(frequencies, torch.arange(size) + 0.5)))
    basis = torch.kron(cosines, cosines)
    radii = torch.hypot(frequencies[:, None], frequencies).flatten()
    gains = ((radii + LOWEST_FREQUENCY) / HIGHEST_FREQUENCY).clamp(max=1) ** DETAIL_POWER
    return basis.T @ torch.diag(gains) @ basis

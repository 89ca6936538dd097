"""What in a frame a policy depends on: the gradient saliency of Simonyan et al. (2014)."""

import numpy as np
import torch

from procgen_kit.learning import contract
from procgen_kit.learning.network import Network
from procgen_kit.learning.tensors import to_tensor

CHUNK = 64


def saliency(network: Network, steps: dict[str, np.ndarray]) -> np.ndarray | None:
    """For recorded steps, `[N, H, W]`: how fast each pixel changes the lead of the likeliest action's logit.

    A recurrent model's memory is taken as it was. None if the model passes no gradient to its frames.
    """

    def of_chunk(start: int) -> np.ndarray:
        device = network.compute.device
        inputs = {key: to_tensor(rows[start : start + CHUNK], device=device) for key, rows in steps.items()}
        frames = inputs["obs"] = inputs["obs"].float().requires_grad_()
        network.compute.watchdog.beat()
        with (
            torch.enable_grad(),
            torch.backends.cudnn.flags(enabled=False),
        ):  # its RNNs have no gradient when scored
            logits = contract.call(network.model_of_this_thread().eval(), inputs)["logits"]
            lead = logits.amax(-1) - logits.nan_to_num(neginf=0).mean(-1)
            (gradient,) = torch.autograd.grad(lead.sum(), frames)
        return gradient.abs().amax(-1).cpu().numpy()

    try:
        return np.concatenate(list(network.compute.lanes.map(of_chunk, range(0, len(steps["obs"]), CHUNK))))
    except (RuntimeError, TypeError, IndexError):  # it needs whole numbers, or ignores its frames
        return None

"""A model's outputs on fixed inputs, which tell whether edited code computes the same."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from procgen_kit.config.schema import Experiment
from procgen_kit.learning import contract
from procgen_kit.learning.tensors import CPU

Fingerprint = dict[str, list[float]]
ROWS = 8
TOLERANCE = 1e-3  # of an output's largest value: processors round apart


def take(
    experiment: Experiment, spaces: contract.Spaces, weights: Mapping[str, Tensor]
) -> Fingerprint | None:
    """In float32 on the CPU. None if the model cannot run there, or on made-up frames."""
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            model = contract.build_model(experiment.config.model, spaces, CPU, experiment.load)
            model.load_state_dict(weights)
            outputs = contract.call(model, _inputs(model, spaces))
            named = [name for name in ("logits", "values", "memory") if name in outputs]
            return {
                name: outputs[name].float().nan_to_num(0, 0, 0).flatten()[:128].tolist() for name in named
            }
    except Exception:
        return None


def matches(stored: Fingerprint | None, now: Fingerprint | None) -> bool:
    if not stored or not now or stored.keys() != now.keys():
        return False
    return all(
        len(values) == len(now[name])
        and np.allclose(values, now[name], rtol=0, atol=TOLERANCE * np.abs(values).max(initial=1e-3))
        for name, values in stored.items()
    )


def _inputs(model: torch.nn.Module, spaces: contract.Spaces) -> dict[str, Tensor]:
    """Noise of several strengths, from dark frames to the whole range."""
    space = spaces[0]
    low = np.clip(space.low.astype(float), -255, 255)
    high = np.clip(space.high.astype(float), -255, 255)
    strengths = np.linspace(0.125, 1, ROWS).reshape(-1, *[1] * len(space.shape))
    noise = np.random.RandomState(0).random_sample((ROWS, *space.shape))  # a stream that NumPy never changes
    inputs = {"obs": torch.from_numpy((strengths * (low + noise * (high - low))).astype(space.dtype))}
    if (size := contract.memory_size(model)) is not None:
        steps = torch.arange(ROWS).view(2, -1)
        inputs["memory"] = torch.full((2, size), 0.1)
        inputs["starts"] = steps == 2
        inputs["prev_actions"] = steps % int(spaces[1].n)
        inputs["prev_rewards"] = steps / 2 - 1.5
    return inputs

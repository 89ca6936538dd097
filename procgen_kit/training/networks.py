"""Builds the model that an experiment names."""

from typing import Any

import numpy as np
import torch

from procgen_kit.errors import Refused
from procgen_kit.experiment.schema import Experiment
from procgen_kit.learning.network import Network
from procgen_kit.project import import_target, model_target


def build_network(experiment: Experiment, spaces: tuple[Any, Any], gpu: bool, threads: int) -> Network:
    config = experiment.config
    model_class = import_target(model_target(config.model.custom_model))
    if not (isinstance(model_class, type) and issubclass(model_class, torch.nn.Module)):
        raise Refused(f"{config.model.custom_model} is no torch.nn.Module.")
    observations, actions = spaces
    return Network(
        model_class(observations, actions, **config.model.custom_model_config),
        np.zeros(observations.shape, observations.dtype),
        int(actions.n),
        torch.device("cuda", 0) if gpu else torch.device("cpu"),
        threads,
        config.precision,
        config.torch_compile,
    )


def derive_seed(*parts: int) -> int:
    """A seed for one role in one stretch of a run, independent of every other."""
    return int(np.random.SeedSequence([len(parts), *parts]).generate_state(1)[0])

"""Small learners and batches, for tests that need no envs."""

import copy

import numpy as np
import torch
from gymnasium import spaces

from models import impala_cnn
from procgen_kit.learning.contract import place
from procgen_kit.learning.learner import Learner
from procgen_kit.learning.network import Compute, Network

FRAME = (16, 16, 3)


def network(threads=1, model=None, frame=FRAME, **compute):
    torch.manual_seed(0)
    observations, compute = spaces.Box(0, 255, frame, np.uint8), Compute(**compute)
    model = model or impala_cnn.Model(observations, spaces.Discrete(4), (4, 4), hidden=16)
    actions = spaces.Discrete(getattr(model, "num_actions", 4))
    return Network.checked(place(model, compute.device), (observations, actions), compute, threads)


def learner(agent, net=None, **config):
    sizes = {"train_batch_size": 24, "rollout_fragment_length": 4, "sgd_minibatch_size": None}
    return Learner(agent, agent.Config(**sizes | config), net or network())


def weights_of(learner):
    return copy.deepcopy(learner.network.model.state_dict())


def random_batch(rows=6, length=4, frame=FRAME, actions=4, seed=1, device="cpu"):
    rng = torch.Generator().manual_seed(seed)
    batch = {
        "obs": torch.randint(256, (rows, length, *frame), dtype=torch.uint8, generator=rng),
        "actions": torch.randint(actions, (rows, length), generator=rng),
        "dones": torch.rand(rows, length, generator=rng) < 0.2,
        "logits": torch.randn(rows, length, actions, generator=rng),
        "last_obs": torch.randint(256, (rows, *frame), dtype=torch.uint8, generator=rng),
        "games": torch.zeros(rows, length, dtype=torch.int64),
        "last_value": torch.randn(rows, generator=rng),
        **{
            key: torch.randn(rows, length, generator=rng)
            for key in ("rewards", "values", "discounted_returns")
        },
    }
    return {key: tensor.to(device) for key, tensor in batch.items()}

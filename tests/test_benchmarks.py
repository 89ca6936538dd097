import copy

import numpy as np
import torch

from agents import impala
from benchmarks import plain
from procgen_kit.learning.network import Network


def test_the_peers_update_is_the_kits():
    """Or the benchmarks would compare different work."""
    torch.manual_seed(0)
    model, batch = plain.make_model(), plain.empty_batch(2)
    batch["rewards"].normal_()
    agent = impala.Agent(impala.Config(), Network(copy.deepcopy(model), np.zeros(plain.FRAME, np.uint8), 15))
    plain.update(model, torch.optim.Adam(model.parameters()), batch, chunk=32)
    agent._learn(batch, 0, 0)
    torch.testing.assert_close(
        *([p.grad for p in each.parameters()] for each in (model, agent._network.model))
    )

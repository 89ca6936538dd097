"""The experiment's model, as an RLModule."""

import copy
from typing import Any

from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import (
    TARGET_NETWORK_ACTION_DIST_INPUTS,
    TargetNetworkAPI,
    ValueFunctionAPI,
)
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import Tensor, nn

from procgen_kit.config.schema import Experiment
from procgen_kit.learning import contract
from procgen_kit.learning.tensors import CPU, Batch


class Module(TorchRLModule, ValueFunctionAPI, TargetNetworkAPI):
    def setup(self) -> None:
        experiment = Experiment.stored(self.model_config["experiment"], "experiment")
        self.model = contract.build_model(
            experiment.config.model, (self.observation_space, self.action_space), CPU
        )

    def _forward(self, batch: Batch, **kwargs: Any) -> Batch:
        return {Columns.ACTION_DIST_INPUTS: _outputs(self.model, batch, training=False)["logits"]}

    def _forward_train(self, batch: Batch, **kwargs: Any) -> Batch:
        """RLlib hands the embeddings back to `compute_values`, so the model runs once."""
        outputs = _outputs(self.model, batch, training=True)
        return {Columns.ACTION_DIST_INPUTS: outputs["logits"], Columns.EMBEDDINGS: outputs["values"]}

    def compute_values(self, batch: Batch, embeddings: Tensor | None = None) -> Tensor:
        return _outputs(self.model, batch, training=False)["values"] if embeddings is None else embeddings

    def get_state(self, *args: Any, inference_only: bool = False, **kwargs: Any) -> dict[str, Any]:
        state = super().get_state(*args, inference_only=inference_only, **kwargs)
        return {
            key: value for key, value in state.items() if not (inference_only and key.startswith("target."))
        }

    # For APPO.

    def make_target_networks(self) -> None:
        self.target = copy.deepcopy(self.model).requires_grad_(False)

    def get_target_network_pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        return [(self.model, self.target)]

    def forward_target(self, batch: Batch) -> Batch:
        return {TARGET_NETWORK_ACTION_DIST_INPUTS: _outputs(self.target, batch, training=False)["logits"]}


def _outputs(model: nn.Module, batch: Batch, training: bool) -> Batch:
    if model.training != training:
        contract.set_mode(model, training)
    outputs = contract.call(model, {"obs": batch[Columns.OBS]})
    return {"values": outputs["logits"].new_zeros(len(outputs["logits"])), **outputs}

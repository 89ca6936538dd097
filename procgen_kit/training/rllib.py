"""The kit's RLlib module, learner and runner. Each is a thin shell around code without Ray."""

import ctypes
import os
import signal
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.columns import Columns
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.env_runner import EnvRunner

from procgen_kit.errors import Failed, describe
from procgen_kit.experiment.schema import Experiment
from procgen_kit.learning.agent import Agent, Batch
from procgen_kit.learning.network import Network, Weights
from procgen_kit.training.networks import build_network
from procgen_kit.training.sampler import Sample, Sampler
from procgen_kit.training.watchdog import watchdog

MODULE_ID = "default_policy"


class ProcgenModule(TorchRLModule):
    """`model_config` holds the arguments of `build_network`."""

    def setup(self) -> None:
        options: Any = self.model_config
        spaces = (self.observation_space, self.action_space)
        self.network = build_network(options["experiment"], spaces, options["gpu"], options["threads"])
        self.model = self.network.model

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        logits, values = self.network(batch[Columns.OBS].to(self.network.device, copy=True))
        return {Columns.ACTION_DIST_INPUTS: logits, Columns.VF_PREDS: values}


class ProcgenLearner(TorchLearner):
    agent: Agent

    def build(self) -> None:
        # RLlib's own would move the module off the device that the layout chose, and add connectors.
        self._module = self._make_module()
        self.network: Network = self.module[MODULE_ID].network
        self._device, self._is_built = self.network.device, True

    def compute_loss_for_module(self, **kwargs: Any) -> Any:
        raise NotImplementedError("The agent computes its loss, a chunk at a time, in update().")

    def update(self, batch: Batch, *, env_steps: int, lag: int) -> dict[str, float]:
        return self.agent._learn(batch, env_steps, lag)


class ProcgenRunner(EnvRunner):
    """Samples in the learner's process with its `network`, or as an actor with a copy of it."""

    def __init__(
        self,
        experiment: dict[str, Any],
        spaces: tuple[Any, Any],
        num_envs: int,
        seed: int,
        network: Network | None = None,
        gpu: bool = False,
        environ: dict[str, str] | None = None,
    ) -> None:
        super().__init__(config=AlgorithmConfig())
        self.experiment = Experiment.stored(experiment, "experiment")
        self.spaces, self.num_envs, self.seed, self.gpu = spaces, num_envs, seed, gpu
        self.network = network
        self.sampler: Sampler | None = None
        if network is None:
            os.environ.update(environ or {})
            set_parent_death_signal = 1  # so that even a stuck runner ends with its Ray node
            ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)

    def make_env(self) -> None:
        config: Any = self.experiment.config
        if self.network is None:
            self.network = build_network(self.experiment, self.spaces, self.gpu, config.worker_threads)
        self.sampler = Sampler(self.experiment, self.network, self.num_envs, self.seed, config.env_threads)

    def sample(self, *, rounds: int, allowance: int, version: int, **kwargs: Any) -> Sample:
        assert self.sampler is not None
        sample = self.sampler.sample(rounds, allowance)
        sample.version = version
        return sample

    def serve(self, weights: Weights | None = None, **request: int) -> Sample | Failed | None:
        """An actor's `make_env` and `sample`. An error comes back as a value, its cause intact."""
        try:
            with watchdog(self.experiment.config, starting=self.sampler is None):
                if self.sampler is None:
                    self.make_env()
                if weights is None or self.network is None:
                    return None
                self.network.set_weights(weights)
                return self.sample(**request)
        except (Exception, SystemExit) as error:
            return Failed(f"In a runner: {describe(error)}")

    def assert_healthy(self) -> None:
        assert self.sampler is not None

    def get_spaces(self) -> dict[str, Any]:
        return {MODULE_ID: self.spaces}

    def stop(self) -> None:
        if self.sampler:
            self.sampler.close()

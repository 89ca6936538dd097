"""Puts one of RLlib's algorithms behind what the trainer asks of its learners and its collector."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, SupportsFloat

import gymnasium
import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.utils.schedules.scheduler import Scheduler

from procgen_kit.acting.sampler import Request, Sample, joined
from procgen_kit.cluster.rllib import games
from procgen_kit.cluster.rllib.module import Module
from procgen_kit.cluster.session import RaySession
from procgen_kit.config.schedules import scheduled_rates
from procgen_kit.envs.state import WrapperState
from procgen_kit.learning import saving
from procgen_kit.learning.tensors import Batch, use_threads
from procgen_kit.runs.checkpoint import Tensors
from procgen_kit.system import clock
from procgen_kit.system.errors import Failed, Refused
from procgen_kit.system.threads import Watchdog
from procgen_kit.training import transfer
from procgen_kit.training.plan import Plan
from procgen_kit.training.replica import starting_network, test_score


class Driver:
    """RLlib plays and learns in one call, so `collect` does both, and `learn` only reports."""

    def __init__(
        self, plan: Plan, watchdog: Watchdog, initial: Tensors | None, log_file: Path | None = None
    ) -> None:
        self.plan = plan
        self.watchdog = watchdog
        self.config: Any = plan.experiment.config
        self.optimizer_steps = 0  # so an update that is cut short does not count as trained
        self.algorithm: Any = None
        self._metrics: dict[str, float] = {}
        self._unreported = 0  # game steps that were played, and that no sample has told of yet
        self._in_flight = 0  # game steps that the runners have played, and that the learner has yet to get
        self._updating = threading.Lock()
        self._error: BaseException | None = None
        self.network = starting_network(plan, watchdog, initial)  # holds the weights that are scored
        self.session = RaySession(log_file)
        try:
            if self.network.memory_size is not None:
                raise Refused(
                    "config.model: RLlib's algorithms run here only with a model that has no memory."
                )
            self.session.start(plan.store_bytes, plan.layout.num_workers + 1, math.ceil(plan.layout.num_gpus))
            self._build()
        except BaseException:
            self.close()
            raise

    def start_acting(self, seed: int) -> "Driver":
        watchdog = None if self.plan.layout.num_workers else self.watchdog
        self._each_runner(
            partial(games.start, data=self.plan.experiment.to_data(), seed=seed, watchdog=watchdog)
        )
        return self

    def level_weights(self) -> None:
        """RLlib's algorithms choose no levels."""

    def launch(self, request: Request, cost: int) -> None:
        share = replace(request, allowance=request.allowance // len(self.plan.layout.envs))
        self._each_runner(partial(games.allow, request=share))
        self._unreported = cost  # until the runners have said more exactly
        self._set_rates(request.env_steps, request.time_share)

    def collect(self, may_retry: Callable[[], bool]) -> tuple[Sample, Batch]:
        use_threads(self.config.learner_threads)
        started = clock.now()
        # One iteration of PPO plays a whole batch. One of the others plays an unroll of each env.
        for _ in range(self.plan.rounds if self._thread else 1):
            result = self.algorithm.train()
            self._each_runner(lambda runner: None)  # waits for the unrolls that it has asked for
            self._raise_learners_error()
            reported = result.get("learners", {}).get(DEFAULT_MODULE_ID, {})
            numbers = {
                name: float(value) for name, value in reported.items() if isinstance(value, SupportsFloat)
            }
            self._metrics |= {name: value for name, value in numbers.items() if math.isfinite(value)}
        sample = joined(self._each_runner(games.account))
        if not all(weight.isfinite().all() for weight in self.model.parameters()):
            raise Failed("RLlib's update has left weights that are not finite. Lower lr, or set grad_clip.")
        in_flight = (
            sample.game_steps // self.plan.rounds if self._thread and self.plan.layout.num_workers else 0
        )
        self._unreported = in_flight - self._in_flight
        self._in_flight = in_flight
        sample.game_steps -= self._unreported
        sample.learning_seconds = clock.now() - started
        return sample, {}

    def abandon(self) -> int:
        steps = self._unreported
        self._unreported = 0
        return steps

    def learn(
        self, batch: Batch, env_steps: int, lag: int, updates: int, time_share: float
    ) -> dict[str, float]:
        return dict(self._metrics)

    def score(self, episodes: int, wrapper_state: WrapperState) -> dict[str, Any]:
        with self._learner_at_rest():
            self.network.model.load_state_dict(self.model.state_dict())
        return test_score(self.plan, self.network, episodes, wrapper_state)

    def tensors(self) -> tuple[Batch, Batch]:
        with self._learner_at_rest():
            state = {f"optimizer/{k}": v for k, v in saving.tensors_of("optimizer", self.optimizer).items()}
            if hasattr(self.module, "target"):
                state |= {f"target/{k}": v for k, v in self.module.target.state_dict().items()}
            if self._kl_coeff is not None:
                state["kl_coeff"] = self._kl_coeff
            model = {key: tensor.detach().clone() for key, tensor in self.model.state_dict().items()}
            return model, {key: tensor.detach().clone() for key, tensor in state.items()}

    def load(self, saved: Tensors) -> None:
        with self._learner_at_rest():
            saved.load_model(self.model)
            saving.restore(self.optimizer, saving.section(saved.training, "optimizer"))
            if hasattr(self.module, "target"):
                self.module.target.load_state_dict(saving.section(saved.training, "target"))
            if self._kl_coeff is not None:
                self._kl_coeff.data.copy_(saved.training["kl_coeff"])
        self._send_weights()

    def close(self) -> None:
        with self.session:
            self.network.compute.lanes.close()
            if self.algorithm and not self.watchdog.stuck:
                self.algorithm.stop()

    def _build(self) -> None:
        self.algorithm = _algorithm_for(self.plan)
        self.learner = self.algorithm.learner_group._learner
        self.module = self.learner.module[DEFAULT_MODULE_ID]
        self.model = self.module.model
        self.optimizer = self.learner.get_optimizer(DEFAULT_MODULE_ID)
        for copy in (self.model, getattr(self.module, "target", self.model)):
            copy.load_state_dict(self.network.model.state_dict())
        transfer.freeze(self.model, self.config.freeze)
        self.model.register_forward_pre_hook(lambda *_: self.watchdog.beat())
        self._send_weights()
        # APPO and IMPALA learn on a thread of RLlib's own, where an error would go unnoticed.
        self._thread = getattr(self.learner, "_learner_thread", None)
        if self._thread:
            self._thread._update_method = partial(self._guarded_update, self._thread._update_method)

    def _guarded_update(self, update: Callable[..., Any], /, **arguments: Any) -> None:
        with self._updating:
            try:
                use_threads(self.config.learner_threads)
                update(**arguments)
            except BaseException as error:
                self._error = self._error or error

    def _raise_learners_error(self) -> None:
        if self._error:
            raise self._error

    @contextmanager
    def _learner_at_rest(self) -> Iterator[None]:
        """Waits until the learner has learnt from all that it was given."""
        while self._thread and self._thread.is_alive() and self.learner._learner_thread_in_queue.qsize():
            time.sleep(0.01)
        with self._updating:
            if isinstance(self._error, Exception):  # a cancelled update has left the weights whole
                raise self._error
            yield

    @property
    def _kl_coeff(self) -> torch.Tensor | None:
        coefficients = getattr(self.learner, "curr_kl_coeffs_per_module", None)
        return None if coefficients is None else coefficients[DEFAULT_MODULE_ID]

    def _set_rates(self, env_steps: int, time_share: float) -> None:
        """By the kit's schedules, which count game steps over all resumes."""
        config = self.config
        lr, entropy_coeff = scheduled_rates(
            config, self.plan.experiment.stop.timesteps_total, env_steps, time_share
        )
        for group in self.optimizer.param_groups:
            group.update(lr=lr, eps=config.adam_epsilon or 1e-5)
            group.update(weight_decay=config.weight_decay, decoupled_weight_decay=True)
        scheduler = Scheduler(
            fixed_value_or_schedule=entropy_coeff, framework="torch", device=self.plan.device
        )
        self.learner.entropy_coeff_schedulers_per_module[DEFAULT_MODULE_ID] = scheduler
        self._metrics |= {"lr": lr, "entropy_coeff": entropy_coeff}

    def _send_weights(self) -> None:
        weights = self.module.get_state(inference_only=True)
        self._each_runner(lambda runner: runner.module.set_state(weights))

    def _each_runner(self, work: Callable[[Any], Any]) -> list[Any]:
        is_local = not self.plan.layout.num_workers
        return list(self.algorithm.env_runner_group.foreach_env_runner(work, local_env_runner=is_local))


def _algorithm_for(plan: Plan) -> Any:
    config: Any = plan.experiment.config
    algorithm = plan.experiment.agent_class().rllib_algorithm
    observations, actions = plan.spaces
    spec = RLModuleSpec(Module, model_config={"experiment": plan.experiment.to_data()})
    theirs = (
        algorithm.get_default_config()
        .environment(
            games.SingleEnv,
            env_config={"spaces": plan.spaces},
            observation_space=observations,
            action_space=actions,
            disable_env_checking=True,
        )
        .env_runners(
            num_env_runners=plan.layout.num_workers,
            num_envs_per_env_runner=plan.layout.num_envs_per_worker,
            max_requests_in_flight_per_env_runner=1,
            sample_timeout_s=None,
        )
        .learners(num_learners=0, num_gpus_per_learner=plan.layout.num_gpus)
        .rl_module(rl_module_spec=spec)
        .reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=0)
        .fault_tolerance(restart_failed_env_runners=False)
        .debugging(seed=config.seed, log_sys_usage=False)
    )
    try:
        theirs.update_from_dict(config.for_rllib())
        theirs.validate()
    except (ValueError, TypeError, AssertionError) as error:
        raise Refused(f"config.rllib: RLlib refuses these settings: {error}") from None
    gymnasium.registry.pop("rllib-single-agent-env-v0", None)  # an earlier run's, of which RLlib would warn
    # Outside Tune, RLlib would leave an empty folder in the home directory.
    quiet = type(algorithm.__name__, (algorithm,), {"_setup_logdir": lambda _: None})
    return quiet(config=theirs)

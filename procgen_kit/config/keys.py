"""The keys under `config:` that every agent has. An agent's own `Config` extends them."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from procgen_kit.config.schedules import Schedule
from procgen_kit.config.settings import setting

Auto = Literal["auto"]
Precision = Literal["float32", "bfloat16", "float16"]


@dataclass
class ModelConfig:
    custom_model: str = setting("impala_cnn", "A file in `models/`, or `package.module:Class`.")
    custom_model_config: dict[str, Any] = setting({}, "Keyword arguments of the model's class.")
    use_lstm: bool = setting(False, "Puts an LSTM between a shipped model's features and its heads.")
    lstm_cell_size: int = setting(256, "The LSTM's width.", ge=1)
    lstm_use_prev_action_reward: bool = setting(False, "Also gives the LSTM the last action and reward.")

    has_memory = False  # known only once the model is built

    @property
    def is_recurrent(self) -> bool:
        return self.use_lstm or self.has_memory

    @property
    def arguments(self) -> dict[str, Any]:
        """The keyword arguments of the model's class."""
        lstm = {key: getattr(self, key) for key in ("lstm_cell_size", "lstm_use_prev_action_reward")}
        return {**(lstm if self.use_lstm else {}), **self.custom_model_config}


@dataclass
class Augment:
    translate: int = setting(0, "Shifts each frame by up to this many pixels.", ge=0, le=32)
    cutout: int = setting(0, "Paints a box of up to this size in a random colour.", ge=0, le=64)


@dataclass
class Config:
    seed: int | None = setting(0, "Seeds weights, levels and actions. `null` draws one.", ge=0)
    env_config: dict[str, Any] = setting({}, "The game's options, or those of a custom `env`.")
    model: ModelConfig = setting(ModelConfig(), "The network.")
    wrappers: list[Any] = setting([], "Vector wrappers, innermost first.")
    loggers: list[Any] = setting([], "`wandb`, `mlflow` or `package.module:Class`, written like `wrappers`.")
    augment: Augment = setting(Augment(), "Changes frames at random on the learner's device.")
    reflect_episodes: bool = setting(
        False, "Shows each training episode in a random one of [its game's mirrors](#mirrors)."
    )
    evaluation_temperature: float = setting(
        1.0, "Divides the logits at rollout. 0 takes the best action.", ge=0
    )
    evaluation_interval: int | None = setting(
        None,
        "Scores the policy on unseen levels after every so many updates. `null` or 0 turns that off.",
        ge=0,
    )
    evaluation_num_episodes: int = setting(
        64, "Episodes that are played each time `evaluation_interval` comes round.", ge=1, le=1_000_000
    )
    initial_weights: str | None = setting(None, "A run or a checkpoint whose weights a new run starts from.")
    initial_weights_strict: bool = setting(True, "`false` loads what fits, and lists the rest.")
    freeze: list[str] = setting([], "Prefixes of the names of parameters that do not learn.")

    rollout_fragment_length: int = setting(32, "Agent steps in one unroll.", ge=1, le=2**20)
    train_batch_size: int = setting(512, "Agent steps in one update: whole unrolls.", ge=1, le=2**30)
    num_sgd_iter: int = setting(1, "Passes over each batch.", ge=1)
    sgd_minibatch_size: int | None = setting(
        None,
        "Agent steps in one minibatch. It must divide the batch. `null` uses the whole batch.",
        ge=1,
        le=2**30,
    )
    max_policy_lag: int = setting(
        1, "1 lets a GPU or workers play during an update. 0 keeps every batch on-policy.", ge=0, le=1
    )
    gamma: float = setting(0.99, "Discount for each agent step.", ge=0, le=1)
    lambda_: float = setting(0.95, "Decay of the return's trace.", key="lambda", ge=0, le=1)
    optimizer: Literal["adam", "muon"] = setting(
        "adam", "`muon` is used for hidden layers, and Adam for the rest."
    )
    lr: float = setting(5e-4, "The learning rate.", ge=0)
    lr_schedule: Schedule | None = setting(
        None, "[Rates at some places](#schedules), such as `[[0%, 3.0e-3], [100%, 0]]`. It replaces `lr`."
    )
    adam_epsilon: float | None = setting(
        None, "Adam's epsilon. `null` uses 1e-5, or 1e-8 if the optimiser is `muon`.", gt=0
    )
    weight_decay: float = setting(0.0, "Each step shrinks the weights by this times the rate.", ge=0)
    entropy_coeff: float = setting(0.01, "Weight of the entropy bonus.", ge=0)
    entropy_coeff_schedule: Schedule | None = setting(None, "A schedule that replaces `entropy_coeff`.")
    vf_loss_coeff: float = setting(0.5, "Weight of half the squared value error.", ge=0)
    grad_clip: float | None = setting(0.5, "Largest global norm of the mean gradient.", gt=0)
    normalize_rewards: bool = setting(
        False, "Divides rewards by the running deviation of the discounted return."
    )
    normalize_rewards_gamma: float | None = setting(
        None, "The discount of the return by which rewards are normalised. `null` uses `gamma`.", ge=0, le=1
    )

    num_learners: int = setting(
        1, "Processes that share each batch and train one model, each on its own GPU.", ge=1
    )
    num_workers: int | Auto = setting("auto", "Runner processes. 0 samples in the learner's process.", ge=0)
    num_envs_per_worker: int | Auto = setting("auto", "Envs of each runner, or of each learner.", ge=1)
    num_gpus: float | Auto = setting("auto", "The learner's share of a GPU. 0: the CPU.", ge=0)
    num_gpus_per_worker: float | Auto = setting("auto", "Each runner's share of a GPU.", ge=0)
    learner_threads: int | Auto = setting("auto", "Threads that run the learner's model.", ge=1)
    worker_threads: int | Auto = setting("auto", "Threads that run a runner's model.", ge=1)
    env_threads: int | Auto = setting("auto", "EnvPool threads for each acting thread.", ge=1)
    chunk_size: int | Auto | None = setting(
        "auto", "Frames in one forward pass. `auto` picks what fits a CPU's cache, or 2048 on a GPU.", ge=1
    )
    precision: Precision | Auto = setting(
        "auto", "`float32`, `bfloat16` or `float16`, for the model's passes."
    )
    cuda_graphs: bool | Auto = setting("auto", "Launches each pass on a GPU as one recorded graph.")
    torch_compile: bool | Auto = setting("auto", "Runs the learner's passes through `torch.compile`.")
    deterministic: bool = setting(False, "Makes one seed give the same weights on a GPU too. It is slower.")
    stall_timeout_s: float = setting(120.0, "Fails a run that makes no progress this long.", ge=1)

    def __post_init__(self) -> None:
        """A subclass that derives one key from another does so here, and calls `super()`."""

    @property
    def minibatch_size(self) -> int:
        return self.sgd_minibatch_size or self.train_batch_size

    @property
    def fixed_chunk_size(self) -> int | None:
        return None if self.chunk_size == "auto" else self.chunk_size

    @property
    def needs_whole_unrolls(self) -> bool:
        """Whether a minibatch is made of unrolls, not of single steps."""
        return self.model.is_recurrent

    def nearest_minibatch(self, batch: int) -> int:
        unit = self.rollout_fragment_length if self.needs_whole_unrolls else 1
        return unit * nearest_divisor(batch // unit, self.minibatch_size / unit)

    def most_learners(self, limit: int) -> int:
        """Learners share the unrolls of a batch, and the rows of a minibatch, evenly."""
        unroll = self.rollout_fragment_length
        rows = self.minibatch_size // (unroll if self.needs_whole_unrolls else 1)
        shared = math.gcd(self.train_batch_size // unroll, rows)
        return max(n for n in range(1, max(1, min(limit, shared)) + 1) if shared % n == 0)

    def sizes_that_fit(self) -> str:
        """The fix for a batch or a minibatch that does not divide evenly."""
        unroll = self.rollout_fragment_length
        batch = max(1, round(self.train_batch_size / unroll)) * unroll
        sizes = {"train_batch_size": batch} if batch != self.train_batch_size else {}
        if self.sgd_minibatch_size and self.nearest_minibatch(batch) != self.minibatch_size:
            sizes["sgd_minibatch_size"] = self.nearest_minibatch(batch)
        return f"Use {' and '.join(f'`{key}: {size}`' for key, size in sizes.items())}."

    def conflicts(self) -> list[tuple[str, str, str]]:
        """`(key, problem, fix)` for values that are valid alone but not together."""
        batch = self.train_batch_size
        unroll = self.rollout_fragment_length
        found = []
        if batch % unroll:
            problem = f"{batch} is no multiple of rollout_fragment_length ({unroll})"
            found.append(("train_batch_size", problem, self.sizes_that_fit()))
        elif batch % self.minibatch_size:
            problem = f"{self.minibatch_size} does not divide train_batch_size ({batch})"
            found.append(("sgd_minibatch_size", problem, self.sizes_that_fit()))
        elif self.needs_whole_unrolls and self.minibatch_size % unroll:
            needs = "a recurrent model" if self.model.is_recurrent else "V-trace"
            found.append(
                ("sgd_minibatch_size", f"splits an unroll, which {needs} needs whole", self.sizes_that_fit())
            )
        elif (most := self.most_learners(self.num_learners)) < self.num_learners:
            problem = (
                f"{self.num_learners} learners cannot share the batch's unrolls and each minibatch evenly"
            )
            found.append(
                ("num_learners", problem, f"Use `num_learners: {most}`, or larger sizes that it divides.")
            )
        if self.num_learners > 1 and self.num_workers not in ("auto", 0):
            found.append(("num_workers", "several learners each play their own games", "Remove it."))
        return found

    def idle_keys(self) -> dict[str, str]:
        """The keys that can have no effect beside the others, each with the reason."""
        idle = {}
        if not self.normalize_rewards:
            idle["normalize_rewards_gamma"] = "normalize_rewards is off"
        if not self.initial_weights:
            idle["initial_weights_strict"] = "there are no initial_weights"
        if not self.model.use_lstm:
            idle["model.lstm_cell_size"] = "model.use_lstm is off"
            idle["model.lstm_use_prev_action_reward"] = "model.use_lstm is off"
        return idle

    def model_options(self) -> dict[str, Any]:
        """Defaults for `custom_model_config`. Each applies if the model has that option."""
        return {}


def nearest_divisor(number: int, near: float) -> int:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return min([*small, *(number // n for n in small)], key=lambda n: abs(math.log(n / near)))

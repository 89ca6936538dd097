"""The benchmark's network and update in plain float32 torch."""

import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical

from models.impala_cnn import Model
from procgen_kit.losses import vtrace

ENVS = 16
UNROLL = 32
ACTIONS = 15
FRAME = (64, 64, 3)
BATCH = ENVS * UNROLL


def make_model() -> Model:
    model: Any = Model(SimpleNamespace(shape=FRAME), SimpleNamespace(n=ACTIONS))
    channels_last: Model = model.to(memory_format=torch.channels_last)
    return channels_last


def empty_batch(rows: int) -> dict[str, Tensor]:
    return {
        "obs": torch.randint(256, (rows, UNROLL, *FRAME), dtype=torch.uint8),
        "actions": torch.zeros(rows, UNROLL, dtype=torch.int64),
        "dones": torch.zeros(rows, UNROLL, dtype=torch.bool),
        "logits": torch.zeros(rows, UNROLL, ACTIONS),
        "last_value": torch.zeros(rows),
        **{key: torch.zeros(rows, UNROLL) for key in ("rewards", "values", "discounted_returns")},
    }


def update(model: Model, adam: torch.optim.Optimizer, batch: dict[str, Tensor], chunk: int) -> None:
    """One V-trace step, its gradient summed over chunks of so many frames."""
    adam.zero_grad()
    rows = len(batch["obs"])
    size = chunk // UNROLL
    for start in range(0, rows, size):
        part = {key: tensor[start : start + size] for key, tensor in batch.items()}
        outputs = model(part["obs"].flatten(0, 1))
        values = outputs["values"].unflatten(0, (-1, UNROLL))
        now = Categorical(logits=outputs["logits"].unflatten(0, (-1, UNROLL)), validate_args=False)
        then = Categorical(logits=part["logits"], validate_args=False)
        log_probs = now.log_prob(part["actions"])
        log_rhos = log_probs - then.log_prob(part["actions"])
        discounts = 0.99 * ~part["dones"]
        targets, advantages = vtrace(log_rhos, part["rewards"], discounts, values, part["last_value"], 0.95)
        loss = -log_probs * advantages + 0.25 * (values - targets) ** 2 - 0.01 * now.entropy()
        (loss.sum() / (rows * UNROLL)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    adam.step()


def speed(work: Callable[[], object], steps: int, seconds: float) -> float:
    """Steps/s of repeating some work, after one call to warm up."""

    def now() -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    work()
    started = now()
    count = 0
    while time.perf_counter() - started < seconds:
        work()
        count += 1
    return count * steps / (now() - started)

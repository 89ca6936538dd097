"""The kit's peer on a GPU: a bare loop that trains competitive.yaml's network in the same way.

It has no checkpoints, budgets, wrappers or error handling. On a CPU it runs eagerly, which checks
its logic. Run it as: python -m benchmarks.gpu_loop SECONDS ENVS UNROLL MINIBATCH PRECISION
"""

import copy
import json
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.plain import speed
from models.focus_cnn import Model
from procgen_kit import make_envs
from procgen_kit.config.games import GAMES
from procgen_kit.learning.muon import MIN_OUTPUTS, orthogonalize
from procgen_kit.system.machine import usable_cpus

CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda" if CUDA else "cpu")
GAME = "starpilot"
GAMMA = 0.99
LAMBDA = 0.85
WEIGHT_DECAY = 0.02
UNKNOWN = -100  # the target that cross_entropy skips
DISTINCT = np.array(GAMES[GAME].actions)


def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


def pinned(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.zeros(shape, dtype=dtype, pin_memory=CUDA)


def graphed(*stages: Callable[[], None]) -> Sequence[Callable[[], None]]:
    """Captures functions that touch only fixed buffers. They share memory, so replay them in order."""
    if not CUDA:
        return stages
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # cuDNN's search and lazy state must come before capture
        for stage in stages * 3:
            stage()
    graphs = [torch.cuda.CUDAGraph() for _ in stages]
    pool = torch.cuda.graph_pool_handle()
    for graph, stage in zip(graphs, stages, strict=True):
        with torch.cuda.graph(graph, pool=pool, stream=side):
            stage()
    return [graph.replay for graph in graphs]


def forward(options: Any, model: Model, obs: Tensor) -> list[Tensor]:
    """The logits, the values and the guess of the previous action."""
    mixed = options.precision != "float32"
    with torch.autocast(DEVICE.type, getattr(torch, options.precision), mixed, False):
        outputs = model(obs)
    return [outputs[name].float() for name in ("logits", "values", "previous_logits")]


def log_prob(logits: Tensor, actions: Tensor) -> Tensor:
    return logits.log_softmax(-1).gather(-1, actions[..., None]).squeeze(-1)


class Actor:
    """Each frame crosses the bus once. Stacking, sampling and recording happen in one graph a step."""

    def __init__(self, options: Any, model: Model) -> None:
        count = options.envs
        length = options.unroll
        self.envs = make_envs({"env_name": GAME}, count, 0, threads=max(1, usable_cpus() - 1))
        self.options = options
        self.model = copy.deepcopy(model)
        self.stream = torch.cuda.Stream(priority=-1) if CUDA else None
        self.frame = pinned(count, 64, 64, 3, dtype=torch.uint8)
        self.ended = pinned(count, dtype=torch.bool)
        self.chosen = pinned(count, dtype=torch.int64)
        self.stack = zeros(count, 64, 64, 6, dtype=torch.uint8)
        self.t = zeros(1, dtype=torch.int64)
        self.noise = zeros(length, count, len(DISTINCT))
        self.trace = np.zeros(count)
        self.record = {
            "obs": zeros(length + 1, *self.stack.shape, dtype=torch.uint8),
            "actions": zeros(length, count, dtype=torch.int64),
            "log_probs": zeros(length, count),
            **{key: pinned(length, count) for key in ("rewards", "dones", "discounted")},
        }
        (self.act,) = graphed(self._act)
        self.frame.numpy()[:] = self.envs.reset()[0]
        self.ended[:] = True

    def unroll(self) -> None:
        frame = self.frame.numpy()
        ended = self.ended.numpy()
        chosen = self.chosen.numpy()
        rewards, dones, discounted = (self.record[key].numpy() for key in ("rewards", "dones", "discounted"))
        with torch.cuda.stream(self.stream):
            self.t.zero_()
            self.noise.exponential_().log_().neg_()  # Gumbel noise, drawn outside the graph
            for t in range(self.options.unroll):
                self.act()
                self._wait()
                frame[:], rewards[t], ended[:], _, _ = self.envs.step(DISTINCT[chosen])
                dones[t] = ended
                discounted[t] = GAMMA * self.trace + rewards[t]
                self.trace = discounted[t] * ~ended
            self.record["obs"][-1] = self._stacked()
            self._wait()

    def _wait(self) -> None:
        if self.stream:
            self.stream.synchronize()

    def _stacked(self) -> Tensor:
        frame, ended = (each.to(DEVICE, non_blocking=True) for each in (self.frame, self.ended))
        return torch.cat([torch.where(ended[:, None, None, None], frame, self.stack[..., 3:]), frame], -1)

    @torch.no_grad()
    def _act(self) -> None:
        self.stack.copy_(self._stacked())
        logits = forward(self.options, self.model, self.stack)[0]
        actions = (logits + self.noise.index_select(0, self.t)[0]).argmax(-1)
        self.chosen.copy_(actions, non_blocking=True)
        for key, value in (
            ("obs", self.stack),
            ("actions", actions),
            ("log_probs", log_prob(logits, actions)),
        ):
            self.record[key].index_copy_(0, self.t, value[None])
        self.t.add_(1).remainder_(self.options.unroll)


class Learner:
    """Three graphs: the targets, forward, and backward with the step. The loss stays ordinary Python."""

    def __init__(self, options: Any, model: Model, actor: Actor) -> None:
        self.options = options
        self.model = model
        self.lr = zeros()  # the rate is 0 during capture
        self.batch = {key: zeros(*tensor.shape, dtype=tensor.dtype) for key, tensor in actor.record.items()}
        self.sums = zeros(3, dtype=torch.float64)
        self.rows = zeros(options.minibatch, dtype=torch.int64)
        logits = zeros(options.minibatch, len(DISTINCT))
        self.gradients = [logits, zeros(options.minibatch), logits.clone()]
        self.groups: dict[torch.Size, list[Any]] = defaultdict(list)
        rest = []
        for weight in model.parameters():
            if weight.dim() > 1 and len(weight) >= MIN_OUTPUTS:
                self.groups[weight.shape].append(weight)
            else:
                rest.append(weight)
        self.momenta = {
            shape: zeros(len(group), shape[0], shape[1:].numel()) for shape, group in self.groups.items()
        }
        self.adam = torch.optim.AdamW(rest, self.lr, weight_decay=WEIGHT_DECAY, fused=True, capturable=CUDA)
        self.outputs: Any = None
        self.forward, self.backward = graphed(self._forward, self._backward)
        (self.prepare,) = graphed(self._prepare)
        self.sums.zero_()
        self.lr.fill_(3e-3)

    def take(self, actor: Actor) -> None:
        for key, tensor in actor.record.items():
            self.batch[key].copy_(tensor, non_blocking=True)
        torch._foreach_copy_(
            [p.data for p in actor.model.parameters()], [p.data for p in self.model.parameters()]
        )
        if CUDA:
            torch.cuda.synchronize()  # the update's one wait for the device

    def update(self) -> None:
        self.prepare()
        for rows in torch.randperm(len(self.steps["targets"]), device=DEVICE).split(len(self.rows)):
            self.rows.copy_(rows)
            self.forward()
            outputs = [output.detach().requires_grad_() for output in self.outputs]
            loss = self._loss(outputs, {key: tensor[rows] for key, tensor in self.steps.items()})
            torch._foreach_copy_(self.gradients, list(torch.autograd.grad(loss.mean(), outputs)))
            self.backward()

    def _loss(self, outputs: list[Tensor], part: dict[str, Tensor]) -> Tensor:
        logits, values, guesses = outputs
        log_probs = logits.log_softmax(-1)
        entropy = -(log_probs.exp() * log_probs).sum(-1)
        ratio = (log_prob(logits, part["actions"]) - part["log_probs"]).exp()
        surrogate = torch.minimum(ratio * part["advantages"], ratio.clamp(0.8, 1.2) * part["advantages"])
        guessing = functional.cross_entropy(guesses, part["previous"], reduction="none")
        return 0.5 * (values - part["targets"]) ** 2 - surrogate - 0.02 * entropy + 0.2 * guessing

    def _forward(self) -> None:
        self.outputs = None  # the last pass's autograd nodes must not outlive it into a capture
        self.outputs = forward(
            self.options, self.model, self.batch["obs"].flatten(0, 1).index_select(0, self.rows)
        )

    def _backward(self) -> None:
        self.model.zero_grad()
        torch.autograd.backward(self.outputs, self.gradients)
        with torch.no_grad():
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
            for shape, group in self.groups.items():
                gradient = torch.stack([weight.grad.flatten(1) for weight in group])
                x = orthogonalize(gradient.lerp(self.momenta[shape].lerp_(gradient, 0.1), 0.9))
                for weight, change in zip(group, x * (self.lr * 0.2 * max(x.shape[1:]) ** 0.5), strict=True):
                    weight.mul_(1 - self.lr * WEIGHT_DECAY).sub_(change.reshape(shape))
            self.adam.step()

    @torch.no_grad()
    def _prepare(self) -> None:
        batch = self.batch
        frames = self.batch["obs"].flatten(0, 1)
        parts = [forward(self.options, self.model, part) for part in frames.split(self.options.minibatch)]
        logits, values, _ = (
            torch.cat(column).unflatten(0, batch["obs"].shape[:2]) for column in zip(*parts, strict=True)
        )
        returns = batch["discounted"].double()
        self.sums += torch.stack([torch.ones_like(returns).sum(), returns.sum(), returns.square().sum()])
        _, mean, square = self.sums / self.sums[0]
        rewards = (batch["rewards"] / ((square - mean**2).clamp(min=0) + 1e-8).sqrt().float()).clamp(-10, 10)
        log_probs = log_prob(logits[:-1], batch["actions"])
        rhos = (log_probs - batch["log_probs"]).exp().clamp(max=1)
        discounts = GAMMA * (1 - batch["dones"])
        deltas = rhos * (rewards + discounts * values[1:] - values[:-1])
        decays = discounts * LAMBDA * rhos
        corrections = [torch.zeros_like(values[0])]
        for t in reversed(range(len(deltas))):
            corrections.append(torch.addcmul(deltas[t], decays[t], corrections[-1]))
        advantages = torch.stack(corrections[:0:-1])  # with both clips at 1, V-trace's two sums agree
        standard = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        previous = batch["actions"].masked_fill(batch["dones"] > 0, UNKNOWN).roll(1, 0)
        previous[0].fill_(UNKNOWN)
        steps = {
            "actions": batch["actions"],
            "previous": previous,
            "log_probs": log_probs,
            "advantages": standard,
            "targets": values[:-1] + advantages,
        }
        self.steps = {key: tensor.flatten() for key, tensor in steps.items()}


def main(seconds: float, options: Any) -> None:
    torch.set_num_threads(1)
    torch.backends.cudnn.benchmark = True
    spaces = SimpleNamespace(shape=(64, 64, 6)), SimpleNamespace(n=len(DISTINCT))
    model: Any = Model(*spaces, width=64, hidden=512)
    model.to(DEVICE, memory_format=torch.channels_last)
    actor = Actor(options, model)
    learner = Learner(options, model, actor)
    if CUDA:
        torch.cuda.synchronize()
    with ThreadPoolExecutor(1) as thread:
        playing = thread.submit(actor.unroll)

        def iterate() -> None:
            nonlocal playing
            playing.result()
            learner.take(actor)
            playing = thread.submit(actor.unroll)
            learner.update()

        measured = speed(iterate, options.envs * options.unroll, seconds)
    if not all(weight.isfinite().all() for weight in model.parameters()):
        raise SystemExit("The loop's weights are not finite.")
    print(
        json.dumps(
            {"steps_per_second": measured, "gpu_mb": torch.cuda.max_memory_reserved() / 1e6 if CUDA else None}
        )
    )


if __name__ == "__main__":
    sizes = dict(zip(("envs", "unroll", "minibatch"), map(int, sys.argv[2:5]), strict=True))
    main(float(sys.argv[1]), SimpleNamespace(**sizes, precision=sys.argv[5]))

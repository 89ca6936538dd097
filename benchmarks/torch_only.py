"""The kit's acting and learning against a plain float32 loop, on the GPU if there is one.

It needs only torch and NumPy. Frames start on the host, as they do in training.
"""

import argparse
import subprocess
import sys
from typing import Any, get_args

import numpy as np
import torch

from agents import impala
from benchmarks.plain import ACTIONS, FRAME, UNROLL, empty_batch, make_model, speed, update
from procgen_kit.config.keys import Precision
from procgen_kit.learning.network import Network, sample_actions
from procgen_kit.learning.tensors import to_tensor

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def plain(options: Any) -> tuple[float, float]:
    """Torch's defaults: NCHW, float32, and the whole batch in one pass."""
    model: Any = make_model()
    model.to(DEVICE, memory_format=torch.contiguous_format)
    model.body.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
    adam, batch = torch.optim.Adam(model.parameters()), empty_batch(options.envs)
    frames = batch["obs"][:, 0].clone()

    def act() -> object:
        with torch.no_grad():
            return model(frames.to(DEVICE))[0].softmax(-1).multinomial(1).cpu()

    def learn() -> None:
        update(model, adam, {key: tensor.to(DEVICE) for key, tensor in batch.items()}, options.envs * UNROLL)

    return speed(act, options.envs, options.seconds), speed(learn, options.envs * UNROLL, options.seconds)


def kit(options: Any) -> tuple[float, float]:
    threads, example = torch.get_num_threads(), np.zeros(FRAME, np.uint8)
    network = Network(make_model(), example, ACTIONS, DEVICE, threads, options.precision, options.compile)
    config = impala.Config(train_batch_size=options.envs * UNROLL, precision=options.precision)
    agent, rng = impala.Agent(config, network), np.random.default_rng(0)
    batch = {key: tensor.numpy() for key, tensor in empty_batch(options.envs).items()}
    parts = np.array_split(batch["obs"][:, 0].copy(), min(network.lanes, options.envs))

    def act() -> object:
        return [sample_actions(logits, rng) for logits, _ in network.map(network.infer, parts)]

    def learn() -> None:
        agent._learn({key: to_tensor(array, device=DEVICE) for key, array in batch.items()}, 0, 0)

    return speed(act, options.envs, options.seconds), speed(learn, options.envs * UNROLL, options.seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", type=int, default=16, help=f"The batch is {UNROLL} steps of each.")
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--precision", choices=get_args(Precision), default="float32")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--side", choices=["plain", "kit"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        print(*{"plain": plain, "kit": kit}[options.side](options))
        return
    # Each side gets a process: the kit's allocator and cuDNN settings would help the other too.
    command = [sys.executable, "-m", "benchmarks.torch_only", *sys.argv[1:], "--side"]
    ours, theirs = (
        map(float, subprocess.check_output([*command, side]).split()) for side in ("kit", "plain")
    )
    print(torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU")
    for name, fast, slow in zip(("acting", "learning"), ours, theirs, strict=True):
        print(f"{name}: {fast / slow:.2f} ({fast:,.0f} / {slow:,.0f} steps/s)")


if __name__ == "__main__":
    main()

"""Carries frames to a policy in a container, and its actions back, over a Unix socket.

The evaluator sends a header, then answers each request. A request is one byte, `R` for reset or `S`
for step, and after `S` one int64 for each env. An answer is every env's frame, then their float32
rewards, then a byte each for "ended" and for "still counts". Every size is fixed by the evaluator,
and nothing that the container sends is parsed further. Level seeds are never sent.
"""

import math
import socket
import struct
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from procgen_kit.config.games import FRAME_SHAPE
from procgen_kit.envs.procgen import GameSpaces
from procgen_kit.envs.wrappers import Step
from procgen_kit.scoring.referee import Referee, hidden_levels
from procgen_kit.system.errors import Failed
from procgen_kit.system.machine import usable_cpus

VERSION = 1
HEADER = struct.Struct("<I16sIQ")  # version, game, envs, the seed of the policy's actions
CHECK_SECONDS = 1.0


def serve(
    listener: socket.socket, referee: Referee, game: str, action_seed: int, alive: Callable[[], bool]
) -> float:
    """The evaluator's side. `alive` raises once the container breaks a limit. Returns the seconds played."""
    checked = time.monotonic()

    def patiently(attempt: Callable[[], Any]) -> Any:
        nonlocal checked
        while True:
            if time.monotonic() - checked >= CHECK_SECONDS:
                checked = time.monotonic()
                if not alive():
                    raise Failed("It ended without playing its episodes.")
            try:
                return attempt()
            except TimeoutError:
                continue
            except ConnectionError:  # wait for the container's own reason
                time.sleep(0.1)

    def receive(size: int) -> bytes:
        def some() -> bytes:
            if block := connection.recv(size - len(data)):
                return bytes(block)
            raise ConnectionError

        data = b""
        while len(data) < size:
            data += patiently(some)
        return data

    def send(data: bytes) -> None:
        def some() -> int:
            return int(connection.send(rest))

        rest = memoryview(data)
        while rest:
            rest = rest[patiently(some) :]

    listener.settimeout(CHECK_SECONDS)
    connection, _ = patiently(listener.accept)
    count = referee.num_envs
    started = time.monotonic()
    with connection:
        connection.settimeout(CHECK_SECONDS)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        send(HEADER.pack(VERSION, game.encode(), count, action_seed))
        while referee.playing.any():
            request = receive(1)
            rewards = np.zeros(count, np.float32)
            ended = np.zeros(count, bool)
            try:
                if request == b"R":
                    obs, _ = referee.reset()
                elif request == b"S":
                    obs, rewards, ended, _, _ = referee.step(np.frombuffer(receive(8 * count), "<i8"))
                else:
                    raise ValueError(f"illegal action: unknown request {request!r}")
            except Failed:
                raise
            except (ValueError, RuntimeError) as error:
                raise Failed(f"The rollout was stopped: {error}") from None
            send(b"".join((obs.data, rewards.astype("<f4").data, ended.data, referee.playing.data)))
    return time.monotonic() - started


class RemoteEnvs(GameSpaces):
    """The container's side: to wrappers, it is the game."""

    def __init__(self, path: Path) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(str(path))
        version, game, count, self.action_seed = HEADER.unpack(self._receive(HEADER.size).tobytes())
        if version != VERSION:
            raise Failed(
                f"The evaluator speaks version {version}, and this kit {VERSION}. Update procgen_kit/."
            )
        super().__init__(game.rstrip(b"\0").decode(), count)
        self.playing = np.ones(count, bool)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        return self._exchange(b"R")[0], hidden_levels(self.num_envs)

    def step(self, actions: Any) -> Step:
        return self._exchange(b"S" + self.checked(actions).astype("<i8").tobytes())

    def _exchange(self, request: bytes) -> Step:
        count = self.num_envs
        if not self.playing.any():  # a wrapper is finishing its repeats after the last episode
            nothing = np.zeros(count, bool)
            return (
                np.zeros((count, *FRAME_SHAPE), np.uint8),
                np.zeros(count, np.float32),
                nothing,
                nothing,
                hidden_levels(count),
            )
        self.socket.sendall(request)
        frames = count * math.prod(FRAME_SHAPE)
        obs, rewards, ended, playing = np.split(
            self._receive(frames + 6 * count), frames + count * np.array([0, 4, 5])
        )
        self.playing = playing.astype(bool)
        return (
            obs.reshape(count, *FRAME_SHAPE),
            rewards.view("<f4"),
            ended.view(bool),
            np.zeros(count, bool),
            hidden_levels(count),
        )

    def _receive(self, size: int) -> np.ndarray:
        data = np.empty(size, np.uint8)
        filled = 0
        while filled < size:
            if not (received := self.socket.recv_into(data[filled:].data)):
                raise Failed("The evaluator ended the rollout.")
            filled += received
        return data


def play_remotely(run: Path, path: Path) -> None:
    from procgen_kit.runs import checkpoint
    from procgen_kit.scoring.rollout import with_policy

    def play(policy: Any) -> None:
        envs = RemoteEnvs(path)
        policy.play(envs, envs.action_seed)

    with_policy(checkpoint.find(run), usable_cpus(), play)

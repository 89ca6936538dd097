"""Plays some envs with a model. Training records its unrolls, and scoring lets a referee watch."""

from collections.abc import Callable

import numpy as np
from gymnasium.vector import VectorEnv
from torch import Tensor

from procgen_kit.acting.chooser import Chooser
from procgen_kit.acting.stacking import Wrappers, split_wrappers
from procgen_kit.envs.assembly import wrap
from procgen_kit.learning.tensors import Batch, to_tensor
from procgen_kit.system.errors import Failed


class Actor:
    def __init__(self, envs: VectorEnv, wrappers: Wrappers, chooser: Chooser) -> None:
        on_host, self.stack = split_wrappers(wrappers, chooser.device)
        self.envs, self.chooser = wrap(envs, on_host), chooser
        self.now = chooser.network.compute.pulse.now
        self.env_seconds = 0.0
        self.obs: Tensor | None = None  # the model's next input

    def observation(self) -> Tensor:
        if self.obs is None:
            self.chooser.reset(self.envs.num_envs)
            self.obs = self.stack.push(self.envs.reset()[0], np.ones(self.envs.num_envs, bool))
        return self.obs

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rewards, and which episodes ended."""
        started = self.now()
        obs, rewards, terminated, truncated, _ = self.envs.step(actions)
        ended = terminated | truncated
        self.obs = self.stack.push(obs, ended)
        self.env_seconds += self.now() - started
        self.chooser.observe(rewards, ended)
        return rewards, ended

    def unroll(self, out: Batch, played: dict[str, np.ndarray], levels: Callable[[], np.ndarray]) -> None:
        """Fills `[envs, T, ...]` tables: `out` on the device, and `played` with what the games told."""
        count, length = played["dones"].shape
        chooser, obs = self.chooser, self.observation()
        noise = chooser.noise(length, count)
        if chooser.past:
            out["memory"][:] = chooser.past["memory"]
        for t in range(length):
            for key in chooser.past.keys() - {"memory"}:
                out[key][:, t] = chooser.past[key][:, 0]
            chosen = chooser.choose(obs, noise[t]) | {"obs": obs}
            for key in ("obs", "actions", "logits", "values"):
                out[key][:, t] = chosen[key]
            played["levels"][:, t] = levels()
            # The step's one wait for the device, and all that comes back from it.
            played["rewards"][:, t], played["dones"][:, t] = self.step(chosen["actions"].cpu().numpy())
            obs = self.observation()
        out["last_obs"][:], out["last_value"][:] = obs, chooser.look(obs, noise[0])["values"]
        if chooser.past:
            out["last_reward"][:] = chooser.past["prev_rewards"]

    def play(self, playing: Callable[[], np.ndarray]) -> None:
        """Acts for as long as any env is `playing`. The others cost no inference, and get action 0."""
        chooser = self.chooser
        self.observation()
        while len(rows := np.flatnonzero(playing())):
            chosen = chooser.choose(
                self.observation(), chooser.noise(len(rows)), to_tensor(rows, device=chooser.device)
            )
            actions = np.zeros(self.envs.num_envs, np.int64)
            actions[rows] = checked_actions(chosen)
            self.step(actions)


def checked_actions(chosen: Batch) -> np.ndarray:
    if chosen["logits"].isnan().any():
        raise Failed("The model's logits are NaN. Look for a division by zero in it.")
    return chosen["actions"].cpu().numpy()

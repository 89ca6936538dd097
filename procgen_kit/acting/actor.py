"""Turns frames into actions on the model's device. Training records its unrolls, and scoring watches it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from torch import Tensor

from procgen_kit.config.schema import Experiment
from procgen_kit.envs.stacking import FrameStack
from procgen_kit.envs.wrappers import MergeActions
from procgen_kit.learning.contract import no_past
from procgen_kit.learning.network import Network
from procgen_kit.learning.tensors import Batch, to_tensor
from procgen_kit.system import clock
from procgen_kit.system.errors import Failed

Rule = Callable[[Batch, Tensor | None], Tensor]  # an agent's `action_logits`, with its config
Watcher = Callable[[np.ndarray, Batch], None]  # gets the envs that play, and what each saw and chose


def action_rule(experiment: Experiment) -> Rule:
    return partial(experiment.agent_class().action_logits, experiment.config)


class Actor:
    """It trains if it has no `temperature`, and is scored at that temperature otherwise."""

    envs: VectorEnv

    def __init__(
        self, network: Network, rule: Rule | None, seed: int, temperature: float | None = None
    ) -> None:
        self.network = network
        self.rule = rule
        self.temperature = temperature
        self.device = network.compute.device
        self.rng = np.random.default_rng(seed)
        self.env_steps = torch.zeros((), device=self.device)  # played so far, for the rule
        self.past: Batch = {}  # empty unless the model is recurrent
        self.obs: Tensor | None = None  # the model's next input
        self.env_seconds = 0.0
        self.truncated = np.zeros(0, bool)  # the envs whose episodes the last step cut off
        self.final_obs: np.ndarray | None = None  # where it did so, if the env and its wrappers tell

    def attach(self, envs: VectorEnv) -> "Actor":
        """Takes wrapped envs. A frame stack whose frames no later wrapper reads moves to the device."""
        self.envs = envs
        seeing = envs
        while isinstance(seeing, MergeActions):
            seeing = seeing.env
        self.stack = seeing if isinstance(seeing, FrameStack) else None
        if self.stack:
            self.stack.deferred = True
        return self

    def unroll(self, out: Batch, played: dict[str, np.ndarray], levels: Callable[[], np.ndarray]) -> None:
        """Fills `[envs, T, ...]` tables: `out` on the device, and `played` with what the games returned."""
        count, length = played["dones"].shape
        obs = self._observation()
        noise = self.noise(length, count)
        if self.past:
            out["memory"][:] = self.past["memory"]
        for t in range(length):
            for key in self.past.keys() - {"memory"}:
                out[key][:, t] = self.past[key][:, 0]
            chosen = self.choose(obs, noise[t]) | {"obs": obs}
            for key in ("obs", "actions", "logits", "values"):
                out[key][:, t] = chosen[key]
            played["levels"][:, t] = levels()
            # The step's one wait for the device, and all that comes back from it.
            rewards, ended = self._step(chosen["actions"].cpu().numpy())
            played["rewards"][:, t] = rewards
            played["dones"][:, t] = ended
            if "final_obs" in out:
                self._note_truncations(out, t, rewards, chosen["actions"])
                played["final_discounts"][:, t] = self.truncated
            obs = self._observation()
        out["last_obs"][:] = obs
        out["last_value"][:] = self.look(obs, noise[0])["values"]
        if self.past:
            out["last_reward"][:] = self.past["prev_rewards"]

    def play(self, playing: Callable[[], np.ndarray], watch: Watcher | None = None) -> None:
        """Acts for as long as any env is `playing`. The others get action 0."""
        self._observation()
        while len(rows := np.flatnonzero(playing())):
            obs = self._observation()
            index = to_tensor(rows, device=self.device)
            seen = {key: tensor[index] for key, tensor in ({"obs": obs} | self.past).items()} if watch else {}
            chosen = self.choose(obs, self.noise(len(rows)), index)
            actions = np.zeros(self.envs.num_envs, np.int64)
            actions[rows] = checked_actions(chosen)
            if watch:
                watch(rows, chosen | seen)
            self._step(actions)

    def noise(self, *shape: int) -> Tensor:
        """What makes an argmax a draw from the softmax (the Gumbel-max trick), for any number of steps.

        It comes from the host, so no thread and no graph shares a generator with the learner.
        """
        noise = self.rng.gumbel(size=(*shape, int(self.network.spaces[1].n))).astype(np.float32)
        return to_tensor(noise * (1 if self.temperature is None else self.temperature), device=self.device)

    def look(self, obs: Tensor, noise: Tensor, rows: Tensor | None = None) -> Batch:
        """`actions`, `logits`, `values` and any `memory`, for all envs or some. It changes nothing."""
        inputs = {"obs": obs, **self.past}
        compute = self.network.compute
        if rows is not None and self.device.type == "cpu":
            inputs = {key: tensor[rows] for key, tensor in inputs.items()}
        elif rows is not None:  # a GPU is faster on all of them: each new shape needs a search and a graph
            outputs = self.look(obs, noise.new_zeros(len(obs), noise.shape[1]).index_copy_(0, rows, noise))
            return {key: tensor[rows] for key, tensor in outputs.items()}
        inputs |= {"noise": noise} | (
            {"env_steps": self.env_steps} if self.rule and self.temperature is None else {}
        )
        compute.watchdog.beat()
        return compute.graphs.run((self.network, self.rule), self._decide, inputs, self.network.model)

    def choose(self, obs: Tensor, noise: Tensor, rows: Tensor | None = None) -> Batch:
        outputs = self.look(obs, noise, rows)
        if self.past:
            where = slice(None) if rows is None else rows
            self.past["memory"][where] = outputs["memory"]
            self.past["prev_actions"][where, 0] = outputs["actions"]
        return outputs

    def forget(self, num_envs: int) -> None:
        size = self.network.memory_size
        self.past = {} if size is None else no_past(num_envs, size, self.device)

    def observe(self, rewards: np.ndarray, ended: np.ndarray) -> None:
        """Takes note of what the chosen actions led to. Nothing is carried into a new episode."""
        if self.past:
            carried = np.where(ended, 0, rewards).astype(np.float32)
            self.past["starts"] = to_tensor(np.array(ended)[:, None], device=self.device)
            self.past["prev_rewards"] = to_tensor(carried[:, None], device=self.device)
            self.past["prev_actions"].masked_fill_(self.past["starts"], 0)

    @torch.no_grad()
    def _decide(self, inputs: Batch) -> Batch:
        rows = {key: tensor for key, tensor in inputs.items() if key not in ("noise", "env_steps")}
        outputs = self.network.infer(rows)
        logits = self.rule(outputs, inputs.get("env_steps")) if self.rule else outputs["logits"]
        kept: Batch = {key: outputs[key] for key in ("values", "memory") if key in outputs}
        return {"actions": (logits + inputs["noise"]).argmax(-1), "logits": logits, **kept}

    def _note_truncations(self, out: Batch, t: int, rewards: np.ndarray, actions: Tensor) -> None:
        """Records the observation that followed step `t` in its own episode, and that one's value.

        Where it is not known, the step's own observation stands for it.
        """
        out["final_obs"][:, t] = out["obs"][:, t]
        out["final_values"][:, t] = out["values"][:, t]
        if self.final_obs is not None:
            out["final_obs"][:, t] = to_tensor(self.final_obs, device=self.device)
            inputs = {"obs": out["final_obs"][:, t]}
            if self.past:
                inputs["memory"] = self.past["memory"]
                inputs["starts"] = torch.zeros_like(self.past["starts"])
                inputs["prev_actions"] = actions[:, None]
                inputs["prev_rewards"] = to_tensor(rewards.astype(np.float32)[:, None], device=self.device)
            out["final_values"][:, t] = self.network.infer(inputs)["values"]

    def _observation(self) -> Tensor:
        if self.obs is None:
            self.forget(self.envs.num_envs)
            self.obs = self._uploaded(self.envs.reset()[0], np.ones(self.envs.num_envs, bool))
        return self.obs

    def _step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rewards, and which episodes ended."""
        started = clock.now()
        obs, rewards, terminated, truncated, info = self.envs.step(actions)
        ended = terminated | truncated
        self.truncated = truncated & ~terminated
        self.final_obs = info.get("final_obs") if self.truncated.any() else None
        self.obs = self._uploaded(obs, ended)
        self.env_seconds += clock.now() - started
        self.observe(rewards, ended)
        return rewards, ended

    def _uploaded(self, obs: Any, starts: np.ndarray) -> Tensor:
        frames = to_tensor(obs, device=self.device)
        return self.stack.push(frames, starts) if self.stack else frames


def checked_actions(chosen: Batch) -> np.ndarray:
    if chosen["logits"].isnan().any():
        raise Failed("The model's logits are NaN. Look for a division by zero in it.")
    return chosen["actions"].cpu().numpy()

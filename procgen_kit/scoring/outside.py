"""Scores a policy that the kit did not train: a plain function, or an ONNX file."""

import json
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from procgen_kit.acting.actor import Watcher
from procgen_kit.config.games import FRAME_SHAPE, NUM_ACTIONS
from procgen_kit.config.loader import Draft, with_conditions
from procgen_kit.config.reader import Document
from procgen_kit.config.schema import Experiment
from procgen_kit.runs import folder
from procgen_kit.runs.migrations import migrated
from procgen_kit.runs.record import OUTSIDE, RECORD, Record
from procgen_kit.scoring.playing import score
from procgen_kit.scoring.rollout import check_outputs, levels_to_play
from procgen_kit.scoring.video import write_short_clip, write_video
from procgen_kit.system import project
from procgen_kit.system.errors import Refused
from procgen_kit.system.files import FORMAT_VERSION, check_writable, replacing, write_json, writing_for_user
from procgen_kit.system.machine import usable_cpus

Function = Callable[[np.ndarray, np.ndarray], Any]
CARRIED = ("state", "starts", "prev_actions", "prev_rewards")  # the further inputs of a file that has a state
GAME_KEY = "procgen_kit.env_config"  # in an ONNX file's metadata: what it was trained on
_GAME = "config.env_config.env_name"


class FunctionPlayer:
    def __init__(self, function: Function, experiment: Experiment) -> None:
        self.function = function
        self.experiment = experiment

    def play(self, envs: Any, seed: int, watch: Watcher | None = None) -> None:
        obs, _ = envs.reset()
        starts = np.ones(envs.num_envs, bool)
        while envs.playing.any():
            actions = _checked_actions(self.function(obs, starts), envs.num_envs)
            obs, _, starts, _, _ = envs.step(np.where(envs.playing, actions, 0))


class OnnxPlayer:
    experiment: Experiment

    def __init__(self, path: Path) -> None:
        if not find_spec("onnxruntime"):
            raise Refused(f"ONNX is not installed. {project.how_to_install('onnx')}")
        import onnxruntime

        self.path = path
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = usable_cpus()
        try:  # from bytes, so that the file can name no other file to read
            self.session = onnxruntime.InferenceSession(path.read_bytes(), options, ["CPUExecutionProvider"])
        except Exception as error:
            raise Refused(f"{path} cannot be loaded as one whole ONNX file: {error}") from None
        self.shapes = {each.name: each.shape for each in self.session.get_inputs()}
        outputs = {each.name for each in self.session.get_outputs()}
        self.has_state = self.shapes.keys() == {"frames", *CARRIED}
        self.outputs = ["logits", "next_state"] if self.has_state else ["logits"]
        if not (self.has_state or self.shapes.keys() == {"frames"}) or not outputs >= set(self.outputs):
            raise Refused(
                f"{path} takes {', '.join(self.shapes)} and gives {', '.join(sorted(outputs))}. It must take "
                "`frames` and give `logits`. docs/libraries.md has the other names."
            )
        self.trained_on = json.loads(self.session.get_modelmeta().custom_metadata_map.get(GAME_KEY, "{}"))

    def play(self, envs: Any, seed: int, watch: Watcher | None = None) -> None:
        """It draws its actions as the kit's own policies do, so an export scores as its run does."""
        rng = np.random.default_rng(seed)
        count = envs.num_envs
        inputs = {"frames": envs.reset()[0]}
        if self.has_state:
            inputs["state"] = np.zeros((count, self.shapes["state"][1]), np.float32)
            inputs["starts"] = np.ones(count, bool)
            inputs["prev_actions"] = np.zeros(count, np.int64)
            inputs["prev_rewards"] = np.zeros(count, np.float32)
        while envs.playing.any():
            logits, *state = self._run(inputs)
            possible = np.flatnonzero(np.isfinite(logits).any(0))
            noise = rng.gumbel(size=(envs.playing.sum(), len(possible))).astype(np.float32)
            actions = np.zeros(count, np.int64)
            actions[envs.playing] = possible[(logits[envs.playing][:, possible] + noise).argmax(1)]
            inputs["frames"], rewards, ended, _, _ = envs.step(actions)
            if self.has_state:
                inputs |= dict(
                    zip(CARRIED, (*state, ended, actions, rewards.astype(np.float32)), strict=True)
                )

    def _run(self, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        count = len(inputs["frames"])
        try:
            outputs = list(self.session.run(self.outputs, inputs))
        except Exception as error:
            wanted = f"uint8 `frames` of the shape {[count, *FRAME_SHAPE]}, with any number of rows"
            raise Refused(f"{self.path} must take {wanted}: {error}") from None
        logits = outputs[0]
        if logits.shape != (count, NUM_ACTIONS):
            raise Refused(
                f"{self.path} gives logits of the shape {list(logits.shape)}, not {[count, NUM_ACTIONS]}."
            )
        if not np.isfinite(logits.max(1)).all():
            raise Refused(f"{self.path} gives logits that are NaN or infinite.")
        return outputs


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx" and not path.is_dir()


def rollout_outside(
    policy: Function | Path,
    episodes: int,
    seed: int,
    conditions: Mapping[str, Any],
    output: Path | None,
    level: int | None = None,
    video: Path | None = None,
) -> dict[str, Any]:
    """On the levels that `rollout` plays for the same seed.

    With `output`, the score is stored for `report`.
    """
    check_outputs(episodes, video, None)
    player: FunctionPlayer | OnnxPlayer
    name = output.resolve().name if output else "policy"
    if isinstance(policy, Path):
        player = OnnxPlayer(policy)
        player.experiment = _experiment(name, player.trained_on, conditions)
    else:
        player = FunctionPlayer(policy, _experiment(name, {}, conditions))
    if output:
        _check_output(output, player.experiment, level)
    # Unless it is given with `start_level`, `num_levels` says what the policy was trained on.
    chosen = conditions if "config.env_config.start_level" in conditions else {}
    levels, name = levels_to_play(player.experiment, level, chosen)
    result, clip = score(player, episodes, seed, usable_cpus(), levels)
    if name == "unseen levels":
        result["on_training_levels"], _ = score(player, episodes, seed, usable_cpus(), levels={})
    result.update(
        on=name, conditions={}, seed=seed, checkpoint=policy.name if isinstance(policy, Path) else ""
    )
    if output:
        data = player.experiment.to_data()
        write_json(output / RECORD, {"asked": data, "resolved": data})
        write_json(output / folder.SCORE, result)
        with replacing(output / folder.CLIP) as partial:
            write_short_clip(clip, partial)
    if video:
        with writing_for_user(video) as partial:
            write_video(clip, partial)
    return {"format_version": FORMAT_VERSION, **result}


def _experiment(name: str, trained_on: dict[str, Any], conditions: Mapping[str, Any]) -> Experiment:
    """It holds only the game and its options."""
    if _GAME not in conditions and "env_name" not in trained_on:
        raise Refused(f"Say which game this policy plays, by setting {_GAME}.")
    if unknown := [key for key in conditions if not key.startswith("config.env_config.")]:
        raise Refused(f"{unknown[0]} cannot be set for this policy. Set a key below config.env_config.")
    given = {"config.env_config": trained_on, **conditions}
    body = Draft.of(Document("--set", {name: {}})).with_values(given).document.data["config"]
    experiment = Experiment.stored({name: {"run": OUTSIDE, "config": body}}, "--set")
    return with_conditions(experiment, {"config.env_config": body["env_config"]})


def _check_output(output: Path, experiment: Experiment, level: int | None) -> None:
    if level is not None:
        raise Refused("--output stores a score on all levels. Leave out --level.")
    folder.refuse_links(output)
    record = Record.read(output)
    is_same = record and record.resolved == migrated(experiment.to_data())
    if output.exists() and not is_same and (not output.is_dir() or any(output.iterdir())):
        raise Refused(f"{output} holds other files, and nothing is overwritten. Choose a new folder.")
    check_writable(output / folder.SCORE, "--output")


def _checked_actions(given: Any, count: int) -> np.ndarray:
    try:
        actions = np.asarray(given.cpu() if hasattr(given, "cpu") else given)
    except ValueError:  # such as a pair of actions and a state
        actions = np.asarray(given, object)
    if actions.shape != (count,) or actions.dtype.kind not in "iu":
        raise Refused(
            f"The policy returned {actions.dtype} of the shape {actions.shape}. It must return one whole "
            f"number for each of the {count} frames, and nothing else."
        )
    if (outside := actions[(actions < 0) | (actions >= NUM_ACTIONS)]).size:
        raise Refused(
            f"The policy chose the action {outside[0]}. The game's actions are 0 to {NUM_ACTIONS - 1}."
        )
    return actions

"""Recognises a model or a wrapper that was written for another framework, and shows how to port it."""

import re
from pathlib import Path
from typing import Any

_MODEL = """Make it a plain torch module, named Model:

        class Model(torch.nn.Module):
            def __init__(self, observation_space, action_space, **custom_model_config):
                super().__init__()       # num_outputs is now action_space.n
            def forward(self, obs):      # this was input_dict["obs"]: uint8 [N, H, W, C]
                return logits, values    # values [N] is what value_function() returned

    RLlib's own algorithms take such a model too: see `run: rllib:PPO` in docs/libraries.md."""
_WRAPPER = """Make it a gymnasium vector wrapper, which sees all the envs at once:

        class Mine(gymnasium.vector.VectorWrapper):
            def step(self, actions):     # every array has a row for each env
                obs, rewards, terminated, truncated, info = self.env.step(actions)
                return obs, rewards, terminated, truncated, info

    To change only the frames, derive from VectorObservationWrapper, and define observations(self, frames).
    Where an episode has ended, obs is already the first frame of the next."""
# The base class that the kit wants: how the old one shows in a class or a file, what it is, and the fix.
_OLD = {
    "torch.nn:Module": (
        r"\b(Torch|TF)ModelV2\b|\b(Torch)?RLModule\b",
        "a ModelV2 or an RLModule of RLlib's",
        _MODEL,
    ),
    "gymnasium.vector:VectorEnv": (
        r"\bgym(nasium)?\.(core\.)?\w*Wrapper\b|\b(import|from) gym\b",
        "a gym wrapper of a single env",
        _WRAPPER,
    ),
}


def port_from_2020(target: str, found: Any, base: str | None, roots: list[Path]) -> tuple[str, str] | None:
    """The problem and its fix. Such a file often fails to import today, so then its text is searched."""
    if base not in _OLD:
        return None
    pattern, kind, fix = _OLD[base]
    if found is None:
        files = [root / f"{target.partition(':')[0].replace('.', '/')}.py" for root in roots]
        text = "".join(file.read_text(errors="replace") for file in files if file.is_file())
    else:
        text = " ".join(f"{each.__module__}.{each.__name__}" for each in getattr(found, "__mro__", ()))
    return (f"{target} is {kind}", fix) if re.search(pattern, text) else None


_ONE_STEP_LATE = (
    "it expects envs that reset one step late, and the kit's reset in the step that ends an episode"
)
_CONVERTS = "the kit needs NumPy arrays, and an info that is a dict"
_RENDERS = "the kit's envs are not rendered while they train"
# Gymnasium's own vector wrappers that cannot work under `wrappers`, with the reason and the fix.
_UNUSABLE = {
    "NormalizeObservation": (_ONE_STEP_LATE, "Scale the observations in the model."),
    "RecordEpisodeStatistics": (_ONE_STEP_LATE, "Remove it. progress.csv has the returns and the lengths."),
    **dict.fromkeys(("DictInfoToList", "ArrayConversion"), (_CONVERTS, "Remove it.")),
    **dict.fromkeys(("RecordVideo", "HumanRendering"), (_RENDERS, "Remove it, and use rollout --video.")),
}


def unusable_wrapper(target: str, found: Any) -> tuple[str, str] | None:
    """The problem and its fix."""
    for each in getattr(found, "__mro__", ()):
        if each.__module__.startswith("gymnasium.wrappers.vector") and each.__name__ in _UNUSABLE:
            reason, fix = _UNUSABLE[each.__name__]
            return f"{target} cannot be used here: {reason}", fix
    return None

"""Recognises a model or a wrapper from 2020, and shows how to port it."""

import re
from pathlib import Path
from typing import Any

_MODEL = """Make it a plain torch module, named Model:

        class Model(torch.nn.Module):
            def __init__(self, observation_space, action_space, **custom_model_config):
                super().__init__()       # num_outputs is now action_space.n
            def forward(self, obs):      # this was input_dict["obs"]: uint8 [N, H, W, C]
                return logits, values    # values [N] is what value_function() returned
"""
_WRAPPER = """Make it a gymnasium vector wrapper, which sees all the envs at once:

        class Mine(gymnasium.vector.VectorWrapper):
            def step(self, actions):     # every array has a row for each env
                obs, rewards, terminated, truncated, info = self.env.step(actions)
                return obs, rewards, terminated, truncated, info

    To change only the frames, derive from VectorObservationWrapper, and define observations(self, frames).
    Where an episode has ended, obs is already the first frame of the next."""
# The base class that the kit wants: how the old one shows in a class or a file, what it is, and the fix.
_OLD = {
    "torch.nn:Module": (r"\b(Torch|TF)ModelV2\b", "a ModelV2 of the old RLlib", _MODEL),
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

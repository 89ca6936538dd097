"""Plays at random and learns nothing: the floor that every other agent must beat."""

from dataclasses import dataclass

import procgen_kit
from procgen_kit import Batch


@dataclass
class Config(procgen_kit.Config):
    def __post_init__(self) -> None:
        self.model.custom_model = "uniform"


class Agent(procgen_kit.Agent):
    Config = Config
    ignored_keys = ("model", "clip_param")

    def update(self, batch: Batch) -> None:
        pass

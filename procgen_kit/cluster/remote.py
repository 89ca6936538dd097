"""The part of a run that Ray holds: its learners, or else its runners."""

from typing import Any

from procgen_kit.cluster.learners import LearnerGroup
from procgen_kit.cluster.runners import RemoteRunners
from procgen_kit.training.plan import Plan


def remote(plan: Plan, *arguments: Any, **options: Any) -> Any:
    if plan.is_rllibs:
        from procgen_kit.cluster.rllib.driver import Driver  # RLlib takes seconds to import

        return Driver(plan, *arguments, **options)
    return (LearnerGroup if plan.layout.num_learners > 1 else RemoteRunners)(plan, *arguments, **options)

"""The same checkpoint and seed, rolled out through a container and locally. It needs Docker."""

import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.harness import EXPERIMENT, print_ratio
from procgen_kit import make_envs
from procgen_kit.competition.evaluate import RECORD, evaluate
from procgen_kit.competition.rounds import Round
from procgen_kit.competition.scaffold import write_repository
from procgen_kit.competition.tree import Tree
from procgen_kit.runs import checkpoint
from procgen_kit.scoring.policy import Policy
from procgen_kit.scoring.referee import Referee, stream_seed
from procgen_kit.scoring.rollout import with_policy
from procgen_kit.system.files import read_json, write_json
from procgen_kit.system.machine import usable_cpus
from procgen_kit.system.project import DEFAULT_EXPERIMENT
from procgen_kit.training.process import keep_freed_memory

GAME = "starpilot"
EPISODES = 192
SEED = 0
ROUNDS = 3


def local(run: Path) -> tuple[list[float], float]:
    """What `rollout` does, timed over the same span as the evaluator's `play_seconds`."""

    def play(policy: Policy) -> tuple[list[float], float]:
        referee = Referee(partial(make_envs, {"env_name": GAME}), EPISODES, SEED, GAME, "easy")
        started = time.monotonic()
        policy.play(referee, stream_seed("actions", SEED))
        return referee.result()["returns"], time.monotonic() - started

    keep_freed_memory()
    return with_policy(checkpoint.find(run), usable_cpus(), play)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "submission")
        output = Path(scratch, "evaluation")
        write_repository(root)
        shutil.copyfile(EXPERIMENT, root / DEFAULT_EXPERIMENT)
        round_ = Round(games={GAME: 1}, timesteps_total=1024, episodes=EPISODES)
        pairs = []
        for _ in range(ROUNDS):
            result = evaluate(Tree.of_checkout(root), round_, SEED, output, tag="procgen-kit:benchmark")
            if result["status"] != "scored":
                raise SystemExit(result["reason"])
            game = result["games"][GAME]
            returns, seconds = local(next((output / GAME / "outputs").iterdir()))
            if returns != game["returns"]:
                raise SystemExit("The returns differ.")
            pairs.append((EPISODES / game["play_seconds"], EPISODES / seconds))
            # The next round then repeats only the rollout.
            (output / GAME / "result.json").unlink()
            write_json(output / RECORD, {**(read_json(output / RECORD) or {}), "status": "running"})
    print(f"All {EPISODES} returns are equal.")
    print_ratio("Through the container / local, in episodes/s", pairs, ">= 0.8")


if __name__ == "__main__":
    main()

"""Runs a round on a submission: build, then train and roll out each game in containers."""

import csv
import hashlib
import json
import os
import socket
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from procgen_kit.competition import bridge, image, isolation, untrusted
from procgen_kit.competition.containers import Limits, Sandbox, folder_owner, remove_leftovers
from procgen_kit.competition.engine import USABLE_MEMORY, Slot, has_gpu
from procgen_kit.competition.rounds import Round
from procgen_kit.competition.static import check_static
from procgen_kit.competition.tree import Tree
from procgen_kit.config.games import GAMES
from procgen_kit.envs.procgen import make_envs, require_qt
from procgen_kit.reporting.plots import scored_curve
from procgen_kit.runs.progress import parse_rows
from procgen_kit.scoring.referee import CLIP_ENVS, SHORT_CLIP_STEPS, Referee, stream_seed
from procgen_kit.scoring.statistics import Estimate, return_interval
from procgen_kit.scoring.video import write_video
from procgen_kit.system.errors import Failed, Refused
from procgen_kit.system.files import FORMAT_VERSION, read_json, write_json
from procgen_kit.system.locks import locked
from procgen_kit.system.project import ROUND_VARIABLE

RECORD = "evaluation.json"
LOG = "log.txt"
# In a game's folder, once it has got that far.
TRAINED = "trained.json"
RESULT = "result.json"
PUBLIC_CLIP = "public-clip.gif"  # an earlier release's clip.gif shows secret levels, and is served to nobody
PUBLIC_SEED = 1  # of the levels that a server films
CURVE_POINTS = 200
MAX_BUILD_LOG = 2_000_000


def identity(tree: Tree, round_: Round, seed: int) -> str:
    """What an evaluation must share with an earlier one to go on from it."""
    return hashlib.sha256(json.dumps([tree.digest(), round_.scoring(), seed]).encode()).hexdigest()


def owner_of(output: Path) -> str:
    """Labels the containers of the evaluation in this folder."""
    return hashlib.sha256(os.fsencode(output.resolve())).hexdigest()[:16]


def evaluate(
    tree: Tree,
    round_: Round,
    seed: int,
    output: Path,
    tag: str | None = None,
    echo: Callable[[str], None] = lambda text: None,
    on_phase: Callable[[str, str | None], None] = lambda phase, game: None,
    slot: Slot | None = None,
    weights: Path | None = None,
    failed_tag: str | None = None,
    on_server: bool = False,
) -> dict[str, Any]:
    """The result, scored or failed. Games that `output` already holds a result for are not run again.

    A game is not trained if the earlier evaluation in `weights` still has its checkpoint. On a
    server, the code is a stranger's and the levels are secret: the build is isolated, and other levels are
    filmed.
    """
    require_qt()
    with image.connect() as client, locked(output, "Wait for it, or choose another --output."):
        current = identity(tree, round_, seed)
        before = read_json(output / RECORD)
        if before and before.get("identity") != current:
            raise Refused(
                f"{output} holds an evaluation of other code, another round or another seed. "
                "Choose another --output."
            )
        if not before and any((output / name).exists() for name in (RECORD, LOG, *round_.games)):
            raise Refused(
                f"{output} holds files that an evaluation would overwrite. Choose another --output."
            )
        if before and before.get("status") == "scored":
            echo(f"{output} holds this very evaluation already.\n")
            return before
        write_json(output / RECORD, {"identity": current, "status": "running"})
        with (output / LOG).open("a", encoding="utf-8", errors="replace", buffering=1) as file:

            def log(text: str) -> None:
                file.write(text)
                echo(text)

            evaluation = _Evaluation(
                client, round_, seed, output, log, on_phase, slot or Slot(), weights, on_server
            )
            result = evaluation.run(tree, tag or image.default_tag(tree), failed_tag)
        result = {
            "identity": current,
            "round": round_.name,
            "output": str(output),
            "log": str(output / LOG),
            **result,
        }
        write_json(output / RECORD, result)
    return {"format_version": FORMAT_VERSION, **result}


def overall_score(games: dict[str, dict[str, Any]], round_: Round) -> Estimate:
    """The weighted normalised score. Its interval covers the luck of episodes, not of training."""
    mode = round_.distribution_mode
    shares = {game: weight / sum(round_.games.values()) for game, weight in round_.games.items()}
    ends = {game: getattr(GAMES[game], mode) for game in shares}
    # Normalising is linear, so the score is a weighted sum of the mean returns, less that of the blind ones.
    slopes = {game: shares[game] / (best - blind) for game, (blind, best) in ends.items()}
    offset = sum(slopes[game] * blind for game, (blind, _) in ends.items())
    mean, interval = return_interval([games[game]["returns"] for game in shares], list(slopes.values()))
    scale = sum(slopes.values())
    return scale * mean - offset, interval and [scale * bound - offset for bound in interval]


class _Evaluation:
    def __init__(
        self,
        client: Any,
        round_: Round,
        seed: int,
        output: Path,
        log: Callable[[str], None],
        on_phase: Callable[[str, str | None], None],
        slot: Slot,
        weights: Path | None,
        on_server: bool,
    ) -> None:
        self.on_server = on_server
        self.client = client
        self.round = round_
        self.seed = seed
        self.output = output
        self.log = log
        self.on_phase = on_phase
        self.owner = owner_of(output)
        self.phase = "validate"
        self.game: str | None = None
        self.image = ""
        engine = client.info()
        self.slot = slot
        self.weights = weights
        self.cpus = min(round_.cpus, len(slot.cores or range(engine["NCPU"])))
        self.memory = int(min(round_.memory_gb * 2**30, USABLE_MEMORY * engine["MemTotal"]))
        self.gpu = has_gpu(client, round_)

    def run(self, tree: Tree, tag: str, failed_tag: str | None) -> dict[str, Any]:
        games: dict[str, dict[str, Any]] = {}
        remove_leftovers(self.client, self.owner)
        if (self.cpus, self.gpu) != (self.round.cpus, self.round.gpu) or self.memory < int(
            self.round.memory_gb * 2**30
        ):
            self.log(
                f"This engine is smaller than the round's node. Containers get {self.cpus} CPU(s), "
                f"{self.memory / 2**30:.0f} GiB and {'one' if self.gpu else 'no'} GPU.\n"
            )
        try:
            self.enter("validate")
            # The round sets the budgets, so the experiment's own cannot break it.
            errors = [
                p
                for p in check_static(tree)
                if p.severity == "error" and p.code not in ("rule-steps", "rule-time")
            ]
            if errors:
                raise Failed("\n".join(map(str, errors[:50])))
            self.enter("build")
            self.image = self.build(tree, tag, failed_tag)
            for game in self.round.games:
                games[game] = self.finished(game) or self.play(game)
        except Failed as failure:
            self.log(f"== Failed in {self.phase}: {failure}\n")
            failed = {"phase": self.phase, "game": self.game, "reason": str(failure)}
            return {"status": "failed", "score": None, "ci95": None, "games": games, **failed}
        score, interval = overall_score(games, self.round)
        return {"status": "scored", "score": score, "ci95": interval, "games": games}

    def enter(self, phase: str, game: str | None = None) -> None:
        self.phase = phase
        self.game = game
        self.log(f"== {phase} {game or ''}".rstrip() + "\n")
        self.on_phase(phase, game)

    def build(self, tree: Tree, tag: str, failed_tag: str | None) -> str:
        options = image.BuildOptions(seconds=self.round.build_time_s, failed_tag=failed_tag)
        with ExitStack() as stack:
            if self.on_server:
                isolation.refuse_engine_fetches(tree)
                limited = replace(options, memory=self.memory)
                options = stack.enter_context(isolation.isolated(self.client, limited, self.owner))
            return image.build(self.client, tree, tag, options, self.owner, self.build_log())

    def build_log(self) -> Callable[[str], None]:
        room = MAX_BUILD_LOG

        def log(text: str) -> None:
            nonlocal room
            self.log(text[: max(0, room)])
            room -= len(text)

        return log

    def finished(self, game: str) -> dict[str, Any] | None:
        result = read_json(self.output / game / RESULT)
        if result:
            self.log(f"== {game} is finished already\n")
            del result["format_version"]
        return result

    def play(self, game: str) -> dict[str, Any]:
        folder = self.output / game
        outputs = folder / "outputs"  # the only folder that a container can write
        outputs.mkdir(parents=True, exist_ok=True)
        os.chown(outputs, *folder_owner())
        if self.weights and untrusted.find_run(self.weights / game / "outputs"):
            outputs = self.weights / game / "outputs"
        elif not read_json(folder / TRAINED):
            if self.weights:
                self.log(f"The weights for {game} are no longer stored, so it is trained again.\n")
            self.enter("train", game)
            overrides = {ROUND_VARIABLE: json.dumps(self.round.overrides(game))}
            with self.sandbox(
                "--train", self.round.time_total_s, overrides, writable={"/outputs": outputs}
            ) as box:
                box.wait()
        run = untrusted.find_run(outputs)
        if run is None:
            self.phase = "train"
            self.game = game
            raise Failed("Training left no checkpoint in $OUTPUTS_DIR.")
        write_json(folder / TRAINED, {})
        self.enter("rollout", game)
        result, clip = self.roll_out(game, outputs, self.round.episodes, self.seed)
        if not self.on_server:
            write_video(clip, folder / "clip.gif", scale=1)
        elif not self.weights:  # the final shows no clips
            self.film(game, outputs, folder / PUBLIC_CLIP)
        (folder / "curve.png").write_bytes(scored_curve(_curve(run), result))
        write_json(folder / RESULT, result)
        self.log(f"{game}: mean return {result['mean_return']:.2f} over {result['episodes']} episodes\n")
        return result

    def film(self, game: str, outputs: Path, path: Path) -> None:
        try:
            _, clip = self.roll_out(game, outputs, CLIP_ENVS, PUBLIC_SEED)
        except Failed as failure:  # the score stands
            self.log(f"No clip could be filmed: {failure}\n")
        else:
            write_video(clip, path, scale=1)

    def roll_out(
        self, game: str, outputs: Path, episodes: int, seed: int
    ) -> tuple[dict[str, Any], list[Any]]:
        mode = self.round.distribution_mode
        make = partial(make_envs, {"env_name": game, "distribution_mode": mode})
        referee = Referee(make, episodes, seed, game, mode)
        with (
            tempfile.TemporaryDirectory(prefix="pk", dir="/tmp") as scratch,
            socket.socket(socket.AF_UNIX) as listener,
            closing(referee),
        ):
            door = Path(scratch, "door")  # `scratch` itself stays closed to other users of this host
            door.mkdir()
            door.chmod(0o755)
            listener.bind(str(door / "socket"))
            (door / "socket").chmod(0o666)
            listener.listen(1)
            environment = {"PROCGEN_KIT_REFEREE": "/referee/socket", "EPISODES": str(episodes)}
            readable = {"/outputs": outputs, "/referee": door}
            with self.sandbox("--rollout", self.round.rollout_time_s, environment, readable=readable) as box:
                seconds = bridge.serve(listener, referee, game, stream_seed("actions", seed), box.running)
        return {**referee.result(), "play_seconds": seconds}, referee.clip[:SHORT_CLIP_STEPS]

    def sandbox(self, flag: str, seconds: float, environment: dict[str, str], **mounts: Any) -> Sandbox:
        disk = int(self.round.disk_gb * 2**30)
        limits = Limits(
            seconds + self.round.startup_time_s, self.cpus, self.memory, disk, self.gpu, self.slot
        )
        environment = {"AICROWD_IS_GRADING": "1", "OUTPUTS_DIR": "/outputs", **environment}
        return Sandbox(
            self.client, self.image, ["./run.sh", flag], limits, self.owner, self.log, environment, **mounts
        )


def _curve(run: Path) -> list[list[float]]:
    """Steps and returns as the submission logged them. They are shown, and never scored."""
    rows = []
    with suppress(csv.Error):
        rows = parse_rows(untrusted.read(run / "progress.csv"))
    points = [[row["env_steps"], row["mean_return"]] for row in rows if "mean_return" in row]
    plausible = [point for point in points if max(map(abs, point)) < 1e12]
    return plausible[:: -(len(plausible) // CURVE_POINTS + 1)][::-1]

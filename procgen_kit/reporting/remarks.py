"""What a reader must know of the runs that are not all alike and healthy."""

import shlex
from collections.abc import Iterator

from procgen_kit.reporting.runs import Run
from procgen_kit.runs import code, folder
from procgen_kit.runs.manifest import by_step, newest_whole

Remark = tuple[str, str]  # a sentence, and any command or cause that follows it


def about_run(run: Run, score_name: str | None) -> Iterator[Remark]:
    path = shlex.quote(str(run.path))
    checkpoints = by_step(run.path / "checkpoints")
    whole = newest_whole(run.path)
    has_failed = run.summary.get("stop_reason") == "failed"
    if has_failed:
        yield f"{run.name} failed. Mend this cause before you train it again:", str(run.summary.get("error"))
    if run.repeats:
        yield f"{run.name} is left out of the scores and curves: it repeats the seed of {run.repeats}.", ""
    if run.ended_early:
        yield f"{run.name} is left out of the scores: it ended early, after {run.env_steps:,} steps.", ""
    elif run.stop_reason == "time":
        yield f"{run.name} was ended by its time limit, after {run.env_steps:,} steps.", ""
    if run.is_outside:
        return
    if without := [game for game in run.games if not run.curve(game)]:
        yield f"{run.name} has no curve: it has logged no finished episode of {', '.join(without)}.", ""
    if whole and whole != checkpoints[0]:
        yield f"The last checkpoint of {run.name} is damaged, so {whole.name} stands for it.", ""
    if edited := code.edited(run.code):
        yield f"{run.name} was resumed with other code: {', '.join(edited)}.", ""
    if run.score:
        return
    if not whole:
        kind = "undamaged checkpoint" if checkpoints else "checkpoint"
        reason = f"{run.name} is not scored: it has no {kind}."
        can_go_on = not (has_failed or run.is_finished)
        yield (
            (f"{reason} Run:", f"./run.sh train {path}/experiment.yaml --output {path}")
            if can_go_on
            else (reason, "")
        )
        return
    stored = folder.score_file(run.path, score_name)
    if not stored.exists():
        reason = "it has had no rollout" if score_name is None else f"it has no score named {score_name}"
    elif folder.stored_score(run.path, None, score_name):
        reason = "its rollout is of other weights than its newest"
    else:
        reason = f"its {stored.name} is damaged"
    options = "" if score_name is None else f" --store {score_name} --set KEY=VALUE"
    yield f"{run.name} is not scored: {reason}. Run:", f"./run.sh rollout {path}{options}"


def about_setting(label: str, runs: list[Run]) -> Iterator[Remark]:
    if any(run.settings != runs[0].settings for run in runs):
        yield f"{label} has other settings or other code for some games than for others.", ""
    for conditions in dict.fromkeys(
        ", ".join(f"{k}={v}" for k, v in run.score.get("conditions", {}).items()) for run in runs if run.score
    ):
        if conditions:
            yield f"{label} is scored with:", conditions

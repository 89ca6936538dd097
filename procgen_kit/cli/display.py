"""Prints the results of training and scoring."""

from collections import Counter
from typing import Any

from procgen_kit.cli.output import err, interval, out, print_table
from procgen_kit.training.advice import duration


def print_summary(summary: dict[str, Any]) -> None:
    endings = {
        "steps": "Finished: the step budget is spent.",
        "time": "Finished: the time limit is reached.",
        "iterations": "Finished: stop.training_iteration is reached.",
        "return": "Finished: stop.episode_reward_mean is reached.",
        "interrupted": "Interrupted and saved. Repeat the command to go on.",
    }
    if summary["stop_reason"] == "failed":
        err.print(f"Training failed. {summary['error']}", style="red")
        if summary["checkpoint"]:
            err.print(
                f"The checkpoint {summary['checkpoint']} is intact. Repeat the command to go on from it."
            )
        else:
            err.print("Nothing was saved. Mend the cause, then repeat the command.")
        return
    ending = endings[summary["stop_reason"]]
    if not summary["trained_steps"]:
        ending = "It stopped before its first update, so the weights have learnt nothing."
    out.print(ending, style="bold")
    out.print(
        f"{summary['trained_steps']:,} trained steps in {duration(summary['train_seconds'])}, "
        f"{summary['steps_per_second']:,.0f} steps/s. Run: {summary['run']}"
    )
    if summary.get("best_checkpoint"):
        out.print(f"Best checkpoint: {summary['best_checkpoint']}")
    if summary["trained_steps"]:
        total = summary["train_seconds"]
        out.print(
            "Time: "
            + ", ".join(
                f"{name} {seconds / total:.0%}" for name, seconds in summary["time_split"].items() if seconds
            )
            + "."
        )
        out.print(f"Bottleneck: {summary['bottleneck']}. {summary['advice']}")


def print_score(result: dict[str, Any], stored_as: str | None = None) -> None:
    parts: dict[str, Any] = {result["on"]: result}
    if "on_training_levels" in result:
        parts["training levels"] = result["on_training_levels"]
    if conditions := result["conditions"]:
        fate = f"is stored as {stored_as}" if stored_as else "is not stored: --store NAME would keep it"
        out.print(f"With {', '.join(f'{k}={v}' for k, v in conditions.items())}. This score {fate}.")
    rows = [
        [
            part["game"],
            name,
            str(part["episodes"]),
            interval(part),
            number(part["normalized_score"], 3),
            _endings(part),
        ]
        for name, whole in parts.items()
        for part in ([*whole["games"].values(), whole | {"game": "mean"}] if "games" in whole else [whole])
    ]
    print_table(["game", "on", "episodes", "mean return", "normalised", "ended"], rows)


def describe_speed(speed: dict[str, Any]) -> str:
    verdict = "fits" if speed["fits_time_limit"] else "does not fit"
    return (
        f"At about {speed['steps_per_second']:,.0f} steps/s on this machine, {speed['budget_steps']:,} "
        f"steps take {duration(speed['budget_seconds'])}. That {verdict} the time limit of "
        f"{duration(speed['time_limit_s'])}."
    )


def describe_winner(best: dict[str, Any]) -> str:
    def listed(values: dict[str, Any]) -> str:
        return ", ".join(f"{key}={value}" for key, value in values.items())

    lead = best["lead"]
    if lead is None:
        return (
            f"The only setting that was trained to the end has {best['score']:.3f}: {listed(best['values'])}"
        )
    if not lead["is_clear"]:
        return (
            f"No clear winner. {listed(best['values'])} has the highest score, {best['score']:.3f}, but "
            f"cannot be told from {listed(lead['over'])}, which is {lead['difference']:.3f} behind. Add "
            "--seeds or --episodes."
        )
    low, high = lead["ci95"]
    text = f"Best, with {best['score']:.3f}: {listed(best['values'])}\n"
    text += f"It leads the next by {lead['difference']:.3f} (95% interval {low:.3f} to {high:.3f})."
    if not lead["over_seeds"]:
        text += (
            " That covers the luck of the episodes only. Another seed may rank them otherwise: add --seeds."
        )
    return text


def _endings(result: dict[str, Any]) -> str:
    counts = Counter(result["outcomes"]).most_common()
    return ", ".join(f"{outcome} {count / result['episodes']:.0%}" for outcome, count in counts)


def number(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:,.{digits}f}"

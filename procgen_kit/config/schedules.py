"""Schedules: values at some places of a run, joined by straight lines."""

import re
from typing import Annotated, Any

import numpy as np
from pydantic import PlainValidator

# A run whose steps keep up with its clock, give or take this share of the time limit, goes by steps alone.
TIME_SLACK = 0.25
CONSTANTS = {"lr_schedule": "lr", "entropy_coeff_schedule": "entropy_coeff"}  # what each one replaces


def _checked_place(place: Any) -> int | str:
    if isinstance(place, str):
        if share := re.fullmatch(r"(\d+(?:[.,]\d+)?) *%", place.strip()):
            percent = float(share[1].replace(",", "."))
            if percent > 100:
                raise ValueError(f"the place {place} lies past the budget. Use 100% at most")
            return f"{percent:.10g}%"
        if place.strip().isdecimal():
            return int(place)
    elif type(place) is int:
        return place
    elif type(place) is float and place.is_integer() and place != 1:  # 1.0 might mean the whole budget
        return int(place)
    raise ValueError(
        f"the place {place!r} is neither a share of the budget, such as 100%, nor a whole number of game "
        "steps"
    )


Schedule = list[tuple[Annotated[int | str, PlainValidator(_checked_place)], float]]


def places_in_steps(points: Schedule, budget: int) -> list[float]:
    return [float(place[:-1]) * budget / 100 if isinstance(place, str) else place for place, _ in points]


def in_steps(points: Schedule | None, budget: int) -> list[list[float]] | None:
    """One spelling for schedules that are the same at this budget."""
    if points is None:
        return None
    places = places_in_steps(points, budget)
    return [[round(place), value] for place, (_, value) in zip(places, points, strict=True)]


def value_at(points: Schedule, budget: int, env_steps: int, time_share: float = 0) -> float:
    """A run that falls far behind its clock goes by that instead, and so ends the schedule in time."""
    places = places_in_steps(points, budget)
    by_time = (time_share - TIME_SLACK) / (1 - TIME_SLACK) * min(places[-1], budget)
    return float(np.interp(max(env_steps, by_time), places, [value for _, value in points]))


def scheduled_rates(config: Any, budget: int, env_steps: int, time_share: float) -> list[float]:
    """The learning rate, and the weight of the entropy bonus."""
    rates = []
    for schedule, constant in CONSTANTS.items():
        points = getattr(config, schedule)
        rates.append(value_at(points, budget, env_steps, time_share) if points else getattr(config, constant))
    return rates


def is_ordered(points: Schedule, budget: int) -> bool:
    places = places_in_steps(points, budget)
    values = [value for _, value in points]
    return bool(points) and places == sorted(set(places)) and min(places + values) >= 0

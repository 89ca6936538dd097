"""Checks plain data against dataclasses and signatures, and collects every problem with its line."""

import dataclasses
import difflib
import inspect
import math
import re
import reprlib
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from pydantic import Field, PydanticUserError, TypeAdapter, ValidationError

from procgen_kit.config.reader import Document, Keys
from procgen_kit.system.errors import Problem, Refused, suggest

Settings = TypeVar("Settings")
INVALID: Any = object()
RANGES = ("uniform", "loguniform", "log_uniform", "log-uniform", "choice")
_BOUND_WORDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}
_TYPE_WORDS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    type(None): "null",
}


@dataclasses.dataclass(frozen=True)
class Key:
    """One key of a settings dataclass."""

    name: str
    attribute: str
    kind: Any
    doc: str
    bounds: dict[str, float]


def keys_of(settings: type) -> list[Key]:
    """A subclass that only changes a default keeps the key's name, bounds and text."""
    hints = get_type_hints(settings, include_extras=True)
    found = []
    for field in dataclasses.fields(settings):
        declared = (vars(base).get("__dataclass_fields__", {}).get(field.name) for base in settings.__mro__)
        meta: Any = next((f.metadata for f in declared if f and f.metadata), {})
        name = meta.get("key") or field.name
        found.append(Key(name, field.name, hints[field.name], meta.get("doc", ""), meta.get("bounds", {})))
    return found


def as_data(value: Any) -> Any:
    """Settings as the plain data that a YAML file would hold."""
    if dataclasses.is_dataclass(value):
        return {key.name: as_data(getattr(value, key.attribute)) for key in keys_of(type(value))}
    if isinstance(value, dict):
        return {name: as_data(item) for name, item in value.items()}
    return [as_data(item) for item in value] if isinstance(value, list | tuple) else value


class Checker:
    def __init__(self, document: Document, code: str = "experiment-invalid") -> None:
        self.document = document
        self.code = code
        self.problems: list[Problem] = []
        self.notices = document.notices
        self.ignored: list[str] = []

    def error(self, keys: Keys, message: str, fix: str) -> None:
        file, line = self.document.locate(keys)
        prefix = f"{'.'.join(map(str, keys))}: " if keys else ""
        self.problems.append(Problem(self.code, file, prefix + message, fix, line))

    def raise_problems(self) -> None:
        if self.problems:
            raise Refused(sorted(self.problems, key=lambda problem: problem.line or 0))

    def mapping(self, given: Any, keys: Keys) -> dict[str, Any]:
        if given is not None and not isinstance(given, dict):
            fix = "Write `key: value` lines below it, with a space after each colon."
            self.error(keys, f"is {reprlib.repr(given)}", fix)
        return dict(given) if isinstance(given, dict) else {}

    def build(self, settings: type[Settings], given: Any, keys: Keys) -> Settings:
        """An instance in which each bad value has its default, so that checking can go on."""
        known = {key.name: key for key in keys_of(settings)}
        values = {}
        bad = []
        taken = [name for name in known if isinstance(given, dict) and name in given]
        for name, value in self.mapping(given, keys).items():
            if name not in known:
                free = {key.name: (key.kind, key.bounds) for key in known.values() if key.name not in given}
                self.error((*keys, name), "unknown key", _other_key(name, value, free, taken))
                continue
            key = known[name]
            checked = self.value(key.kind, value, (*keys, name), key.bounds)
            if checked is INVALID:
                bad.append(name)
            else:
                values[key.attribute] = checked
        built = settings(**values)
        for name, message, fix in getattr(built, "conflicts", list)():
            # A conflict with a default that only stands in for a bad value is none.
            if not any(word == name or word in message for word in bad):
                self.error((*keys, name), message, fix)
        return built

    def arguments(self, target: Callable[..., Any], given: Any, keys: Keys, skip: int) -> dict[str, Any]:
        """Checks keyword arguments against a class whose first `skip` arguments the kit passes."""
        parameters = list(inspect.signature(target).parameters.values())[skip:]
        named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        try:
            hints = get_type_hints(target.__init__, include_extras=True)
        except NameError:
            hints = {}
        options = self.mapping(given, keys)
        free: Any = {name: (hints.get(name, Any), {}) for name in named if name not in options}
        taken = [name for name in named if name in options]
        for name, value in options.items():
            if name in named:
                options[name] = self.value(hints.get(name, Any), value, (*keys, name))
            elif not any(p.kind == p.VAR_KEYWORD for p in parameters):
                self.error((*keys, name), "unknown option", _other_key(name, value, free, taken))
        for name, parameter in named.items():
            if parameter.default is parameter.empty and name not in options:
                self.error(keys, f"`{name}` is missing", f"Add `{name}: ...`.")
        return options

    def value(self, kind: Any, value: Any, keys: Keys, bounds: dict[str, float] | None = None) -> Any:
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            return self.build(kind, value, keys)
        if isinstance(value, dict) and "grid_search" in value:
            self.error(keys, "is a grid of values", "Run it with `sweep`, or keep one value.")
            return INVALID
        if value is None and get_origin(kind) in (dict, list):
            return get_origin(kind)()
        options = list(_options(kind))
        words = [option for option in options if isinstance(option, str)]
        if words and (listed := next((each for each in options if get_origin(each) is list), None)):
            return self._one_or_several(get_args(listed)[0], value, keys)
        if isinstance(value, str):
            spellings = {word.lower(): word for word in words}
            if type(None) in options and "none" not in spellings and value.strip().lower() == "none":
                return None
            value = spellings.get(value.strip().lower(), value)
            if (int in options or float in options) and re.fullmatch(r"[1-9]\d{0,2}([, ]\d{3})+", value):
                value = int(re.sub(r"\D", "", value))
            elif float in options and (clock := re.fullmatch(r"(\d+):(\d\d)", value)):
                seconds = 60 * int(clock[1]) + int(clock[2])
                fix = f"Use `{keys[-1]}: {60 * seconds}` if it is h:mm, or {seconds} if it is m:ss."
                self.error(keys, f"{value} is ambiguous", fix)
                return INVALID
        try:
            checked = TypeAdapter(kind).validate_python(value)
            if isinstance(checked, int | float) and not isinstance(checked, bool):
                if isinstance(value, bool) or not (isinstance(checked, int) or math.isfinite(checked)):
                    raise ValueError
                TypeAdapter(Annotated[float, Field(**bounds or {})]).validate_python(checked)
        except PydanticUserError:  # a type that only the user's code understands
            return value
        except ValueError as error:
            only_words = words and len(words) == len(options)
            fix = suggest(value, words) if only_words else _expected(options, bounds or {}, error)
            if isinstance(value, dict) and set(value) & set(RANGES):
                fix = "Run a range with `sweep --samples N`, or keep one value."
            self.error(keys, f"{reprlib.repr(value)} is not valid", fix)
            return INVALID
        return checked

    def _one_or_several(self, kind: Any, value: Any, keys: Keys) -> Any:
        if isinstance(value, str) and "," in value:
            value = value.split(",")
        if not isinstance(value, list):
            return self.value(kind, value, keys)
        checked = [self.value(kind, each, keys) for each in value]
        return INVALID if INVALID in checked else checked


def _other_key(name: str, value: Any, free: dict[str, tuple[Any, dict[str, float]]], taken: list[str]) -> str:
    """The fix for an unknown key: a near one that would take its value, if there is one."""
    if run_together := re.fullmatch(r"(\w+) *[:= ] *(.+)", str(name)):
        return f"Write `{run_together[1]}: {run_together[2]}`, with a colon and then a space."
    for near in difflib.get_close_matches(str(name).lower(), free):
        trial = Checker(Document(""))
        trial.value(free[near][0], value, (near,), free[near][1])
        if not trial.problems:
            return f"Did you mean `{near}`?"
    for near in difflib.get_close_matches(str(name).lower(), taken, cutoff=0.75):
        return f"Remove it. If you meant `{near}`, which is set too, use that name."
    listed = (
        f"The keys here are: {', '.join(free)}."
        if 0 < len(free) <= 10
        else "docs/experiments.md lists the keys."
    )
    return f"Remove it. {listed}"


def _options(kind: Any) -> Iterator[Any]:
    """The words and types that a union allows."""
    origin = get_origin(kind)
    if origin is Literal:
        yield from get_args(kind)
    elif "Union" in getattr(origin, "__name__", ""):
        for member in get_args(kind):
            yield from _options(member)
    else:
        yield kind


def _expected(options: list[Any], bounds: dict[str, float], error: ValueError) -> str:
    if isinstance(error, ValidationError) and not all(
        isinstance(option, str) or option in _TYPE_WORDS for option in options
    ):
        first = error.errors()[0]
        return first["msg"] + (f" (at {'.'.join(map(str, first['loc']))})." if first["loc"] else ".")
    limits = " and ".join(f"{_BOUND_WORDS[name]} {limit}" for name, limit in bounds.items())
    names = [f"`{o}`" if isinstance(o, str) else _TYPE_WORDS.get(o, "a number") for o in options]
    names[0] += f" that is {limits}" if limits else ""
    return f"Use {', or '.join(names)}."

"""Turns YAML into plain data, and remembers the line of every key. It never builds objects."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from procgen_kit.system.errors import Problem, Refused
from procgen_kit.system.files import read_text

Keys = tuple[str | int, ...]
MAX_NODES = 20_000
_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    """Also reads `5e-4` and `8e6` as numbers, which YAML 1.1 leaves as text."""


_Loader.add_implicit_resolver(
    _TAG + "float", re.compile(r"^[-+]?(\d[\d_]*\.?[\d_]*|\.\d+)[eE][-+]?\d+$"), list("-+0123456789.")
)


@dataclass
class Document:
    source: str
    data: Any = None
    lines: dict[Keys, int] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    templates: set[str] = field(default_factory=set)  # top-level keys that an alias refers to
    overridden: set[Keys] = field(default_factory=set)

    def below(self, key: str) -> "Document":
        lines = {keys[1:]: line for keys, line in self.lines.items() if keys[:1] == (key,)}
        return Document(self.source, self.data[key], lines, self.notices)

    def locate(self, keys: Keys) -> tuple[str, int | None]:
        """Where a key was written, or else the nearest key above it."""
        if any(
            keys[: len(given)] == given or given[: len(keys)] == keys for given in self.overridden if keys
        ):
            return "--set", None
        above = (keys[:length] for length in range(len(keys), -1, -1))
        return self.source, next((self.lines[k] for k in above if k in self.lines), None)


def read_yaml(path: Path) -> Document:
    return parse_yaml(read_text(path), str(path))


def parse_yaml(text: str, source: str) -> Document:
    document = Document(source)

    def refuse(line: int | None, message: str, fix: str) -> Refused:
        return Refused([Problem("unreadable", source, message, fix, line)])

    try:
        loader = _Loader(text.replace("\u00a0", " "))
        root = loader.get_single_node()
        if root is not None:
            document.data = _Converter(loader, document).convert_root(root)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        message = ", ".join(filter(None, (error.context, error.problem)))
        if line and "\t" in (written := "".join(text.splitlines()[line - 1 : line]).partition("#")[0]):
            where = "its indentation" if "\t" in written[: len(written) - len(written.lstrip())] else "it"
            raise refuse(line, f"the line has a tab in {where}", "Replace the tabs with spaces.") from None
        raise refuse(line, message, "Correct the YAML there, or on the line above.") from None
    except yaml.YAMLError as error:
        raise refuse(None, str(error).splitlines()[0], "Save it as plain UTF-8 text.") from None
    except RecursionError:
        raise refuse(None, "nests too deeply, or contains itself", "Write it out flat.") from None
    return document


class _Converter:
    def __init__(self, loader: _Loader, document: Document) -> None:
        self.loader = loader
        self.document = document
        self.seen: set[int] = set()
        self.aliased: set[int] = set()
        self.count = 0

    def convert_root(self, root: yaml.Node) -> Any:
        data = self.convert(root, ())
        if isinstance(root, yaml.MappingNode):
            self.document.templates = {
                key.value
                for key, value in root.value
                if id(value) in self.aliased or key.value.startswith((".", "x-"))
            }
        return data

    def convert(self, node: yaml.Node, keys: Keys) -> Any:
        (self.aliased if id(node) in self.seen else self.seen).add(id(node))
        self.count += 1
        if self.count > MAX_NODES:
            raise self.refuse(node, f"expands to more than {MAX_NODES} values", "Use fewer aliases.")
        kind = node.tag.removeprefix(_TAG)
        if kind == "map" and isinstance(node, yaml.MappingNode):
            return self.mapping(node, keys)
        if kind == "seq" and isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self.document.lines[(*keys, index)] = item.start_mark.line + 1
            return [self.convert(item, (*keys, index)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.ScalarNode) and kind in ("str", "timestamp", "value"):
            return node.value
        if isinstance(node, yaml.ScalarNode) and kind in ("null", "bool", "int", "float"):
            try:
                if kind == "int" and node.value.isdecimal():
                    return int(node.value)  # 010 is ten, not YAML 1.1's eight
                if node.value.count(":") == 1:
                    return node.value  # YAML 1.1 reads 2:00 as 120, where people often mean two hours
                return self.loader.construct_object(node)
            except (ValueError, KeyError, IndexError):
                raise self.refuse(node, f"{node.value[:40]!r} is no {kind}", "Correct it.") from None
        raise self.refuse(node, f"the tag {node.tag} is not allowed", "Write a plain value.")

    def mapping(self, node: yaml.MappingNode, keys: Keys) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in sorted(_with_whole_numbers(node), key=lambda pair: pair[0].tag != _TAG + "merge"):
            if key.tag == _TAG + "merge":
                for base in reversed(value.value if isinstance(value, yaml.SequenceNode) else [value]):
                    if not isinstance(base, yaml.MappingNode):
                        raise self.refuse(base, "`<<` merges mappings only", "Point it at one.")
                    merged.update(self.convert(base, keys))
                continue
            if not isinstance(key, yaml.ScalarNode):
                raise self.refuse(key, "a key must be plain text", "Remove the brackets.")
            name = key.value
            line = key.start_mark.line + 1
            converted = self.convert(value, (*keys, name))
            if name in own and own[name] != converted:
                first = self.document.lines[(*keys, name)]
                self.document.notices.append(
                    f"{self.document.source}:{line}: `{name}` is repeated with another value than "
                    f"on line {first}. The last one wins."
                )
            own[name] = converted
            self.document.lines[(*keys, name)] = line
        return merged | own

    def refuse(self, node: yaml.Node, message: str, fix: str) -> Refused:
        line = node.start_mark.line + 1
        return Refused([Problem("unreadable", self.document.source, message, fix, line)])


def _with_whole_numbers(node: yaml.MappingNode) -> list[tuple[Any, Any]]:
    """To YAML, `{steps: 8,000,000}` is 8 and two keys named 000. This puts the number together again."""
    pairs: list[tuple[Any, Any]] = []
    for key, value in node.value:
        name, before = pairs[-1] if pairs else (key, key)
        follows = before.tag == _TAG + "int" and before.end_mark.index + 1 == key.start_mark.index
        if follows and value.value == "" and re.fullmatch(r"[1-9]\d*,\d{3}", f"{before.value},{key.value}"):
            pairs[-1] = (
                name,
                yaml.ScalarNode(before.tag, before.value + key.value, before.start_mark, key.end_mark),
            )
        else:
            pairs.append((key, value))
    return pairs

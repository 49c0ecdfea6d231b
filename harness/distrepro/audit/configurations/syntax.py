"""From a file of JSON, Hjson or YAML to its entries, whatever they mean."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from distrepro.audit.pins.source import read_text
from distrepro.errors import UserError
from distrepro.text import one_line

MAX_CHARACTERS = 100_000
MAX_VALUES = 5_000  # what a YAML alias repeats counts each time
MAX_DEPTH = 20
MAX_HJSON_LINE = 10_000  # its parser takes quadratic time over a line

_STARTS_AS_JSON = re.compile(r"\s*[{/]")
_PLAIN_KEY = re.compile(r"[\w-]+", re.ASCII)
_NULLS = ("", "~", "null", "Null", "NULL")

Keys = tuple[str, ...]


@dataclass(frozen=True)
class Entry:
    """A value that is not a table, or an empty table. YAML's scalars are left as text."""

    keys: Keys
    value: Any
    where: str
    is_replaced: bool = False  # by a later entry of the same name

    @property
    def name(self) -> str:
        """A key with a dot in it is quoted, so that it cannot pass for two levels."""
        return ".".join(key if _PLAIN_KEY.fullmatch(key) else json.dumps(key[:100]) for key in self.keys)


@dataclass(frozen=True)
class Document:
    entries: list[Entry]
    is_yaml: bool

    def has(self, key: str) -> bool:
        return any(entry.keys[0] == key for entry in self.entries)


@dataclass(frozen=True)
class _Pair:
    key: str
    value: Any
    line: int | None = None


class _Table(tuple[_Pair, ...]):
    """Unlike a dict, it keeps a key that is given twice."""


def read_document(path: Path) -> Document:
    text = read_text(path)
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"{path} is longer than the limit of {MAX_CHARACTERS:,} characters")
    suffix = path.suffix.lower()
    is_json = suffix in (".json", ".hjson") or (
        suffix not in (".yaml", ".yml") and _STARTS_AS_JSON.match(text)
    )
    try:
        root = _from_json(path, text) if is_json else _from_yaml(path, text)
    except RecursionError as error:
        raise _too_deep(path) from error
    if not isinstance(root, _Table) or not root:
        raise UserError(f"{path} has no settings: expected keys and their values")
    _check_size(path, root)
    return Document(list(_entries(path, root, ())), not is_json)


def _from_json(path: Path, text: str) -> Any:
    def table(pairs: list[tuple[str, Any]]) -> _Table:
        return _Table(_Pair(key, value) for key, value in pairs)

    try:
        return json.loads(text, object_pairs_hook=table)
    except ValueError:
        import hjson  # DeepSpeed's own parser, which also takes comments, bare keys and stray commas

    if max(map(len, text.split("\n"))) > MAX_HJSON_LINE:
        raise UserError(
            f"{path} is not plain JSON, and has a line over the limit of {MAX_HJSON_LINE:,} characters"
        )
    try:
        return hjson.loads(text, object_pairs_hook=table)
    except hjson.HjsonDecodeError as error:
        raise UserError(f"{path}:{error.lineno}: not valid JSON: {one_line(str(error))}") from error
    except IndexError as error:
        raise UserError(f"{path} is not valid JSON: a comment or a string does not end") from error
    except (ValueError, OverflowError) as error:
        raise UserError(f"{path} has a number that is too large ({one_line(str(error), 60)})") from error


def _from_yaml(path: Path, text: str) -> Any:
    """From nodes, which know their line, and among which `no` is still a word."""
    converted: dict[yaml.Node, Any] = {}  # so that an alias costs nothing here

    def convert(node: yaml.Node) -> Any:
        if isinstance(node, yaml.ScalarNode):
            return None if node.style is None and node.value in _NULLS else node.value
        if node not in converted:
            is_list = isinstance(node, yaml.SequenceNode)
            converted[node] = list(map(convert, node.value)) if is_list else table(node)
        return converted[node]

    def table(node: yaml.Node) -> _Table:
        merged: dict[str, _Pair] = {}
        own = []
        for key, value_node in node.value:
            line, value = key.start_mark.line + 1, convert(value_node)
            if not isinstance(key, yaml.ScalarNode):
                raise UserError(f"{path}:{line}: a key must be a name")
            if key.value != "<<":
                own.append(_Pair(key.value, value, line))
                continue
            for source in value if isinstance(value, list) else [value]:
                if not isinstance(source, _Table):
                    raise UserError(f"{path}:{line}: << must name keys and their values")
                merged = {pair.key: pair for pair in source} | merged
        return _Table([*merged.values(), *own])

    try:
        root = yaml.compose(text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        what = ", ".join(filter(None, [error.context, error.problem]))
        raise UserError(f"{path}{line}: not valid YAML: {one_line(what)}") from error
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise UserError(f"{path} is not valid YAML: {one_line(str(error))}") from error
    return root and convert(root)


def _check_size(path: Path, root: _Table) -> None:
    waiting: list[tuple[Any, int]] = [(root, 0)]
    for _ in range(MAX_VALUES + 1):
        value, depth = waiting.pop()
        if depth > MAX_DEPTH:
            raise _too_deep(path)
        if isinstance(value, _Table):
            value = [pair.value for pair in value]
        if isinstance(value, list):
            waiting += [(each, depth + 1) for each in value]
        if not waiting:
            return
    raise UserError(f"{path} has more values than the limit of {MAX_VALUES:,}")


def _too_deep(path: Path) -> UserError:
    return UserError(f"{path} is nested deeper than the limit of {MAX_DEPTH} levels")


def _entries(path: Path, table: _Table, parents: Keys) -> Iterator[Entry]:
    last = {pair.key: pair for pair in table}
    for pair in table:
        keys, where = (*parents, pair.key), f"{path}:{pair.line}" if pair.line else str(path)
        if not isinstance(pair.value, _Table):
            found = [Entry(keys, pair.value, where)]
        else:
            found = list(_entries(path, pair.value, keys)) or [Entry(keys, {}, where)]
        yield from found if pair is last[pair.key] else (replace(each, is_replaced=True) for each in found)

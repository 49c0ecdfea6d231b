"""From a file of JSON, Hjson or YAML to its entries, whatever they mean."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from distrepro.configurations.model import Document, Entry, Keys
from distrepro.errors import UserError
from distrepro.files import read_text
from distrepro.text import one_line

MAX_CHARACTERS = 100_000
MAX_VALUES = 5_000  # of a YAML file; what an alias repeats counts each time
MAX_DEPTH = 20
MAX_HJSON_LINE = 10_000  # its parser takes quadratic time over a line

_STARTS_AS_JSON = re.compile(r"\s*[{/]")


class _Pair(NamedTuple):
    """A table is a tuple of these. Unlike a dict, it keeps a key that is given twice."""

    key: str
    value: Any
    line: int | None = None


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
        if not isinstance(root, tuple) or not root:
            raise UserError(f"{path} has no settings: expected keys and their values")
        return Document(list(_entries(path, root, ())), not is_json)
    except RecursionError as error:
        raise UserError(f"{path} is nested deeper than the limit of {MAX_DEPTH} levels") from error


def _from_json(path: Path, text: str) -> Any:
    def table(pairs: list[tuple[str, Any]]) -> tuple[_Pair, ...]:
        return tuple(_Pair(key, value) for key, value in pairs)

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


def compose_yaml(path: Path, text: str) -> yaml.Node | None:
    """Nodes know their line. Among them `no` is still a word, and 1.10 is not 1.1."""
    try:
        root: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}:{mark.line + 1}" if mark else path
        raise UserError(
            f"{where}: not valid YAML: {one_line(str(getattr(error, 'problem', error)))}"
        ) from error
    return root


def _from_yaml(path: Path, text: str) -> Any:
    counter = itertools.count()

    def convert(node: yaml.Node) -> Any:
        if next(counter) > MAX_VALUES:
            raise UserError(f"{path} has more values than the limit of {MAX_VALUES:,}")
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if isinstance(node, yaml.SequenceNode):
            return list(map(convert, node.value))
        pairs: list[_Pair] = []
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise UserError(f"{path}:{key.start_mark.line + 1}: a key must be a name")
            if not key.tag.endswith(":merge"):
                pairs.append(_Pair(key.value, convert(value), key.start_mark.line + 1))
                continue
            for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                if not isinstance(source, yaml.MappingNode):
                    raise UserError(f"{path}:{key.start_mark.line + 1}: << must name keys and their values")
                pairs[:0] = convert(source)
        return tuple(pairs)

    root = compose_yaml(path, text)
    return root and convert(root)


def _entries(path: Path, table: tuple[_Pair, ...], parents: Keys) -> Iterator[Entry]:
    if len(parents) >= MAX_DEPTH:
        raise RecursionError
    last = {pair.key: pair for pair in table}
    for pair in table:
        keys, where = (*parents, pair.key), f"{path}:{pair.line}" if pair.line else str(path)
        if not isinstance(pair.value, tuple):
            found = [Entry(keys, pair.value, where)]
        else:
            found = list(_entries(path, pair.value, keys)) or [Entry(keys, {}, where)]
        yield from found if pair is last[pair.key] else (replace(each, is_replaced=True) for each in found)

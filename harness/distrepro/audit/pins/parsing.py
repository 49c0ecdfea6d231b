"""What the readers of pins share: their errors, and checks on the shape of what a parser made."""

import re
import tomllib
from pathlib import Path
from typing import Any, TypeVar

from distrepro.errors import UserError
from distrepro.text import one_line, redacted

MAX_ENTRY_LENGTH = 10_000

# What pip, uv and notebooks print around a listing, which lands in it when both streams are saved.
CHATTER = re.compile(r"\[notice\]|(WARNING|DEPRECATION|Note|warning): |Using Python \d|You should consider ")

COMMENT = re.compile(r"(?:^|\s)#")
_KINDS: dict[type, str] = {dict: "a table", list: "a list", str: "a string"}

Table = dict[str, Any]
T = TypeVar("T")


def parse_toml(path: Path, text: str) -> dict[str, Any]:
    try:
        document = tomllib.loads(text)
        str(document)  # a hexadecimal number can be read, and yet be too long to show in a message
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is cut short or is not valid TOML ({error})") from error
    return document


def check_length(entry: str, where: str) -> None:
    if len(entry) > MAX_ENTRY_LENGTH:
        raise UserError(f"{where}: the entry is longer than the limit of {MAX_ENTRY_LENGTH} characters")


def unreadable(where: str, entry: str, expected: str) -> UserError:
    """Skipping an entry could hide a pin, so none is skipped."""
    shown = one_line(redacted(entry[:MAX_ENTRY_LENGTH]), 100)
    return UserError(f"{where}: cannot read `{shown}`; expected {expected}")


def shaped(value: Any, kind: type[T], path: Path, what: str) -> T:
    if not isinstance(value, kind):
        raise UserError(f"{path}: {one_line(what)} must be {_KINDS[kind]}")
    return value


def field(table: dict[str, Any], keys: str, kind: type[T], path: Path) -> T:
    """The value at the dotted `keys`; an empty one where it is missing."""
    *parents, last = keys.split(".")
    for key in parents:
        table = shaped(table.get(key, {}), dict, path, key)
    return shaped(table.get(last, kind()), kind, path, keys)

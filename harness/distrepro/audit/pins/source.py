"""Reads a file of pins as text, and checks the shape of what a parser made of it."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any, TypeVar

from distrepro.errors import UserError
from distrepro.files import read_bounded
from distrepro.text import one_line, redacted
from distrepro.versions import refuse_overlong_numbers

MAX_FILE_BYTES = 16 * 2**20
MAX_ENTRY_LENGTH = 10_000

# What pip, uv and notebooks print around a listing, which lands in it when both streams are saved.
CHATTER = re.compile(r"\[notice\]|(WARNING|DEPRECATION|Note|warning): |Using Python \d|You should consider ")

# Colours from a terminal, and the BOM in the middle of files that were joined end to end.
_INVISIBLE = re.compile("\x1b\\[[0-9;]*m|\ufeff")
_KINDS: dict[type, str] = {dict: "a table", list: "a list", str: "a string"}

T = TypeVar("T")


def read_text(path: Path) -> str:
    content = read_bounded(path, MAX_FILE_BYTES)
    encoding = json.detect_encoding(content)  # UTF-8, -16 or -32, with or without a BOM
    try:
        # Names and versions are ASCII, so the bytes of a comment in a Windows code page need not decode.
        text = content.decode(encoding, "replace" if encoding.startswith("utf-8") else "strict")
    except UnicodeError as error:
        raise UserError(f"{path} is cut short or is not text ({error})") from error
    if "\0" in text:
        raise UserError(f"{path} is not text, or mixes encodings; save it as UTF-8")
    return _INVISIBLE.sub("", text).replace("\xa0", " ").replace("\r\n", "\n").replace("\r", "\n")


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
    refuse_overlong_numbers(entry, where)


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

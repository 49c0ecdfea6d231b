"""What `pip list` and `uv pip list` print: columns, or JSON."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from distrepro.audit.pins.model import Pin, installed
from distrepro.audit.pins.parsing import CHATTER, field, shaped, unreadable
from distrepro.errors import UserError

_HEADER = re.compile(r"[ \t]*Package[ \t]+Version\b", re.I)
_ROW = re.compile(r"\s*([\w~.-]+)\s+(\d\S*)(\s|$)")
_RULE = re.compile(r"[-\s]*")
_EDITABLE = "Editable project location"


def is_table(text: str) -> bool:
    return any(map(_HEADER.match, text.split("\n")))


def table_pins(path: Path, text: str) -> Iterator[Pin]:
    header = ""
    for number, line in enumerate(text.split("\n"), 1):
        if _HEADER.match(line):
            header = line
        elif row := _ROW.match(line):
            yield installed(row[1], row[2], f"{path}:{number}", from_source=_is_editable(line, header))
        elif not (_RULE.fullmatch(line) or CHATTER.match(line) or line.lstrip().startswith("#")):
            raise unreadable(f"{path}:{number}", line, "a row of `pip list`, such as `name 1.2.3`")


def _is_editable(line: str, header: str) -> bool:
    start = header.find(_EDITABLE)
    if start < 0:
        return False
    if header.rstrip().endswith(_EDITABLE):  # the only path in the row, even if the columns have slipped
        return "/" in line or "\\" in line
    return bool(line[start : start + 1].strip())


def json_pins(path: Path, text: str) -> Iterator[Pin]:
    try:
        entries = json.loads("\n".join("" if CHATTER.match(line) else line for line in text.split("\n")))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is cut short or is not JSON ({error})") from error
    if not isinstance(entries, list):
        raise UserError(f"{path} is JSON, but not what `pip list --format json` prints")
    for number, entry in enumerate(entries, 1):
        package = shaped(entry, dict, path, f"entry {number}")
        name = shaped(package.get("name"), str, path, f"the name of entry {number}")
        editable = bool(package.get("editable_project_location"))
        yield installed(name, field(package, "version", str, path), str(path), from_source=editable)

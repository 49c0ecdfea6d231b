"""Tells a case file from other Python files. Light, since pytest asks it of every file."""

import re
from pathlib import Path

_IMPORTS_CASE = re.compile(rb"^(\xef\xbb\xbf)?from distrepro\.cases import [^#\n]*\bCase\b", re.MULTILINE)
_DECLARES_CASE = re.compile(rb"^CASE\b[^\n]*\bCase\(", re.MULTILINE)
_DEFINES_TRIGGER = re.compile(rb"^def trigger\(", re.MULTILINE)


def is_case_file(path: Path) -> bool:
    """Lenient, so that a case with a part missing is refused by name and not passed over."""
    if path.suffix != ".py" or path.name.startswith(("_", ".")):
        return False
    try:
        with path.open("rb") as file:
            source = file.read(2**20)
    except OSError:
        return False
    if b"distrepro" not in source or b"\ndef test_" in source:
        return False
    return bool(
        _DECLARES_CASE.search(source) or (_IMPORTS_CASE.search(source) and _DEFINES_TRIGGER.search(source))
    )

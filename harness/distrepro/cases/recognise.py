"""Tells a case file from other Python files. Light, since pytest asks it of every file."""

import ast
import re
from pathlib import Path

_IMPORTS_CASE = re.compile(rb"^(\xef\xbb\xbf)?from distrepro\.cases import [^#\n]*\bCase\b", re.MULTILINE)
_DECLARES_CASE = re.compile(rb"^CASE *(:[^=\n]*)?= *[\w.]*\bCase\(", re.MULTILINE)
_DEFINES_TRIGGER = re.compile(rb"^def trigger\(", re.MULTILINE)


def is_case_file(path: Path) -> bool:
    """Lenient, so that a case with a part missing is refused by name and not passed over."""
    if path.suffix != ".py" or path.name.startswith(("_", ".")) or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            source = file.read(2**20)
    except (FileNotFoundError, PermissionError):  # any other error would hide a case that can be read
        return False
    if b"distrepro" not in source or not _looks_like_case(source):
        return False
    try:
        statements = ast.parse(source).body
    except (SyntaxError, ValueError, RecursionError):
        return not path.name.startswith("test_")
    # Unparsed, every string is on one line, so a case inside a string no longer looks like one.
    code = "\n".join(ast.unparse(node) for node in statements if not isinstance(node, ast.Expr))
    return _looks_like_case(code.encode(errors="replace")) and "\ndef test_" not in code


def _looks_like_case(source: bytes) -> bool:
    imports_and_triggers = _IMPORTS_CASE.search(source) and _DEFINES_TRIGGER.search(source)
    return bool(_DECLARES_CASE.search(source) or imports_and_triggers)

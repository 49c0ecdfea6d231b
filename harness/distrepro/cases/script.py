"""A bug report's torchrun script, in place of a case."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path

from distrepro.errors import UserError
from distrepro.files import read_bounded

MAX_SCRIPT_BYTES = 2**20


def script_digest(script: Path, symptom: str) -> str:
    source = read_bounded(script, MAX_SCRIPT_BYTES)
    return hashlib.sha256(source + b"\0" + symptom.encode(errors="replace")).hexdigest()[:16]


def compile_symptom(symptom: str) -> re.Pattern[str]:
    try:
        return re.compile(symptom, re.MULTILINE)  # a cause has several lines
    except (re.error, RecursionError, OverflowError) as error:
        raise UserError(f"the symptom {symptom!r} is not a regular expression: {error}") from error

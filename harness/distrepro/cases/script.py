"""A bug report's torchrun script, in place of a case."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from distrepro.errors import UserError
from distrepro.files import read_bounded

MAX_SCRIPT_BYTES = 2**20


@dataclass(frozen=True)
class Script:
    path: Path
    symptom: str
    package: str
    digest: str

    @classmethod
    def read(cls, path: Path, symptom: str, package: str) -> Self:
        compile_symptom(symptom)
        content = read_bounded(path, MAX_SCRIPT_BYTES) + b"\0" + symptom.encode(errors="replace")
        return cls(path.absolute(), symptom, package, hashlib.sha256(content).hexdigest()[:16])

    @property
    def id(self) -> str:
        return self.path.stem


def compile_symptom(symptom: str) -> re.Pattern[str]:
    try:
        return re.compile(symptom, re.MULTILINE)  # a cause has several lines
    except (re.error, RecursionError, OverflowError) as error:
        raise UserError(f"the symptom {symptom!r} is not a regular expression: {error}") from error

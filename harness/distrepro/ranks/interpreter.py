"""Which Python the ranks run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Interpreter:
    python: str  # 3.11 or later; it needs neither distrepro nor pytest
    paths: tuple[str, ...] = ()  # put in front of sys.path, such as one release over a shared torch

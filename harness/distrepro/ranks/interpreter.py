"""Which Python the ranks run."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from typing import Self

from distrepro.errors import UserError

_PROBE = "import sys; print('new enough' if sys.version_info >= (3, 11) else sys.version.split()[0])"


@dataclass(frozen=True)
class Interpreter:
    python: str  # 3.11 or later; it needs neither distrepro nor pytest
    paths: tuple[str, ...] = ()  # put in front of sys.path, such as one release over a shared torch

    @classmethod
    def checked(cls, given: str) -> Self:
        """From a user's word: a Python, its name on PATH, or an environment's folder."""
        found = shutil.which(os.path.join(given, "bin", "python") if os.path.isdir(given) else given)
        if not found:
            raise UserError(
                f"there is no Python at {given}. Give an environment's folder, or its bin/python."
            )
        try:
            probe = subprocess.run([found, "-c", _PROBE], input=b"", capture_output=True, timeout=60)
            answer = probe.stdout.decode(errors="replace").strip()
        except (OSError, subprocess.TimeoutExpired):
            answer = ""
        if not answer.endswith("new enough"):
            what = f"is Python {answer[:20]}" if answer[:1].isdigit() else "does not run as a Python"
            raise UserError(f"{given} {what}; the ranks need Python 3.11 or later")
        return cls(os.path.abspath(found))  # not resolved: a virtual environment's Python is a link

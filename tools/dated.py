"""Runs a command whose environments get the dependencies of the day in constraints.txt.

python tools/dated.py distrepro repro
"""

import functools
import os
import re
import sys
import warnings
from pathlib import Path

from distrepro.environments.requirements import TORCH_VERSION
from distrepro.environments.sources.installer import Installer
from distrepro.environments.subprocesses import CommandFailed

LOCK = Path(__file__).parents[1] / "constraints.txt"


@functools.cache
def date_environments() -> None:
    """Sets uv's own variable, which the commands that this process starts then inherit."""
    if os.environ.get("UV_EXCLUDE_NEWER"):
        return
    (day,) = re.findall(r"as of (\d{4}-\d\d-\d\d)", LOCK.read_text())
    limit = f"{day}T23:59:59Z"
    # Without a network neither resolves, and the dated environments may be in the cache.
    if _resolves(limit) or not _resolves(""):
        os.environ["UV_EXCLUDE_NEWER"] = limit
    else:
        text = (
            f"your index gives no upload times, so environments get today's dependencies, not those of {day}"
        )
        warnings.warn(text, stacklevel=1)


def _resolves(before: str) -> bool:
    try:
        Installer().resolve(sys.executable, [f"torch=={TORCH_VERSION}", "numpy"], before=before)
    except CommandFailed:
        return False
    return True


if __name__ == "__main__":
    date_environments()
    os.execvp(sys.argv[1], sys.argv[1:])

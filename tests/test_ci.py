"""`.ci/run`, with stand-ins for the programs that it calls."""

import os
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[1]
# The background install is left out of the count, which would otherwise depend on who is first.
STAND_IN = """\
#!/bin/sh
case "$1" in
    --install-only) [ "$FAILING" != background ] ;;
    *) echo "$(basename "$0") $*" >>calls; [ "$(grep -c '' calls)" != "$FAILING" ] ;;
esac
"""


def run_ci(folder, failing):
    """Its exit status and its calls, of which the one numbered `failing` fails."""
    shutil.copytree(ROOT / ".ci", folder / ".ci")
    programs = folder / ".venv/bin"
    programs.mkdir(parents=True)
    for name in ("python3", "pip", "nox", "chromium", "micromamba"):
        (programs / name).write_text(STAND_IN)
        (programs / name).chmod(0o755)
    environment = {"PATH": f"{programs}:{os.environ['PATH']}", "FAILING": str(failing)}
    status = subprocess.run([folder / ".ci/run"], env=environment).returncode
    return status, (folder / "calls").read_text().splitlines()


def test_it_runs_every_session_and_fails_if_any_call_does(tmp_path):
    status, calls = run_ci(tmp_path / "sound", failing=None)
    sessions = [call.partition("-s ")[2] for call in calls if call.startswith("nox ")]
    assert (status, sessions) == (0, ["lint", "tests", "repro", "minimums torches(2.6)"])
    for number in range(1, len(calls) + 1):
        assert run_ci(tmp_path / str(number), failing=number) == (1, calls[:number])
    assert run_ci(tmp_path / "background", failing="background") == (1, calls[:-1])

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass

import pytest


@dataclass
class Vetted:
    status: int
    output: str
    errors: str
    document: dict | None


@pytest.fixture
def vet(tmp_path, namespaces):
    """Runs the command in a folder of its own, on `train.py` if its source is given."""
    folder = tmp_path / "project"
    folder.mkdir()

    def run(*arguments, source=None, before=(), **variables):
        if source:
            (folder / "train.py").write_text(textwrap.dedent(source))
        report = tmp_path / "report.json"
        command = [*before, sys.executable, "-P", "-m", "distrepro", "vet", "--json", report, *arguments]
        options = {"cwd": folder, "env": {**os.environ, "COLUMNS": "110", **variables}, "timeout": 600}
        done = subprocess.run(command, input="", capture_output=True, text=True, **options)
        print(done.stderr, done.stdout)
        document = json.loads(report.read_text()) if report.exists() else None
        return Vetted(done.returncode, done.stdout, done.stderr, document)

    run.folder = folder
    return run

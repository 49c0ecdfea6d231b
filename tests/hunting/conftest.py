import json
from dataclasses import dataclass
from pathlib import Path

import pytest
from click.testing import CliRunner

import distrepro_hunts
from distrepro.cli import main
from distrepro.hunting.example import Hunt

TOY = Path(__file__).parent / "toy_framework"
# Its ranks start no process group, which saves each test the import of torch.
POCKET = Hunt("pocket", "pocket", "pocket_hunt", framework=None)


@dataclass
class Hunted:
    status: int
    stdout: str
    stderr: str
    candidates: list | None

    def found(self):
        return [(each["kind"], each["options"]) for each in self.candidates]


@pytest.fixture
def hunt(monkeypatch, tmp_path):
    """Runs `distrepro hunt`, whose one hunt is of the framework `pocket` with the given faults."""
    monkeypatch.setattr(distrepro_hunts, "HUNTS", [POCKET])
    monkeypatch.setenv("PYTHONPATH", f"{TOY}:{TOY / 'pocket_hunts'}")

    def run(*arguments, faults=""):
        monkeypatch.setenv("POCKET_FAULTS", faults)
        path = tmp_path / "found.json"
        path.unlink(missing_ok=True)
        words = ["hunt", *map(str, arguments), "--json", str(path)]
        done = CliRunner().invoke(main, words, catch_exceptions=False)
        print(done.output)
        candidates = json.loads(path.read_text())["candidates"] if path.exists() else None
        return Hunted(done.exit_code, done.stdout, done.stderr, candidates)

    return run

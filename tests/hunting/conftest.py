import json
from dataclasses import dataclass
from pathlib import Path

import pytest
from click.testing import CliRunner

from distrepro.cli import main
from distrepro.hunting import catalog
from distrepro.hunting.catalog import HuntFile

TOY = Path(__file__).parent / "toy_framework"
# Its ranks start no process group, which saves each test the import of torch.
POCKET = HuntFile("pocket", "pocket_hunt", "pocket", framework=None)


@dataclass
class Hunted:
    status: int
    stdout: str
    stderr: str
    candidates: list | None

    def found(self):
        return [(each["kind"], each["options"]) for each in self.candidates]


@pytest.fixture
def hunts(monkeypatch):
    """The hunts that the command finds, which a test may change."""
    listed = [POCKET]
    monkeypatch.setattr(catalog, "load_hunts", lambda: {each.name: each for each in listed})
    return listed


@pytest.fixture
def hunt(hunts, monkeypatch, tmp_path):
    """Runs `distrepro hunt`, whose one hunt is of the framework `pocket` with the given faults."""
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

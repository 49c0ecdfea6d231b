"""Made-up results, and `distrepro report` on them."""

import textwrap
from pathlib import Path

import pytest
from click.testing import CliRunner

from distrepro.cases import catalog
from distrepro.cli import main
from distrepro.results import storage
from distrepro.results.model import Result

CASE_FILE = '''
    """What goes `wrong`."""
    from distrepro.cases import Case
    CASE = Case(id="deepspeed-8298", package="deepspeed", title="It cannot start", kind="crash",
                when="An empty parameter.", harm="Training never starts.", symptom="boom",
                link="https://example.org/1")
    def control(): run()
    def trigger(): run()
'''
VERDICTS = {"A": "affected", "N": "not-affected", "B": "absent", "I": "inconclusive"}


@pytest.fixture
def own_catalog(tmp_path, monkeypatch):
    """One made-up case and no recorded results. Only its id is real, so that it has a bundled fix."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a_case.py").write_text(textwrap.dedent(CASE_FILE))
    monkeypatch.setattr(catalog, "BUNDLED", tmp_path)
    monkeypatch.setattr(storage, "RECORDED", tmp_path / "recorded")


@pytest.fixture(scope="session")
def result():
    def result(version="1.0", verdict="affected", **fields):
        usual = {"case": "deepspeed-8298", "package": "deepspeed", "world_size": 2, "fix": "none"}
        return Result(version=version, verdict=verdict, **{**usual, "detail": "boom", **fields})

    return result


@pytest.fixture(scope="session")
def history(result):
    """A result a letter, for 1.0, 1.1 and so on. Lower case is inferred, and a dot is left out."""

    def history(letters, **fields):
        return [
            result(f"1.{minor}", VERDICTS[letter.upper()], inferred=letter.islower(), **fields)
            for minor, letter in enumerate(letters)
            if letter != "."
        ]

    return history


@pytest.fixture
def command(own_catalog):
    return lambda *arguments: CliRunner().invoke(main, ["report", *arguments], catch_exceptions=False)


@pytest.fixture
def report(command):
    def report(given, form, **top_level):
        storage.save(Path("in.json"), given, **top_level)
        outcome = command("in.json", "--format", form, "--output", f"out.{form}")
        assert (outcome.exit_code, outcome.output) == (0, "")
        return Path(f"out.{form}").absolute()

    return report

"""Each entry of a hunt's candidates.toml still fails, on the release that it names."""

import json
import tomllib
from pathlib import Path

import pytest
from tools.releases import interpreter_for

import distrepro_hunts
from distrepro.cases.catalog import load_catalog
from distrepro.grouping import grouped
from distrepro.hunting.catalog import load_hunts
from distrepro.hunting.runner import ExampleRunner
from distrepro.hunting.space import Space

ENTRIES = {
    (path.parent.name, release): entries
    for path in sorted(Path(distrepro_hunts.__path__[0]).glob("*/candidates.toml"))
    for release, entries in grouped(
        tomllib.loads(path.read_text())["candidate"], lambda e: e["release"]
    ).items()
}


@pytest.mark.releases
@pytest.mark.parametrize(("name", "release"), ENTRIES)
def test_each_example_gives_a_wrong_result_or_hangs(name, release):
    hunt, wrong = load_hunts()[name], {}
    with ExampleRunner(hunt, print) as runner:
        runner.load(interpreter_for(hunt.package, release, hunt.requires))
        for entry in ENTRIES[name, release]:
            kind = runner.run(Space(runner.space).checked(json.loads(entry["example"])), 30).kind
            if kind not in ("silent", "hang") and not (entry.get("sometimes") and kind == "passed"):
                wrong[entry["example"]] = kind
    assert wrong == {}


def test_each_case_that_is_named_exists():
    named = {entry["case"] for entries in ENTRIES.values() for entry in entries if "case" in entry}
    assert named
    assert named <= load_catalog().cases.keys()

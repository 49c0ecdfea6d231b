import json
import os
from pathlib import Path

import jsonschema
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from packaging.version import Version

from distrepro.reports import osv


def in_ranges(version, affected):
    """How the OSV specification evaluates ranges."""
    for span in affected["ranges"]:
        events = {name: Version(value) for event in span["events"] for name, value in event.items()}
        ended = "fixed" in events and version >= events["fixed"]
        if version >= events["introduced"] and not ended:
            return True
    return False


def test_a_record_says_what_was_run(report, history):
    [path] = report(history("NAANAaAI", date="2026-03-04"), "osv").iterdir()
    record = json.loads(path.read_text())
    assert path.name == "x_distrepro-deepspeed-8298.json"
    assert record.pop("details").startswith("Trigger: An empty parameter.\n\nHarm: Training never starts.")
    assert record == {
        "schema_version": "1.7.0",
        "id": "x_distrepro-deepspeed-8298",
        "modified": "2026-03-04T00:00:00Z",
        "summary": "It cannot start",
        "references": [{"type": "REPORT", "url": "https://example.org/1"}],
        "database_specific": {"case": "deepspeed-8298", "kind": "crash"},
        "affected": [
            {
                "package": {"ecosystem": "PyPI", "name": "deepspeed", "purl": "pkg:pypi/deepspeed"},
                "ranges": [
                    {"type": "ECOSYSTEM", "events": [{"introduced": "1.1"}, {"fixed": "1.3"}]},
                    {"type": "ECOSYSTEM", "events": [{"introduced": "1.4"}]},
                ],
                "versions": ["1.1", "1.2", "1.4", "1.6"],
                "database_specific": {"inferred_affected": ["1.5"], "not_decided": ["1.7"]},
            }
        ],
    }


def test_the_details_keep_upstream_apart_from_our_remedies(report, history, add_case, record):
    def details():
        [path] = report(history("AA", case="deepspeed-1", workaround="holds"), "osv").iterdir()
        return json.loads(path.read_text())["details"].split("\n\n")[2:]

    add_case("deepspeed-1", workaround="Use less.")
    assert details() == [
        "Workaround: Use less.",
        "Upstream: no report found",
        "deepspeed: affected 1.0 to 1.1, open as of 1.1; the workaround holds.",
    ]
    record(history("AAA"))
    assert "1.1, later releases not run;" in details()[-1]


@settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.text("ANBIan.", max_size=13))
def test_a_scanner_flags_every_build_from_an_affected_release_to_the_next_clear_one(history, letters):
    every_release = history("N" * 14, case="other")
    [affected] = next(osv.records(history(letters + "I") + every_release, {}))["affected"]
    for minor in range(15):
        last_run = [letter for letter in letters[: minor + 1] if letter in "ANB"][-1:]
        for build in (f"1.{minor}", f"1.{minor}+cu130"):
            assert in_ranges(Version(build), affected) == (last_run == ["A"])


def test_records_are_valid(report, history, result):
    if not (schema := os.environ.get("OSV_SCHEMA")):
        pytest.skip("set OSV_SCHEMA to a copy of validation/schema.json from github.com/ossf/osv-schema")
    validator = jsonschema.Draft202012Validator(json.loads(Path(schema).read_text()))
    given = [
        *history("NAANAaAI", date="2026-03-04T05:06:07.8+02:00"),
        *history("NN", case="never seen", date="yesterday"),
        result(None, "inconclusive", case="b"),
        result(commit="a" * 40, case="c"),
    ]
    records = [json.loads(path.read_text()) for path in report(given, "osv").iterdir()]
    assert [list(validator.iter_errors(record)) for record in records] == [[]] * 4
    assert not validator.is_valid({**records[0], "id": "no-prefix"})


def test_any_name_gets_a_file_of_its_own_inside_the_folder(report, result):
    names = ["../../up", "a/b", "a_b", "A_b", "x" * 500, "\0\ud800"]
    folder = report([result(case=name) for name in names], "osv")
    written = [json.loads(path.read_text())["database_specific"]["case"] for path in folder.iterdir()]
    assert sorted(written) == sorted(names)


def test_the_output_must_be_a_folder(report, command, result):
    file = report([result()], "json")
    for output in ([], ["--output", str(file)]):
        outcome = command("in.json", "--format", "osv", *output)
        assert (outcome.exit_code, "give --output a folder" in outcome.stderr) == (2, True)

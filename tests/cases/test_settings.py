"""Each case's `settings`, held against its trigger on real ranks.

With DISTREPRO_TEST_SWEEPS=1 the whole trigger runs on its first and last affected release, and again with
each value that the case rules out.
"""

import functools
import json
import os
from pathlib import Path

import pytest
from tools.releases import interpreter_for

from distrepro.audit.triggers import certain_values, relevance_of
from distrepro.cases.catalog import load_catalog
from distrepro.cases.reading import _settings_problem, read_case
from distrepro.cases.runner import CaseRunner
from distrepro.configurations.deepspeed_file import values_of
from distrepro.configurations.reading import read_configuration
from distrepro.ranks.options import RankOptions
from distrepro.results.ranges import by_case, releases, versions_by_package
from distrepro.results.storage import load_recorded

SPY = Path(__file__).with_name("settings_spy.py")
DECLARING = {case_id: file for case_id, file in load_catalog().cases.items() if file.case.settings}
ADDITION = """

import runpy

trigger = runpy.run_path({spy!r})["watching"](trigger, {log!r}, {forced!r}, {stops_at_first!r})

def control():
    assert callable(trigger)
"""

recorded = functools.cache(load_recorded)
release = functools.cache(interpreter_for)


@pytest.fixture(scope="module")
def runner():
    with CaseRunner(RankOptions(nproc=2, backend="gloo"), print) as runner:
        yield runner


@pytest.fixture
def watch(runner, tmp_path):
    """Gives the trigger's result, and each configuration as audit reads it and as DeepSpeed did."""

    def run(file, version, forced=None, stops_at_first=False):
        path, log, given = tmp_path / file.path.name, tmp_path / "log", tmp_path / "given.json"
        log.write_text("")
        options = {"spy": str(SPY), "log": str(log), "forced": forced or {}, "stops_at_first": stops_at_first}
        path.write_text(file.path.read_text() + ADDITION.format(**options))
        result = runner.run(read_case(path), release(file.package, str(version)), with_fix=False)
        print(f"{file.id} on {version} with {forced}: {result.verdict}: {result.detail}")
        seen = []
        for note in map(json.loads, set(log.read_text().splitlines())):
            given.write_text(note["given"])
            seen.append((read_configuration(given), note["zero"]))
        assert seen, f"the trigger gave DeepSpeed no configuration: {result.detail}"
        return result, seen

    return run


def newest(file):
    return max(versions_by_package(recorded())[file.package])


def check_declared(file, seen):
    for configuration, deepspeeds in seen:
        values = certain_values(configuration)
        for key, needed in file.case.settings.items():
            assert key in values, f"the trigger leaves {key} open, so it does not show that the bug needs it"
            assert values[key] in needed
        assert relevance_of(file.case, [configuration]).can_trigger
        for key, value in values.items():
            if key.startswith("zero_optimization.") and value is not None:
                assert deepspeeds[key.partition(".")[2]] == value, f"DeepSpeed reads {key} otherwise"


@pytest.mark.releases
@pytest.mark.timeout(900)
@pytest.mark.xdist_group("settings")
@pytest.mark.parametrize("case_id", DECLARING)
def test_the_trigger_gives_deepspeed_what_the_case_declares(watch, case_id):
    file = DECLARING[case_id]
    check_declared(file, watch(file, newest(file), stops_at_first=True)[1])


@pytest.mark.releases
@pytest.mark.timeout(1800)
@pytest.mark.skipif(os.environ.get("DISTREPRO_TEST_SWEEPS") != "1", reason="nox -s sweeps runs it")
@pytest.mark.parametrize("case_id", DECLARING)
@pytest.mark.parametrize("which", [-1, 0], ids=["last", "first"])
def test_the_symptom_is_gone_with_each_value_that_the_case_rules_out(watch, case_id, which):
    file = DECLARING[case_id]
    own = by_case(recorded())[file.package, case_id]
    affected = [each.version for each in releases(own) if each.affected]
    version = affected[which] if affected else newest(file)
    result, seen = watch(file, version)
    assert result.verdict == "affected"
    check_declared(file, seen)
    for key, needed in file.case.settings.items():
        for value in (value for value in values_of(key) if value not in needed):
            result, seen = watch(file, version, {key: value})
            assert not any(relevance_of(file.case, [configuration]).can_trigger for configuration, _ in seen)
            assert result.verdict != "affected", f"the bug shows with {key} = {value} too"


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ([], "must map keys to lists"),
        ({"zero_optimisation.stage": [1]}, "Did you mean zero_optimization.stage?"),
        ({"zero_optimization.stage": 1}, "a list of some of 0, 1, 2, 3"),
        ({"zero_optimization.stage": []}, "a list of some of"),
        ({"zero_optimization.stage": ["1"]}, "a list of some of"),
        ({"zero_optimization.stage": [True]}, "a list of some of"),
    ],
)
def test_a_declaration_that_no_file_could_meet_is_refused(settings, problem):
    assert problem in _settings_problem(settings)

import ast
from unittest import mock

import pytest

from distrepro.cases.catalog import load_catalog
from distrepro.cases.model import case_file
from distrepro.cases.recognise import is_case_file


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"id": "toy-good"}, "its id toy-good is a duplicate"),
        ({"id": "accelerate-4359"}, "is a duplicate"),
        ({"symptom": None}, "it has no symptom"),
        ({"symptom": ".*"}, "matches any failure"),
        ({"symptom": "("}, "is not a regular expression"),
        ({"control": "pass"}, "control is empty"),
        ({"rest": "del control", "control": "def ("}, "invalid syntax"),
        ({"requires": ["torch=>2"]}, "a bad requirement: 'torch=>2'"),
        ({"arguments": "rnak"}, "asks for rnak"),
        ({"rest": "def fix(rank): pass"}, "fix takes no arguments"),
        ({"workaround": True}, "workaround must be text"),
        ({"workaround": "Do so.", "rest": "def workaround(): pass"}, "workaround is empty"),
        ({"workaround": "Do so.", "rest": "def workaround(rnak): run()"}, "workaround asks for rnak"),
        ({"check_races": 1}, "check_races must be True or False"),
        ({"check_races": True, "framework": "jax"}, "check_races watches torch"),
        ({"timout": 3}, "Did you mean timeout?"),
    ],
)
def test_a_malformed_case_is_refused_and_hides_no_other(write_case, tmp_path, change, problem):
    write_case(tmp_path, "good", "1 / 0")
    path = write_case(tmp_path, "wrong", "1 / 0", **change)
    catalog = load_catalog([tmp_path])
    (refusal,) = map(str, catalog.refused)
    assert refusal.startswith(f"{path} is not a valid case")
    assert problem in refusal
    assert {"toy-good", "accelerate-4359"} <= catalog.cases.keys()


@pytest.mark.parametrize(
    ("component", "by_package"),
    [
        (
            ["lightning.pytorch:Trainer", "pytorch_lightning:Trainer", "lightning:Trainer"],
            {
                "pytorch-lightning": ["pytorch_lightning:Trainer"],
                "lightning": ["lightning.pytorch:Trainer", "lightning:Trainer"],
            },
        ),
        (["pytorch_lightning:Trainer"], {"pytorch-lightning": ["pytorch_lightning:Trainer"]}),
        (["lightning_fabric:Fabric"], {"pytorch-lightning": ["lightning_fabric:Fabric"]}),
        ([], {"pytorch-lightning": []}),
    ],
)
def test_a_case_serves_the_other_name_only_with_that_names_code(write_case, tmp_path, component, by_package):
    write_case(tmp_path, "1", "1 / 0", package="pytorch-lightning", component=component)
    catalog = load_catalog([tmp_path])
    assert {file.package: file.case.component for file in catalog.select(["toy-1"])} == by_package
    for package in by_package:
        assert catalog.select(["toy-1"], package) == [case_file(catalog.cases, package, "toy-1")]
    assert bool(case_file(catalog.cases, "lightning", "toy-1")) == ("lightning" in by_package)


def test_no_report_found_is_said_only_of_a_bundled_case(write_case, tmp_path):
    write_case(tmp_path, "1", "1 / 0")
    cases = load_catalog([tmp_path]).cases
    ids = "toy-1", "deepspeed-8298", "deepspeed-round-robin-wrong-parameter"
    assert [cases[each].report_note for each in ids] == ["", "", "no report found"]


def test_a_case_without_a_control(write_case, tmp_path):
    path = write_case(tmp_path, "1", "1 / 0")
    path.write_text(path.read_text().replace("def control", "def other"))
    assert "it has no control" in str(load_catalog([tmp_path]).refused[0])


def test_each_bundled_case_is_parsed_once_and_is_one_that_pytest_collects():
    with mock.patch("ast.parse", wraps=ast.parse) as parse:
        paths = [file.path for file in load_catalog().cases.values()]
    assert parse.call_count == len(paths)
    assert paths == sorted(filter(is_case_file, paths[0].parents[1].rglob("*.py")))


def test_a_case_inside_a_string_is_none(write_case, tmp_path):
    path = write_case(tmp_path, "1", "1 / 0")
    assert is_case_file(path)
    path.write_text(f"CASE = '''{path.read_text()}'''")
    assert not is_case_file(path)

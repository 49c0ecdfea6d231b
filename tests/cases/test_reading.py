import pytest

from distrepro.cases.catalog import load_catalog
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
        ({"requires": ["torch>=" + "9" * 5000]}, "more than 100 digits"),
        ({"arguments": "rnak"}, "asks for rnak"),
        ({"rest": "def fix(rank): pass"}, "fix takes no arguments"),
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


def test_a_case_without_a_control(write_case, tmp_path):
    path = write_case(tmp_path, "1", "1 / 0")
    path.write_text(path.read_text().replace("def control", "def other"))
    assert "it has no control" in str(load_catalog([tmp_path]).refused[0])


def test_a_case_inside_a_string_is_none(write_case, tmp_path):
    path = write_case(tmp_path, "1", "1 / 0")
    assert is_case_file(path)
    path.write_text(f"CASE = '''{path.read_text()}'''")
    assert not is_case_file(path)

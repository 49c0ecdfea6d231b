import pytest

from distrepro.cases.catalog import load_catalog
from distrepro.cases.reading import read_case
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


def test_the_digest_follows_code_and_not_prose(write_case, tmp_path):
    def digest(trigger="1 / 0", **change):
        return read_case(write_case(tmp_path, "1", trigger, **change)).digest

    assert digest() == digest(title="another") == digest("1/0  # why")
    assert len({digest(), digest("2 / 0"), digest(symptom="other")}) == 3


def test_the_digest_follows_a_helper_beside_the_case(write_case, tmp_path):
    path = write_case(tmp_path, "1", "1 / 0", imports="import _helper")
    digests = set()
    for text in ("SIZE = 1", "SIZE = 2"):
        (tmp_path / "_helper.py").write_text(text)
        digests.add(read_case(path).digest)
    assert len(digests) == 2


def test_a_case_inside_a_string_is_none(write_case, tmp_path):
    path = write_case(tmp_path, "1", "1 / 0")
    assert is_case_file(path)
    path.write_text(f"CASE = '''{path.read_text()}'''")
    assert not is_case_file(path)

"""A digest follows what can change a verdict."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import packaging
import pytest

import distrepro
import distrepro_fixes
import distrepro_repros
from distrepro.cases import reading
from distrepro.cases.catalog import load_catalog
from distrepro.cases.reading import read_case
from distrepro.environments.pythons import python_for
from distrepro.errors import UserError

CASE = '''"""Prose."""
import toy
from _shared import total, Row
from distrepro.cases import Case

CASE = Case(id="toy-1", package="toy", title="Title", kind="silent", when="w", harm="h", symptom="Odd: BUG")

def control(rank: int) -> None:
    """More prose."""
    assert total([rank]), Row(1)  # a comment

def trigger(rank):
    width: int = 3
    assert toy.WORKS, f"BUG {rank!r:>{width}} {total([1])=:.2f} " f"{{x}} {'a'}" 'é{}'

def fix():
    import _lazy
    toy.WORKS = _lazy.VALUE

def spare():
    return "own spare"
'''
SHARED = """
import dataclasses
import toy.extra
START, SEEN = 10, []
SEEN.append("on import")
REGISTERED = toy.register("assigned")

class Odd(Exception): ...

@dataclasses.dataclass
class Row:
    size: int = 5

@toy.hook
def hooked():
    return "decorated"

def inner(values):
    if not values:
        raise Odd
    return sum(values) + START

def total(values):
    return inner(values)

def unreached():
    return "shared spare"
"""


@pytest.fixture
def digest(tmp_path):
    def digest(*edits, **more):
        files = {"toy_1": CASE, "_shared": SHARED, "_lazy": "VALUE = True\nOTHER = 'lazy spare'", **more}
        for old, new in edits:
            edited = {name.replace(old, new): text.replace(old, new) for name, text in files.items()}
            assert edited != files
            files = edited
        shutil.rmtree(tmp_path / "cases", ignore_errors=True)
        for name, text in files.items():
            path = tmp_path / "cases" / f"{name}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        return read_case(tmp_path / "cases/toy_1.py").digest

    return digest


@pytest.mark.parametrize(
    "edit",
    [
        ("Title", "Another"),
        ("Prose", "Other words"),
        ("More prose", "Less"),
        ("a comment", "another"),
        ("_shared", "_common"),
        ("symptom=", "timeout=60, symptom="),
        ("symptom=", "found_by='fsdp', symptom="),
    ],
    ids=lambda edit: edit[0],
)
def test_what_cannot_change_a_verdict_keeps_the_digest(digest, edit):
    assert digest(edit) == digest()


@pytest.mark.parametrize(
    "edit",
    [
        ("Odd: BUG", "Odd: BAD"),
        ("symptom=", "timeout=5, symptom="),
        ("total([rank])", "total([rank, 1])"),
        ("sum(values)", "max(values)"),
        ("= 10,", "= 10.0,"),
        (".2f", ".3f"),
        ("!r", "!s"),
        ("Row(1)", "Row('', 1)"),
        ("VALUE = True", "VALUE = False"),
        ("on import", "edited"),
        ("assigned", "edited"),
        ("decorated", "edited"),
        ("import toy.extra\n", ""),
        ("size: int", "size: ClassVar[int]"),
        ("size: int", "size"),
        ("def unreached", "def inner"),
    ],
    ids=lambda edit: edit[0],
)
def test_what_can_change_a_verdict_changes_the_digest(digest, edit):
    assert digest(edit) != digest()


def test_a_workarounds_step_counts_once_it_is_declared(digest):
    step = "def spare():", "def workaround():\n    total([])"
    declared = "symptom=", "workaround='Wait.', symptom="
    assert digest(step, declared) != digest(step)
    assert digest(step, declared, ("own spare", "edited")) != digest(step, declared)
    assert digest(step, declared, ("Wait.", "Rest.")) == digest(step, declared)


def test_a_methods_name_in_a_string_is_no_module(digest):
    files = {"_lazy": "VALUE = getattr(list, '__init__')", "__init__": "UNUSED = 'here'"}
    assert digest(("here", "there"), **files) == digest(**files)


@pytest.mark.parametrize(
    ("shared", "others"),
    [
        ("def total(v): return globals()['hidden']()\ndef hidden(): return 'here'", {}),
        ("import _other\ndef total(v): return getattr(_other, 'x')", {"_other": "x = 'here'"}),
        ("from _other import *\ndef total(v): return x", {"_other": "x = 'here'"}),
        ("import _other\ntotal = sum", {"_other": "x = 'here'"}),
        ("def total(v): return __import__('_other').x", {"_other": "x = 'here'"}),
        ("from _p import total", {"_p/__init__": "from .a import total", "_p/a": "total = 'here'"}),
        ("from _p.a import total", {"_p/__init__": "print('here')", "_p/a": "total = sum"}),
        ("from _p.a import total", {"_p/a": "total = 'here'"}),
        (
            "from _a import total\ndef f():\n from _b import total",
            {"_a": "total = 'here'", "_b": "total = 1"},
        ),
        ("from _a import total\ntotal = [total, 'here']", {"_a": "total = 1"}),
        ("from _other import total", {"_other": "total = 'here' is not Python 3.11"}),
        ("from _other import total\nhere = 1 here", {"_other": "from _shared import total"}),
        ("from _other import total\nprint('here')", {"_other": "from _shared import total"}),
        (f"total = 'here'{' + 1' * 900}", {}),
    ],
    ids=range(14),
)
def test_code_that_is_reached_in_a_roundabout_way_counts(digest, shared, others):
    files = {"_shared": f"Row = list\n{shared}", **others}
    assert digest(("here", "there"), **files) != digest(**files)


@pytest.mark.parametrize(("name", "listed"), [("_x", ""), ("x", "__all__ = ['y']")])
def test_a_star_import_does_not_hide_a_name_that_it_leaves_out(digest, name, listed):
    files = {
        "_shared": f"from _a import {name}\nfrom _b import *\nRow, total = list, {name}",
        "_a": f"{name} = 'here'",
        "_b": f"{name} = y = 1\n{listed}",
    }
    assert digest(("here", "there"), **files) != digest(**files)


def test_it_counts_which_of_two_helpers_a_name_comes_from(digest):
    helpers = {"_a": "total = sum", "_b": "total = max"}
    shared = "import _a, _b\nRow = list\nfrom {} import total"
    assert digest(_shared=shared.format("_a"), **helpers) != digest(_shared=shared.format("_b"), **helpers)


def test_the_digest_of_a_sample_stays_as_recorded_results_have_it(digest):
    assert digest() == "5c57fbdcf04f933ea1d1"


def test_loading_the_catalogue_computes_no_digest(monkeypatch):
    monkeypatch.setattr(reading, "digest_of", lambda *_: 1 / 0)
    case = load_catalog().cases["accelerate-4359"]
    with pytest.raises(ZeroDivisionError):
        _ = case.digest


PRINT_DIGESTS = """
import pathlib, sys
from distrepro.cases.catalog import load_catalog
for case in load_catalog([pathlib.Path(sys.argv[1])]).cases.values():
    if len(sys.argv) == 2 or case.id in sys.argv:
        print(case.id, case.digest)
"""


@pytest.fixture
def copy_of_ours(tmp_path):
    """A copy of our packages that a test may edit, and the digests that a Python finds there."""
    site = tmp_path / "site"
    for package in (distrepro, distrepro_fixes, distrepro_repros, packaging):
        folder, unneeded = Path(package.__file__).parent, shutil.ignore_patterns("__pycache__", "recorded")
        shutil.copytree(folder, site / package.__name__, ignore=unneeded)
    (tmp_path / "cases").mkdir(exist_ok=True)

    def digests(*case_ids, python=sys.executable):
        command = [python, "-B", "-S", "-c", PRINT_DIGESTS, tmp_path / "cases", *case_ids]
        output = subprocess.check_output(command, text=True, env={**os.environ, "PYTHONPATH": str(site)})
        return dict(line.split() for line in output.splitlines())

    return site, digests


@pytest.mark.parametrize("minor", [minor for minor in (11, 12, 13, 14) if minor != sys.version_info.minor])
def test_another_python_finds_the_same_digests(digest, copy_of_ours, minor):
    try:
        python = python_for(f"==3.{minor}.*").path
    except UserError:
        pytest.skip(f"there is no Python 3.{minor}")
    ours = {"toy-1": digest(), **{name: case.digest for name, case in load_catalog().cases.items()}}
    assert copy_of_ours[1](python=python) == ours


def test_an_invariant_counts_for_the_cases_that_use_it(write_case, copy_of_ours, tmp_path):
    site, digests = copy_of_ours
    write_case(tmp_path / "cases", "uses", "assert_replicas_agree(rank)")
    write_case(tmp_path / "cases", "other", "assert_each_sample_once([rank], [0, 1])")
    before = digests("toy-uses", "toy-other")
    path = site / "distrepro/invariants/replicas.py"
    path.write_text(path.read_text().replace("def assert_replicas_agree(", "def assert_replicas_agree(_, "))
    after = digests("toy-uses", "toy-other")
    assert [name for name in before if before[name] != after[name]] == ["toy-uses"]


def test_the_checks_of_training_count_for_no_case_that_leaves_them_out(copy_of_ours):
    site, digests = copy_of_ours
    before = digests("accelerate-3952", "datasets-8568", "torchmetrics-3336")
    for name in ("reference", "several_steps", "one_step", "models", "norms"):
        path = site / f"distrepro/invariants/training/{name}.py"
        path.write_text(path.read_text().replace("return ", "return 1, "))
    assert digests("accelerate-3952", "datasets-8568", "torchmetrics-3336") == before


@pytest.mark.parametrize(
    ("file", "old", "new", "changes"),
    [
        ("deepspeed_8298.py", "def install(", "def install(_, ", True),
        ("_patching.py", "def wrap(", "def wrap(_, ", True),
        ("*.py", "_locating", "_finding", False),
    ],
)
def test_a_bundled_fix_counts_with_its_helpers_but_not_their_names(copy_of_ours, file, old, new, changes):
    site, digests = copy_of_ours
    before = digests("deepspeed-8298", "accelerate-3952")
    for path in list((site / "distrepro_fixes").glob(file)):
        text = path.read_text()
        path.unlink()
        path.with_name(path.name.replace(old, new)).write_text(text.replace(old, new))
    assert (digests("deepspeed-8298", "accelerate-3952") != before) == changes

"""The datasets, JAX, MaxText, torchmetrics and torchtitan fixes, on more than their cases ask of them."""

import importlib.util
import shutil
import sys
from pathlib import Path

import pytest

from distrepro.cases.catalog import load_catalog
from distrepro.cases.reading import read_case
from distrepro.cases.runner import CaseRunner, RunOptions
from distrepro.environments.builder import interpreter_for
from distrepro.ranks.interpreter import Interpreter

CHECKS = Path(__file__).with_name("beyond_triggers")
PRIVATE_CASE = """\
"Runs every check of one file."
import {package}

import checks
from distrepro.cases import Case

CASE = Case(
    id="{package}-checks", package="{package}", title="Checks", kind="silent", when="Always.", harm="None.",
    symptom="AssertionError: found ", framework="{framework}", devices=4, timeout=240,
)
CHECKS = [check for name, check in vars(checks).items() if name.startswith("check_")]

def control():
    assert CHECKS

def trigger():
    for check in CHECKS:
        check()
"""


def run(case, interpreter, world_size=2):
    with CaseRunner(RunOptions(world_size, "gloo"), print) as runner:
        (result,) = runner.run([case], interpreter)
    return result


@pytest.mark.releases
@pytest.mark.parametrize(
    ("package", "version", "framework", "world_size"),
    [
        ("datasets", "5.0.1", "torch", 2),
        ("jax", "0.8.3", "jax", 2),
        ("maxtext", "0.2.3", "jax", 2),
        ("torchmetrics", "1.9.0", "torch", 3),
        ("torchtitan", "0.3.0", "torch", 2),
    ],
)
def test_the_checks_pass_on_a_real_release(tmp_path, package, version, framework, world_size):
    shutil.copy(CHECKS / f"{package}_checks.py", tmp_path / "checks.py")
    (tmp_path / "case.py").write_text(PRIVATE_CASE.format(package=package, framework=framework))
    result = run(read_case(tmp_path / "case.py"), interpreter_for(package, version), world_size)
    assert (result.version, result.verdict) == (version, "not-affected"), result.evidence or result.detail


@pytest.mark.parametrize("case_id", ["maxtext-4122", "torchtitan-4288"])
def test_a_whole_replacement_holds_without_its_package(case_id):
    case = load_catalog().get(case_id)
    if importlib.util.find_spec(case.package):
        pytest.skip(f"{case.package} is installed")
    result = run(case, Interpreter(sys.executable, ()))
    assert (result.obstacle, result.fix) == ("not-installed", "holds"), result.fix_detail

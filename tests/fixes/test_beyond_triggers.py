"""Fixes, on more than their cases ask of them."""

import importlib.util
import shutil
import sys
from pathlib import Path

import pytest
from tools.releases import interpreter_for

from distrepro.cases.catalog import load_catalog
from distrepro.cases.reading import read_case
from distrepro.cases.runner import CaseRunner
from distrepro.environments.requirements import TORCH_VERSION
from distrepro.ranks.interpreter import Interpreter
from distrepro.ranks.options import RankOptions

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

def trigger(shared_tmp_path):
    for check in CHECKS:
        (shared_tmp_path / check.__name__).mkdir(exist_ok=True)
        check(shared_tmp_path / check.__name__)
"""
FALSE_FIXES = """
def refuse(message):
    sync = Metric._sync_dist

    def refusing(metric, *args, **kwargs):
        lengths = [None] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(lengths, len(metric.batches))
        if len(set(lengths)) > 1:
            raise TorchMetricsUserError(message)
        sync(metric, *args, **kwargs)

    Metric._sync_dist = refusing

def drop_ordered_messages():
    from accelerate.logging import MultiProcessAdapter as Adapter

    log = Adapter.log
    Adapter.log = lambda *args, in_order, **kwargs: in_order or log(*args, **kwargs)

"""


def run(case, interpreter, world_size=2):
    with CaseRunner(RankOptions(world_size, "gloo"), print) as runner:
        return runner.run(case, interpreter)


@pytest.mark.releases
@pytest.mark.parametrize(
    ("checks", "version", "framework", "world_size"),
    [
        ("datasets", "5.0.1", "torch", 2),
        ("datasets_resumed", "5.0.0", "torch", 2),
        ("flax", "0.12.12", "jax", 2),
        ("grain", "0.2.15", "torch", 2),
        ("jax", "0.8.3", "jax", 2),
        ("lightning", "2.6.6", "torch", 2),
        ("maxtext", "0.2.3", "jax", 2),
        ("maxtext_affected", "0.2.2", "jax", 2),
        ("torch", TORCH_VERSION, "torch", 4),
        ("torchdata", "0.10.1", "torch", 2),
        ("torchmetrics", "1.9.0", "torch", 3),
        ("torchtitan", "0.3.0", "torch", 2),
        ("transformers", "4.54.1", "torch", 2),
        ("transformers", "5.27.1", "torch", 2),
        ("webdataset", "1.0.2", "torch", 2),
    ],
)
def test_the_checks_pass_on_a_real_release(tmp_path, checks, version, framework, world_size):
    package = checks.partition("_")[0]
    shutil.copy(CHECKS / f"{checks}_checks.py", tmp_path / "checks.py")
    (tmp_path / "case.py").write_text(PRIVATE_CASE.format(package=package, framework=framework))
    interpreter = interpreter_for(package, version, ["accelerate"] if package == "transformers" else [])
    result = run(read_case(tmp_path / "case.py"), interpreter, world_size)
    assert result.verdict == "not-affected", result.evidence or result.detail
    assert result.version.partition("+")[0] == version


@pytest.mark.parametrize("case_id", ["maxtext-4122", "torchtitan-4288"])
@pytest.mark.usefixtures("real_ranks")
def test_a_whole_replacement_holds_without_its_package(case_id):
    case = load_catalog().get(case_id)
    if importlib.util.find_spec(case.package):
        pytest.skip(f"{case.package} is installed")
    result = run(case, Interpreter(sys.executable, ()))
    assert (result.obstacle, result.fix) == ("not-installed", "holds"), result.fix_detail


@pytest.mark.releases
@pytest.mark.parametrize(
    ("case_id", "version", "fix", "outcome"),
    [
        ("torchmetrics-3336", "1.9.0", "refuse('The Metric has already been synced.')", "broken"),
        ("torchmetrics-3336", "1.9.0", "refuse('The length of batches differs between ranks.')", "holds"),
        ("accelerate-3280", "1.12.0", "drop_ordered_messages()", "broken"),
    ],
)
def test_a_case_accepts_only_a_true_fix(tmp_path, case_id, version, fix, outcome):
    case, path = load_catalog().get(case_id), tmp_path / "case.py"
    source = load_catalog().get(case_id).path
    path.write_text(source.read_text() + FALSE_FIXES + f"def fix():\n    {fix}\n")
    result = run(read_case(path), interpreter_for(case.package, version))
    assert (result.verdict, result.fix) == ("affected", outcome), result.fix_detail or result.detail

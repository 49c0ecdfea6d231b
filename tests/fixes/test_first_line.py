"""Each bundled fix as the first line of a fresh interpreter, which then runs the case's exported script."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from tools.releases import interpreter_for

import distrepro_fixes
from distrepro import frameworks
from distrepro.cases.catalog import load_catalog
from distrepro.cases.code.export import export_case
from distrepro.environments.requirements import TORCH_VERSION
from distrepro.results.storage import load_recorded

pytestmark = [
    pytest.mark.releases,
    pytest.mark.skipif(
        sys.platform != "linux", reason="elsewhere an exported script does not fork its steps"
    ),
]

# Those that the other tests of the fixes build: each package's versions, and what is installed beside them.
RELEASES = {
    "accelerate": (["1.12.0", "1.6.0"], ["torchdata"]),
    "datasets": (["5.0.1"], []),
    "deepspeed": (["0.18.5", "0.18.4"], []),
    "jax": (["0.8.3"], []),
    "lightning": (["2.6.6"], []),
    "maxtext": (["0.2.2"], []),
    "torch": ([TORCH_VERSION], []),
    "torchdata": (["0.11.0"], []),
    "torchmetrics": (["1.9.0"], []),
    "torchtitan": (["0.3.0"], []),
    "transformers": (["5.27.1"], ["accelerate"]),
}
SCRIPT = """import distrepro_fixes; distrepro_fixes.apply("{case_id}")
import contextlib, importlib, os, runpy, sys

for module in {slow_imports}:  # once, rather than in each step on each rank
    with contextlib.suppress(ImportError):
        importlib.import_module(module)
"""
# The exported script starts JAX's ranks itself.
ON_JAX = 'runpy.run_path("report.py", run_name="__main__")'
# Two forks stand in for torchrun, which would import everything three times.
ON_TORCH = """
import multiprocessing, torch

def run(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    torch.distributed.rendezvous = lambda url: iter([(torch.distributed.FileStore("store"), rank, 2)])
    runpy.run_path("report.py", run_name="__main__")

ranks = [multiprocessing.get_context("fork").Process(target=run, args=[rank]) for rank in (0, 1)]
for rank in ranks:
    rank.start()
for rank in ranks:
    rank.join()
sys.exit(any(rank.exitcode for rank in ranks))
"""


@pytest.fixture(scope="module")
def cases():
    return load_catalog().cases


@pytest.fixture(scope="module")
def affected():
    results = [result for result in load_recorded() if result.verdict == "affected"]
    return {(result.case, result.package, result.version) for result in results}


@pytest.mark.parametrize("case_id", distrepro_fixes.available())
def test_the_bug_is_gone_from_an_affected_release(case_id, cases, affected, tmp_path):
    file = next(each for each in cases[case_id].on_each_package() if each.package in RELEASES)
    versions, beside = RELEASES[file.package]
    with_the_bug = [version for version in versions if (case_id, file.package, version) in affected]
    assert with_the_bug, f"add a release that has {case_id} to RELEASES"
    interpreter = interpreter_for(file.package, with_the_bug[0], beside)
    (tmp_path / "distrepro_fixes").symlink_to(Path(distrepro_fixes.__file__).parent)
    (tmp_path / "report.py").write_text(export_case(file, []))
    ranks = ON_JAX if file.case.framework == "jax" else ON_TORCH
    package = frameworks.package(file.package)
    (tmp_path / "train.py").write_text(SCRIPT.format(case_id=case_id, slow_imports=package.preload) + ranks)
    variables = {
        **package.variables_for("gloo"),
        "PYTHONPATH": os.pathsep.join(interpreter.paths),
        "TMPDIR": str(tmp_path),
        "OMP_NUM_THREADS": "1",
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    done = subprocess.run(
        [interpreter.python, "train.py"],
        cwd=tmp_path,
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-8000:]
    assert "trigger passed" in done.stdout

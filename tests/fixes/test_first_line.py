"""Each bundled fix as the first line of a fresh interpreter, which then runs the case's exported test."""

import os
import socket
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
from distrepro.results.ranges import by_case, releases
from distrepro.results.storage import load_recorded

pytestmark = [
    pytest.mark.releases,
    pytest.mark.skipif(sys.platform != "linux", reason="it forks after importing torch"),
]

SCRIPT = """import distrepro_fixes; distrepro_fixes.apply("{case_id}")
import contextlib, importlib, multiprocessing, os, runpy, sys

for module in {slow_imports}:  # once, rather than on each rank
    with contextlib.suppress(ImportError):
        importlib.import_module(module)

def run(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    runpy.run_path("report.py", run_name="__main__")

if "RANK" in os.environ:  # a resume check has started this rank again
    run(os.environ["RANK"])
else:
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
def recorded():
    return by_case(load_recorded())


@pytest.mark.parametrize("case_id", distrepro_fixes.available())
def test_the_bug_is_gone_from_an_affected_release(case_id, cases, recorded, tmp_path):
    file = cases[case_id]
    with_the_bug = [str(each.version) for each in releases(recorded[file.package, case_id]) if each.affected]
    if file.package == "torch" and TORCH_VERSION not in with_the_bug:
        pytest.skip("it needs a second torch")
    version = TORCH_VERSION if file.package == "torch" else with_the_bug[-1]
    interpreter = interpreter_for(file.package, version, file.case.installs)
    (tmp_path / "distrepro_fixes").symlink_to(Path(distrepro_fixes.__file__).parent)
    (tmp_path / "report.py").write_text(export_case(file, [], "test"))
    package = frameworks.package(file.package)
    (tmp_path / "train.py").write_text(SCRIPT.format(case_id=case_id, slow_imports=package.preload))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    variables = {
        **package.variables_for("gloo"),
        "PYTHONPATH": os.pathsep.join(interpreter.paths),
        **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE"], "2"),
        "COORDINATOR": coordinator,
        "XLA_FLAGS": f"--xla_force_host_platform_device_count={file.case.devices}",
        "FOLDER": str(tmp_path),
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
    assert "nothing to run" not in done.stdout

"""Exported scripts on real releases: a few quick cases, or all with DISTREPRO_TEST_SWEEPS=1."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from tools.releases import interpreter_for

from distrepro.cases.catalog import load_catalog
from distrepro.cases.code.export import export_case
from distrepro.results.ranges import by_case, releases
from distrepro.results.storage import load_recorded

LOCAL_TORCHRUN = Path(__file__).parents[3] / "benchmarks" / "workloads" / "local_torchrun.py"
CASES = load_catalog().cases
QUICK = ("accelerate-4245", "deepspeed-8312", "jax-34249")

pytestmark = [
    pytest.mark.releases,
    pytest.mark.timeout(1800),
    pytest.mark.parametrize("case_id", CASES if os.environ.get("DISTREPRO_TEST_SWEEPS") == "1" else QUICK),
]


def recorded(case_id):
    return by_case(load_recorded())[CASES[case_id].package, case_id]


def last_affected(case_id):
    affected = [release.version for release in releases(recorded(case_id)) if release.affected]
    assert affected, f"no recorded release has {case_id}"
    return affected[-1]


def run_exported(case_id, version, folder):
    """The exit status and all output."""
    case = CASES[case_id].case
    interpreter = interpreter_for(case.package, str(version), case.installs)
    (folder / "report.py").write_text(export_case(CASES[case_id], recorded(case_id)))
    ranks = min(size for size in case.world_sizes if size > 1)
    torchrun = [LOCAL_TORCHRUN, f"--nproc-per-node={ranks}"]

    def python(*arguments):
        done = subprocess.run(
            [interpreter.python, *arguments],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(interpreter.paths), "TMPDIR": str(folder)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        return done.returncode, done.stdout

    assert "No module named 'distrepro'" in python("-c", "import distrepro")[1]
    status, output = python(*(torchrun if case.framework == "torch" else ()), "report.py")
    print(f"{case.package} {version} exited with {status}:\n{output}")
    return status, output


def causes(output):
    """Each traceback and stack dump, in the form that a symptom is written for."""
    for frames, error in re.findall(r"(?m)^Traceback.*\n((?: .*\n)+)(.+\n(?:  .*\n)*)", output):
        functions = re.findall(r'File ".*", line \d+, in (\S+)', frames)
        yield f"{error}in {' < '.join(reversed(functions))}"
    for dump in output.split("Timeout (")[1:]:
        stack = re.sub(r"(line \d+) in ", r"\1, in ", dump)
        calls = re.findall(r'distributed_c10d\.py", line \d+, in (\w+)', stack)
        yield f"hang: {' '.join(f'{call}()' for call in calls)}\n{stack}"


def test_it_fails_with_the_symptom_on_the_last_affected_release(case_id, tmp_path):
    status, output = run_exported(case_id, last_affected(case_id), tmp_path)
    assert status != 0
    assert re.search(r"trigger (failed|hung)", output)
    assert any(re.search(CASES[case_id].case.symptom, cause) for cause in causes(output))


def test_it_passes_on_the_next_clear_release(case_id, tmp_path):
    last = last_affected(case_id)
    clear = [release for release in releases(recorded(case_id)) if release.clear and release.version > last]
    if not clear:
        pytest.skip(f"{case_id} is still open")
    status, output = run_exported(case_id, clear[0].version, tmp_path)
    assert status == 0
    assert ("nothing to run" if clear[0].verdict == "absent" else "trigger passed") in output

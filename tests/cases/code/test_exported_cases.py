"""Exported scripts and tests on real releases: a few quick cases, or all with DISTREPRO_TEST_SWEEPS=1."""

import importlib
import os
import re
import subprocess
from pathlib import Path

import pytest
from tools.releases import interpreter_for

import distrepro_fixes
from distrepro.cases.catalog import load_catalog
from distrepro.cases.code.export import export_case, world_size_of
from distrepro.results.ranges import by_case, releases
from distrepro.results.storage import load_recorded

LOCAL_TORCHRUN = Path(__file__).parents[3] / "benchmarks" / "workloads" / "local_torchrun.py"
CASES = load_catalog().cases
QUICK = ("accelerate-4245", "deepspeed-8312", "jax-34249")
PYTEST = ("pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments", "py")

pytestmark = [
    pytest.mark.releases,
    pytest.mark.timeout(1800),
    pytest.mark.parametrize("case_id", CASES if os.environ.get("DISTREPRO_TEST_SWEEPS") == "1" else QUICK),
]
both_forms = pytest.mark.parametrize("form", ["script", "test"])


def recorded(case_id):
    return by_case(load_recorded())[CASES[case_id].package, case_id]


def last_affected(case_id):
    affected = [release.version for release in releases(recorded(case_id)) if release.affected]
    assert affected, f"no recorded release has {case_id}"
    return affected[-1]


def run_exported(case_id, version, folder, form, step="trigger", first_line=""):
    """The exit status and all output."""
    case = CASES[case_id].case
    interpreter = interpreter_for(case.package, str(version), case.installs)
    (folder / "report.py").write_text(export_case(CASES[case_id], recorded(case_id), form, step=step))
    (folder / "sitecustomize.py").write_text(
        f"import os\nif 'RANK' in os.environ:\n    {first_line or 'pass'}"
    )
    # The release's environment has neither pytest nor our fixes.
    for module in (distrepro_fixes, *map(importlib.import_module, PYTEST)):
        path = Path(module.__file__)
        path = path.parent if path.name == "__init__.py" else path
        (folder / "last").mkdir(exist_ok=True)
        (folder / "last" / path.name).symlink_to(path)
    paths = [str(folder), *interpreter.paths, str(folder / "last")]
    launcher = (
        [LOCAL_TORCHRUN, f"--nproc-per-node={world_size_of(case)}"] if case.framework == "torch" else []
    )

    def python(*arguments):
        done = subprocess.run(
            [interpreter.python, *arguments],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(paths), "TMPDIR": str(folder)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        return done.returncode, done.stdout

    assert "No module named 'distrepro'" in python("-c", "import distrepro")[1]
    status, output = python(*(launcher if form == "script" else ["-m", "pytest", "-sq"]), "report.py")
    print(f"{case.package} {version} exited with {status}:\n{output}")
    return status, output


def causes(output):
    """Each traceback and stack dump, in the form that a symptom is written for."""
    output = re.sub(r"(?m)^\[rank\d+\]: ?", "", output)
    for frames, error in re.findall(r"(?m)^Traceback.*\n((?: .*\n)+)(.+\n(?:  .*\n)*)", output):
        functions = re.findall(r'File ".*", line \d+, in (\S+)', frames)
        yield f"{error}in {' < '.join(reversed(functions))}"
    for dump in output.split("Timeout (")[1:]:
        stack = re.sub(r"(line \d+) in ", r"\1, in ", dump)
        calls = re.findall(r'distributed_c10d\.py", line \d+, in (\w+)', stack)
        yield f"hang: {' '.join(f'{call}()' for call in calls)}\n{stack}"


@both_forms
def test_it_fails_with_the_symptom_on_an_affected_release(case_id, form, tmp_path):
    status, output = run_exported(case_id, last_affected(case_id), tmp_path, form)
    assert status == 1
    assert any(re.search(CASES[case_id].case.symptom, cause) for cause in causes(output))


@both_forms
def test_it_passes_on_a_clear_release_or_else_with_the_workaround_or_our_patch(case_id, form, tmp_path):
    last, file = last_affected(case_id), CASES[case_id]
    later = (each for each in releases(recorded(case_id)) if each.clear and each.version > last)
    if clear := next(later, None):
        status, output = run_exported(case_id, clear.version, tmp_path, form)
        assert ("nothing to run" in output) == (clear.verdict == "absent")
    elif file.runs_workaround:
        status, output = run_exported(case_id, last, tmp_path, form, step="workaround")
    else:
        status, output = run_exported(case_id, last, tmp_path, form, first_line=file.fix_line)
    assert status == 0


def test_a_script_passes_on_the_last_release_that_lacks_the_feature(case_id, tmp_path):
    lacking = [each.version for each in releases(recorded(case_id)) if each.verdict == "absent"]
    if not lacking:
        pytest.skip("every recorded release has the feature")
    status, output = run_exported(case_id, lacking[-1], tmp_path, "script")
    assert (status, "nothing to run" in output) == (0, True)

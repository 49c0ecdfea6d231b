"""Exported scripts, run as a maintainer upstream would run them, with this project out of reach."""

import ast
import os
import statistics
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

from distrepro.cases.catalog import load_catalog
from distrepro.cases.code import export as script
from distrepro.cases.code.export import export_case
from distrepro.cases.reading import read_case
from distrepro.errors import UserError
from distrepro.reports import bug_report
from distrepro.results.model import Result
from distrepro.results.storage import load_recorded

pytestmark = pytest.mark.slow

LOCAL_TORCHRUN = Path(__file__).parents[3] / "benchmarks" / "workloads" / "local_torchrun.py"
BUNDLED = load_catalog().cases
EMPTY_STEPS = """
    def control(): assert True
    def trigger(): assert True
"""
# For every address that a rank, or the process that started it, listens on.
ASSERT_LOOPBACK = """
    import psutil

    def assert_loopback():
        me = psutil.Process()
        held = [*me.net_connections(), *me.parent().net_connections()]
        hosts = {c.laddr.ip.removeprefix("::ffff:") for c in held if c.status == psutil.CONN_LISTEN}
        assert hosts == {"127.0.0.1"}, hosts
"""


@pytest.fixture
def write_case(tmp_path):
    def write(*code, description="A planted bug.", **fields):
        facts = {"id": "torch-1", "package": "torch", "title": "planted", "kind": "silent"}
        facts |= {"when": "Always.", "harm": "None.", "symptom": "planted", **fields}
        declared = ", ".join(f"{name}={value!r}" for name, value in facts.items())
        head = f"{description!r}\nfrom distrepro.cases import Case\n"
        path = tmp_path / "case.py"
        path.write_text(f"{head}{''.join(map(textwrap.dedent, code))}\nCASE = Case({declared})\n")
        return read_case(path)

    return write


@pytest.fixture
def run_exported(tmp_path):
    def run(case, torchrun=False, results=()):
        folder = tmp_path / "upstream"
        folder.mkdir(exist_ok=True)
        hidden = "distrepro=None, distrepro_fixes=None, distrepro_repros=None, pytest=None"
        (folder / "sitecustomize.py").write_text(f"import sys\nsys.modules.update({hidden})\n")
        (folder / "report.py").write_text(export_case(case, results))
        launcher = [LOCAL_TORCHRUN, "--nproc-per-node=2"]
        return subprocess.run(
            [sys.executable, *(launcher if torchrun else ()), "report.py"],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": str(folder)},
            capture_output=True,
            text=True,
            timeout=120,
        )

    return run


def load_exported(case):
    """The script's definitions, without running it."""
    namespace = {"__name__": "report"}
    before = dict(os.environ)
    try:
        exec(export_case(case, []), namespace)
    finally:
        os.environ.clear()
        os.environ.update(before)
    return namespace


@pytest.mark.parametrize("case_id", BUNDLED)
def test_a_bundled_case_exports_to_a_script_that_names_nothing_of_ours(case_id):
    script = export_case(BUNDLED[case_id], [])
    assert BUNDLED[case_id].case.link in ast.get_docstring(ast.parse(script))
    assert "distrepro" not in script
    assert "pytest" not in script


def test_half_of_the_bundled_scripts_have_under_sixty_lines():
    recorded = load_recorded()
    assert statistics.median(len(export_case(case, recorded).splitlines()) for case in BUNDLED.values()) < 60


def test_torchrun_runs_variants_and_resume_checks_on_new_ranks_until_the_bug_shows(write_case, run_exported):
    code = """
        import os
        from distrepro.invariants import assert_resume_matches

        THIS_START = os.urandom(8).hex()

        def control(): assert True

        def trigger(mode, rank, shared_tmp_path):
            assert_loopback()

            def save(folder):
                (folder / f"{rank}").write_text(THIS_START)
                return [rank, 5]

            def resume(folder):
                assert (folder / f"{rank}").read_text() != THIS_START
                return [rank, 5 + rank * (mode == "buggy")]

            assert_resume_matches(lambda folder: [1], lambda folder: [1])
            assert_resume_matches(save, resume)
            os.write(1, f"{mode} passed\\n".encode())
    """
    case = write_case(ASSERT_LOOPBACK, code, variants={"mode": ["sound", "buggy"]})
    done = run_exported(case, torchrun=True)
    assert set(done.stdout.splitlines()) == {"sound passed"}, done.stderr
    assert "rank 1: got [1, 6], expected [1, 5]" in done.stderr
    assert done.returncode == 1


def test_a_script_says_that_it_cannot_resume_on_another_number_of_ranks(write_case, run_exported):
    code = """
        from distrepro.invariants import assert_replicas_agree, assert_resume_matches

        def control(): assert_replicas_agree([1])
        def trigger(): assert_resume_matches(lambda _: [1], lambda _: [1], world_size=3)
    """
    done = run_exported(write_case(code), torchrun=True)
    assert done.returncode == 1
    assert "an exported script cannot resume on 3 ranks" in done.stderr


def test_a_case_that_checks_training_exports(write_case, run_exported):
    code = """
        import torch
        from distrepro.invariants import assert_training_matches_reference

        def sgd(model): return torch.optim.SGD(model.parameters(), lr=1)
        def loss(model, batch): return model(batch).mean()

        def check(rank, scale):
            batch = torch.full((1, 2), rank + 1.0)

            def train(model):
                wrapped = torch.nn.parallel.DistributedDataParallel(model)
                (loss(wrapped, batch) * scale).backward()
                sgd(model).step()
                yield wrapped

            assert_training_matches_reference(torch.nn.Linear(2, 1), [[batch]], loss, train, optimizer=sgd)

        def control(rank): check(rank, 1)
        def trigger(rank): check(rank, 2)
    """
    done = run_exported(write_case(code), torchrun=True)
    assert "weight has an update that is 2 times the expected one" in done.stderr


def test_a_hang_ends_by_itself_with_the_stack_and_leaves_no_process(write_case, run_exported, monkeypatch):
    monkeypatch.setattr(script, "_LEAST_HANG_SECONDS", 2)
    code = """
        import os
        import time
        import torch

        def control(): torch.distributed.barrier()

        def wait_alone(): torch.distributed.barrier()

        def trigger(rank):
            os.write(1, b"%d\\n" % os.getpid())
            if rank == 1:
                wait_alone()
            time.sleep(60)
    """
    done = run_exported(write_case(code, kind="hang", timeout=1), torchrun=True)
    assert done.returncode == 1
    assert "Timeout (" in done.stderr
    assert "in trigger" in done.stderr
    ranks = [int(line) for line in done.stdout.splitlines() if line.isdigit()]
    assert len(ranks) == 2
    assert all(is_gone(pid) for pid in ranks)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_jax_case_passes_under_plain_python_on_loopback(write_case, run_exported):
    code = """
        import jax
        from distrepro.invariants import assert_each_sample_once

        def control(): assert True

        def trigger(rank, component):
            assert component is jax.numpy.add
            assert (jax.process_count(), jax.device_count()) == (2, 6)
            assert_each_sample_once([rank], [0, 1])
            assert_loopback()
            print("trigger passed")
    """
    component = ["jax.gone:add", "jax:gone", "jax:numpy.add"]
    case = write_case(ASSERT_LOOPBACK, code, package="jax", framework="jax", devices=3, component=component)
    done = run_exported(case)
    assert done.returncode == 0, done.stderr
    assert "trigger passed" in done.stdout


@pytest.mark.parametrize(
    ("component", "status", "message"),
    [("json:gone", 0, "this release has no gone"), ("toyframe:Loader", 1, "toyframe is not installed")],
)
def test_a_missing_component_is_told_from_a_missing_package(
    write_case, run_exported, component, status, message
):
    done = run_exported(
        write_case(
            EMPTY_STEPS.replace("trigger()", "trigger(component)"),
            package="toyframe",
            framework="jax",
            component=[component],
        )
    )
    assert done.returncode == status
    assert message in done.stdout + done.stderr


@pytest.mark.parametrize(("raised", "status"), [("no such option", 0), ("no such kernel", 1)])
def test_only_the_refusal_that_was_recorded_passes_for_a_missing_feature(
    write_case, run_exported, raised, status
):
    code = f"""
        def control(): assert True
        def refuse(): raise NotImplementedError({raised!r})
        def trigger(): refuse()
    """
    case = write_case(code)
    lacking = Result("torch-1", "torch", "1.0", 2, "absent", "none", "not offered: no such option")
    done = run_exported(case, torchrun=True, results=[lacking])
    assert (done.returncode, "nothing to run" in done.stdout) == (status, status == 0), done.stderr
    assert "nothing to run" not in export_case(case, [lacking], "test")


def test_a_size_that_the_case_cannot_use_is_refused(write_case, run_exported):
    done = run_exported(write_case(EMPTY_STEPS, world_sizes=[3, 4]), torchrun=True)
    assert (done.returncode, "the bug needs another number of ranks" in done.stderr) == (1, True)


@pytest.mark.parametrize(("failing_rank", "summary"), [(1, "1 failed"), (None, "1 passed")])
def test_the_test_form_fails_if_any_rank_does_and_sets_nothing_as_it_is_collected(
    write_case, tmp_path, failing_rank, summary
):
    code = f"""
        def control(): assert True
        def trigger(rank, shared_tmp_path):
            assert_loopback()
            assert rank != {failing_rank} and shared_tmp_path.is_dir()
    """
    test = export_case(write_case(ASSERT_LOOPBACK, code), [], "test")
    (tmp_path / "test_it.py").write_text(test)
    plain_pytest = [sys.executable, "-m", "pytest", "-p", "no:distrepro", "test_it.py"]
    done = subprocess.run(plain_pytest, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert summary in done.stdout.splitlines()[-1], done.stdout
    assert "\nos.environ" not in test


def test_what_a_module_does_as_it_is_imported_is_kept(write_case):
    code = """
        import colorsys
        import wave
        from dataclasses import dataclass

        KINDS = []

        @KINDS.append
        @dataclass
        class Row:
            size: int = 2

        def control(): wave.open("x")
        def trigger() -> list: return [kind().size for kind in KINDS]
    """
    script = load_exported(write_case(code))
    assert (script["trigger"](), "colorsys" in script, "wave" in script) == ([2], True, False)


def test_helpers_are_inlined_whatever_their_names(write_case, tmp_path):
    helper = """
        SCALE = 10
        def unused(): pass
        def main(): return SCALE
        def engine(): return main() + 1
    """
    (tmp_path / "_helper.py").write_text(textwrap.dedent(helper))
    code = """
        import _helper
        from _helper import SCALE as THEIRS
        from distrepro.cases import NotOffered

        SCALE = 2 * THEIRS
        class Missing(NotOffered): pass
        def main(): return "the case's"
        def fix(): pass
        def control(): return Missing

        def trigger():
            engine = _helper.engine()
            return main(), SCALE, engine
    """
    script = load_exported(write_case(code))
    assert script["trigger"]() == ("the case's", 20, 11)
    assert not {"unused", "fix", "CASE", "Case", "control", "Missing"} & set(script)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("from . import helper", "is relative"),
        ("from distrepro.invariants import *", "import each name"),
        ("from distrepro.invariants import gone\ngone()", "gone, which does not exist"),
    ],
)
def test_what_cannot_be_inlined_is_refused(write_case, line, reason):
    with pytest.raises(UserError, match=f"torch-1 cannot be exported: .*{reason}"):
        export_case(write_case(line, EMPTY_STEPS), [])


def test_a_case_whose_script_would_pass_for_want_of_the_race_check_is_refused(write_case):
    with pytest.raises(UserError, match="it needs the check of races"):
        export_case(write_case(EMPTY_STEPS, check_races=True), [])


def test_the_header_and_the_report_give_what_was_run_and_keep_text_as_text(write_case):
    def result(version, verdict, **more):
        facts = {"case": "torch-1", "package": "torch", "world_size": 2, "fix": "none", "detail": ""}
        return Result(**facts | more, version=version, verdict=verdict)

    results = [
        result("1.10", "affected", detail='got """\\x\n\x1b]', environment={"python": "3.11"}),
        result("1.9", "affected"),
        result("1.9.5", "affected", inferred=True),
        result("1.8", "affected", world_size=3),
        result("1.7", "affected", case="torch-2"),
        result("2.0", "not-affected"),
        result("2.1.dev0", "not-affected", commit="abcdef0123456789"),
    ]
    title = 'Ends its docstring: """; raise SystemExit #\\'
    case = write_case(EMPTY_STEPS, "# ```\n", title=title, at_fault="torch.optim.sgd:SGD.step")
    header = ast.get_docstring(ast.parse(export_case(case, results)))
    assert header.splitlines()[0] == f"torch: {title}"
    assert "Affected 1.9 to 1.10, fixed in 2.0; not affected at commit" in header
    report = bug_report.render(case, results)
    for part in (
        'Got, on torch 1.10 (python 3.11):\n\n```text\ngot """\\x \\x1b]\n```',
        "torch: affected 1.9 to 1.10, fixed in 2.0",
        "The fault is in `SGD.step`, in `torch/optim/sgd.py`.",
        export_case(case, results),
    ):
        assert part in report


def test_the_report_of_a_crash_gives_the_line_that_raised():
    report = bug_report.render(BUNDLED["deepspeed-8279"], load_recorded())
    assert "raises at `deepspeed/runtime/zero/stage_1_and_2.py:1367`, in `average_tensor`" in report

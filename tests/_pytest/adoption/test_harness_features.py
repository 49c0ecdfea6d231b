"""An adopted test has what its own harness gives it, and ends as it would there."""

from pathlib import Path

import psutil
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("harness-features")]

NOT_PASSED = {
    "TestProcessPerTest::test_skip_by_decorator": "skipped",
    "TestProcessPerTest::test_skip_by_exit_code": "skipped",
    "TestProcessPerTest::test_skip_hides_a_failure": "failed",
    "TestProcessPerTest::test_expected_code_missing": "failed",
    "TestProcessPerTest::test_unexpected_code": "failed",
    "TestContinuous::test_2_skips": "skipped",
    "TestContinuous::test_4_fails": "failed",
    "TestContinuous::test_5_comes_after_a_failure": "skipped",
    "TestPool::test_skip": "skipped",
    "TestPool::test_exception_type": "xfailed",
    "TestPool::test_exit_before_the_end": "failed",
    "test_spawn_under_pytest_timeout": "failed",
}


@pytest.fixture(scope="module")
def project(suite):
    return suite("harness_features")


@pytest.fixture(scope="module")
def run(project):
    return project.run("--ranks-adopt")


def test_outcomes(run):
    assert len(run.tests) == 37
    assert {name: outcome for name, outcome in run.outcomes().items() if outcome != "passed"} == NOT_PASSED


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("TestProcessPerTest::test_skip_by_exit_code", "CUDA is not available"),
        ("TestProcessPerTest::test_skip_hides_a_failure", "rank 2 failed: AssertionError"),
        ("TestProcessPerTest::test_expected_code_missing", "Expected exit code 7"),
        ("TestProcessPerTest::test_unexpected_code", "rank 2 died: exit code 7"),
        ("TestPool::test_skip", "not today"),
        ("test_spawn_under_pytest_timeout", "in sleep\n      time.sleep(600)"),
        ("test_spawn_under_pytest_timeout", "in test_spawn_under_pytest_timeout\n      mp.spawn(sleep)"),
    ],
)
def test_reasons(run, name, said):
    assert said in run.tests[name].text


def test_a_list_of_sizes_runs_each(run, project):
    assert (project.folder / "sizes").read_text().split() == ["1", "3", "3", "3"]


def test_a_rank_that_was_never_joined_ends_with_the_run(run, project):
    assert not psutil.pid_exists(int((project.folder / "left").read_text()))


def test_the_summary_says_what_ran_in_its_own_way(run):
    assert [line for line in run.output.splitlines() if line.startswith("distrepro: ")] == [
        "distrepro: adopted 30 tests",
        *(
            f"distrepro: did not adopt 1 test, such as test_harness_features.py::{name}: {reason}"
            for name, reason in [
                ("test_own_way_fork", "it starts its processes by forking, or from other threads"),
                ("test_own_way_command", "it runs torch.distributed.run"),
                ("TestOwnWayThreads::test", "its ranks are threads"),
            ]
        ),
    ]


def test_under_xdist_and_with_fresh_interpreters(project):
    project.write(
        "test_light.py",
        """
        import sys
        import pytest
        import torch.multiprocessing as mp

        def fail(rank):
            assert rank == 0

        def test_fails():
            mp.spawn(fail, nprocs=2)

        def in_main(rank):
            pass

        def test_main(monkeypatch):
            monkeypatch.setattr(in_main, "__module__", "__main__")
            monkeypatch.setattr(sys.modules["__main__"], "in_main", in_main, raising=False)
            with pytest.raises(mp.ProcessExitedException):
                mp.spawn(in_main)
        """,
    )
    run = project.run("test_light.py", "--ranks-adopt", "--ranks-start=spawn", "-n", "1")
    assert run.outcomes() == {"test_fails": "failed", "test_main": "passed"}
    assert run.tests["test_fails"].text.startswith("rank 1 failed: AssertionError")
    assert "distrepro: adopted 1 test\n" in run.output
    assert "test_main: its ranks run code from __main__" in run.output


def test_a_sample_of_the_suite_in_torchs_wheel(new_project):
    project = new_project()
    workload = Path(__file__).parents[3] / "benchmarks" / "workloads" / "torch_gloo_suite.py"
    project.write("test_gloo.py", workload.read_text())
    expected = {
        "test_all_reduce_sum": "passed",
        "test_ddp_has_finalized": "skipped",
        "test_send_recv_torch_profiler": "passed",
        "test_DistributedDataParallelCPU": "passed",
        "test_all_reduce_sum_cuda": "skipped",
    }
    names = [f"test_gloo.py::TestGloo::{name}" for name in expected]
    run = project.run("--ranks-adopt", *names, env={"BACKEND": "gloo", "WORLD_SIZE": "2"})
    assert run.outcomes() == {f"TestGloo::{name}": outcome for name, outcome in expected.items()}
    assert "distrepro: adopted 4 tests" in run.output  # unittest skips one before it has ranks

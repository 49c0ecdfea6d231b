"""Each fault is brought about under each adapter."""

import psutil
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("adopted-faults")]
each_harness = pytest.mark.parametrize(
    "harness", ["ProcessPerTest", "Continuous", "Pool", "Processes", "Spawn"]
)


@pytest.fixture(scope="module")
def project(suite):
    return suite("adopted")


@pytest.fixture(scope="module")
def run(project):
    return project.run("--ranks-adopt", "--ranks-check-races", "--ranks-timeout=4", "-Werror::UserWarning")


def failure(run, harness, body):
    test = run.tests[f"Test{harness}_{body}::test"]
    assert test.outcome == "failed"
    return test.text


@each_harness
def test_an_assertion_names_its_rank_and_not_the_one_that_lost_it(run, harness):
    text = failure(run, harness, "asserts")
    assert text.startswith("rank 1 failed: AssertionError: only the first")
    assert 'in asserts\n    assert rank == 0, "only the first"' in text
    assert "rank 0" not in text
    assert "Connection" not in text


@each_harness
def test_a_late_segfault_fails_the_test(run, harness):
    text = failure(run, harness, "segfaults_late")
    assert text.startswith("rank 1 died: SIGSEGV")
    assert "in segfaults_late\n      ctypes.string_at(0)" in text


@each_harness
def test_a_hang_shows_where_each_rank_is(run, harness):
    text = failure(run, harness, "hangs")
    assert text.startswith("hang: ranks 0, 1 did not finish within 4 s")
    assert "rank 0: waiting in all_reduce(float32[1], SUM)" in text
    assert "in hangs\n      time.sleep(600)" in text


@each_harness
def test_a_mismatch_in_a_passing_test_is_a_warning(run, harness):
    name = f"Test{harness}_mismatches::test"
    assert run.tests[name].outcome == "passed"
    summary = run.output.partition("warnings summary")[2].partition("-- Docs")[0]
    assert name in summary
    assert "mismatch: rank 0 called all_reduce(float32[2], SUM); rank 1 called all_reduce(int32[2]" in summary
    assert "mismatches_and_asserts" not in summary


@each_harness
def test_a_mismatch_explains_a_failure(run, harness):
    text = failure(run, harness, "mismatches_and_asserts")
    assert text.startswith("rank 1 failed: AssertionError")
    assert "Also mismatch: rank 0 called all_reduce(float32[2], SUM)" in text


@each_harness
def test_a_race_fails_the_test(run, harness):
    assert failure(run, harness, "races").startswith(
        "race: rank 0 wrote float32[2] with add_ at test_adopted"
    )


@each_harness
def test_a_sound_test_passes_after_them(run, harness):
    assert run.tests[f"Test{harness}_passes::test"].outcome == "passed"


def test_all_were_adopted_and_no_process_is_left(run, project):
    assert "distrepro: adopted 35 tests" in run.output
    assert "fresh interpreters" not in run.output
    pids = set(map(int, (project.folder / "pids").read_text().split()))
    assert len(pids) == 70
    assert not [pid for pid in pids if psutil.pid_exists(pid)]


def test_without_the_flag_the_harness_hides_the_late_segfault(suite):
    run = suite("adopted").run("-k", "TestProcessPerTest_segfaults_late")
    assert list(run.outcomes().values()) == ["passed"]
    assert "distrepro:" not in run.output

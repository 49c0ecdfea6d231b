"""Each fault is brought about in real processes, in every kind of run."""

import pytest

pytestmark = pytest.mark.slow

MODES = {
    "alone": ((), {}),
    "xdist": (("-n", "2"), {}),
    "shared": ((), {"SHARED": "1"}),
    "jax": ((), {"FRAMEWORK": "jax"}),
}


@pytest.fixture(
    scope="module",
    params=[pytest.param(mode, marks=pytest.mark.xdist_group(f"faults-{mode}")) for mode in MODES],
)
def mode(request):
    return request.param


@pytest.fixture(scope="module")
def run(mode, new_project):
    arguments, env = MODES[mode]
    project = new_project()
    project.copy_sample("faults")
    return project.run(*arguments, env=env)


def failure(run, name):
    assert run.tests[f"test[after-{name}]"].outcome == "passed"
    assert run.tests[f"test[{name}]"].outcome == "failed"
    return run.tests[f"test[{name}]"].text


def test_the_run_ends_as_an_ordinary_failing_one(run):
    assert run.status == 1
    assert "fresh interpreters" not in run.output


def test_an_assertion_names_its_rank_and_keeps_the_diff(run):
    text = failure(run, "asserts")
    assert text.startswith("rank 1 failed: AssertionError: assert [1, 'same'] == [0, 'same']")
    assert "At index 0 diff: 1 != 0" in text
    assert "rank 0" not in text
    assert "Connection" not in text


def test_sys_exit_is_a_failure(run):
    assert failure(run, "sys-exit").startswith("rank 1 failed: SystemExit: 0")


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("how", "ending"),
    [("segfault", "SIGSEGV"), ("abort", "SIGABRT"), ("kill", "SIGKILL"), ("exit", "exit code 0")],
)
def test_a_death_names_its_rank_and_signal(run, how, ending, when):
    text = failure(run, f"{how}-{when}")
    assert text.startswith(f"rank 1 died: {ending}")
    assert "my last words" in text
    assert ("in fault\n      how()" in text) == (how in ("segfault", "abort"))


@pytest.mark.parametrize(
    ("name", "opening"),
    [
        ("skips-alone", "rank 1 skipped (not today), but rank 0 passed"),
        ("xfails-alone", "rank 1 xfailed (not today), but rank 0 passed"),
        ("skips-and-strands", "rank 1 skipped (not today), but rank 0 did not"),
    ],
)
def test_ranks_must_agree_on_skipping(run, name, opening):
    assert failure(run, name).startswith(opening)


def test_when_all_skip_it_is_a_skip(run):
    assert run.tests["test[all-skip]"].outcome == "skipped"
    assert run.tests["test[after-all-skip]"].outcome == "passed"


@pytest.mark.parametrize(("name", "line"), [("sleeps", "time.sleep(1000)"), ("holds-the-gil", "pause()")])
def test_a_hang_shows_where_each_rank_is(run, mode, name, line):
    text = failure(run, name)
    assert text.startswith("hang: ranks 0, 1 did not finish within")
    rank_0, rank_1 = text.split("\nrank 1: ")
    assert "in total" in rank_0
    assert line in rank_1
    assert ("rank 0: waiting in all_reduce(float32[1], SUM)" in rank_0) == (mode != "jax")
    assert "pluggy" not in text


@pytest.mark.parametrize(
    ("name", "calls"),
    [
        ("other-collective", "rank 0 called all_reduce(float32[1], SUM); rank 1 called barrier()"),
        ("other-dtype", "rank 0 called all_reduce(float32[2], SUM); rank 1 called all_reduce(int32[2], SUM)"),
        (
            "other-shape",
            "rank 0 called all_reduce(float32[2], SUM); rank 1 called all_reduce(float32[100], SUM)",
        ),
        ("other-reduction", "; rank 1 called all_reduce(float32[2], MAX)"),
        ("one-more-call", "rank 0 called nothing; rank 1 called all_reduce(float32[2], SUM)"),
    ],
)
def test_a_mismatch_shows_each_call(run, mode, name, calls):
    if mode == "jax":
        pytest.skip("JAX's collectives are compiled, and not compared")
    headline = failure(run, name).partition("\n")[0]
    assert headline.startswith("mismatch: ")
    assert headline.endswith(calls)


def test_a_gigabyte_of_output_is_capped(run):
    assert failure(run, "floods").startswith("rank 1 failed: RuntimeError: after a gigabyte")
    kept = run.tests["test[floods]"].sections["Captured stdout rank 1"]
    assert len(kept) < 300_000
    assert "bytes left out: kept output is capped at 256 KiB" in kept
    assert kept.endswith("the very end\n")


def test_the_run_recovers_when_the_zygote_dies(run):
    assert failure(run, "kills-the-zygote").startswith("the zygote died: SIGKILL")

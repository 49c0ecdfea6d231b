"""An xfail marker covers every way of failing, on one rank or all, and nothing more."""

import pytest

pytestmark = pytest.mark.xdist_group("xfail")

TESTS = """
import os, time, pytest, torch, torch.distributed as dist

pytestmark = pytest.mark.ranks(timeout=60)
xfail = pytest.mark.xfail
ON_RANK_1 = "os.environ['RANK'] == '1'"

def raises(rank):
    if rank:
        raise KeyError
    dist.barrier()

def raises_alone(rank): assert rank == 0
def all_raise(rank): raise KeyError
def dies(rank): os.abort() if rank else dist.barrier()
def hangs(rank): time.sleep(1000 * rank)
def mismatches(rank): dist.all_reduce(torch.ones(1 + rank))
def skips_alone(rank): rank and pytest.skip()
def passes(rank): pass

MARKERS = {
    "plain": xfail(reason="known"),
    "strict": xfail(strict=True, reason="known"),
    "KeyError": xfail(raises=KeyError, reason="known"),
    "rank-1": xfail(ON_RANK_1, reason="known"),
    "rank-0": xfail(f"not {ON_RANK_1}", reason="known"),
    "strict-rank-1": xfail(ON_RANK_1, strict=True, reason="known"),
    "false": xfail(False, reason="known"),
}

def cases():
    for marker, way in CASES:
        marks = [MARKERS[marker], *[pytest.mark.ranks(timeout=1)] * (way == "hangs")]
        yield pytest.param(globals()[way], id=f"{marker}:{way}", marks=marks)

@pytest.mark.parametrize("way", list(cases()))
def test(way, rank): way(rank)

@pytest.fixture
def marked(request): request.applymarker(xfail(reason="known"))

def test_marked_by_a_fixture(marked, rank): dies(rank)

@pytest.fixture
def fails_to_start(rank): raises(rank)

@xfail(reason="known")
def test_in_set_up(fails_to_start): pass
"""
FAILING = ["raises", "raises_alone", "all_raise", "dies", "hangs", "mismatches", "skips_alone"]
EXPECTED = {
    **{(marker, way): "xfailed" for marker in ("plain", "strict") for way in FAILING},
    **{("KeyError", way): "xfailed" if way in ("raises", "all_raise") else "failed" for way in FAILING},
    **{("rank-1", way): "xfailed" for way in ("raises", "dies")},
    **{(marker, way): "failed" for marker in ("rank-0", "false") for way in ("raises", "dies")},
    ("strict", "passes"): "failed",
    ("strict-rank-1", "passes"): "failed",
    ("false", "passes"): "passed",
}


@pytest.fixture(scope="module")
def written(new_project):
    project = new_project()
    project.write("test_it.py", f"CASES = {[*EXPECTED, ('plain', 'passes')]}{TESTS}")
    return project


def test_what_each_marker_covers(written):
    run = written.run("-rxX")
    outcomes = run.outcomes()
    assert {(marker, way): outcomes[f"test[{marker}:{way}]"] for marker, way in EXPECTED} == EXPECTED
    assert outcomes["test_marked_by_a_fixture"] == outcomes["test_in_set_up"] == "xfailed"
    assert run.tests["test[strict:passes]"].text == "[XPASS(strict)] known"
    assert "XFAIL test_it.py::test[plain:dies] - known" in run.output
    assert "XPASS test_it.py::test[plain:passes] - known" in run.output


def test_runxfail(written):
    assert set(written.run("--runxfail", "-k", "plain and (dies or raises)").outcomes().values()) == {
        "failed"
    }


def test_ranks_that_never_ran_the_test_are_no_expected_failure(project):
    project.write(
        "test_it.py",
        """
        import os, pytest

        @pytest.mark.xfail
        @pytest.mark.ranks(framework=None)
        @pytest.mark.parametrize("number", range(2 if "DISTREPRO_RANK_SIDE" in os.environ else 1))
        def test_it(number): assert False
        """,
    )
    assert project.run().outcomes() == {"test_it[0]": "failed"}

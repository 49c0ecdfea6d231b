"""Ranks that are kept from one test to the next."""

from collections import Counter

import pytest

ODD_ONES = {
    "segfault": ("failed", "rank 1 died: SIGSEGV"),
    "assertion": ("failed", "rank 1 failed: assert 1 == 0"),
    "hang": ("failed", "hang: rank 1 did not finish within 2 s"),
    "mismatch": ("failed", "mismatch: "),
    "lone_skip": ("failed", "rank 1 skipped (only here), but rank 0 passed"),
    "lone_call": ("failed", "mismatch: "),
    "skip": ("skipped", ""),
    "xfail": ("xfailed", ""),
    "no_group": ("passed", ""),
    "part_of_the_ranks": ("passed", ""),
    "flood": ("passed", ""),
}
QUICK_TESTS = """
    import pathlib, pytest

    pytestmark = pytest.mark.ranks(2, shared=True, framework=None)

    @pytest.fixture(scope="session", autouse=True)
    def kept(rank):
        yield
        pathlib.Path(f"torn-down-{rank}").touch()

    @pytest.mark.parametrize("number", range(40))
    def test(number, rank):
        with open(f"started-{rank}", "a") as log:
            print(number, file=log)
"""


def started(project, rank):
    return list(map(int, (project.folder / f"started-{rank}").read_text().split()))


@pytest.fixture(scope="module")
def streaks(new_project):
    project = new_project()
    project.copy_sample("streaks")
    run = project.run()
    lines = [line.split() for line in (project.folder / "started.log").read_text().splitlines()]
    return {name[5:-1]: test for name, test in run.tests.items()}, lines


@pytest.mark.xdist_group("streaks")
def test_each_fault_is_laid_to_its_own_test(streaks):
    tests, _ = streaks
    assert len(tests) == 6 * len(ODD_ONES)
    for name, test in tests.items():
        outcome, opening = ODD_ONES.get(name, ("passed", ""))
        assert (test.outcome, test.text[: len(opening)]) == (outcome, opening), name
    assert "in segfault" in tests["segfault"].text
    assert "in hang" in tests["hang"].text


@pytest.mark.xdist_group("streaks")
def test_each_test_runs_once_on_each_rank(streaks):
    tests, lines = streaks
    for rank in "01":
        assert [name for name, where, _ in lines if where == rank and name != "torn-down"] == list(tests)


@pytest.mark.xdist_group("streaks")
def test_output_stays_with_its_test(streaks):
    tests, _ = streaks
    for name, test in tests.items():
        for rank in range(2) if name not in ODD_ONES else ():
            assert test.sections[f"Captured stdout rank {rank}"] == f"out of {name}"
            assert (
                test.sections[f"Captured stderr rank {rank}"].count(" of ") == 2
            )  # torch prints its log too
            assert f"err of {name}\n" in test.sections[f"Captured stderr rank {rank}"]
            [logged] = test.sections[f"Captured log call rank {rank}"].splitlines()
            assert logged.endswith(f"log of {name}")


@pytest.mark.xdist_group("streaks")
def test_ranks_are_replaced_only_after_what_spoils_them(streaks):
    _, lines = streaks
    pids = {name: pid for name, rank, pid in lines if rank == "0"}
    kept = {name for name in ODD_ONES if pids[name] == pids[f"{name}-5"]}
    assert kept == {"skip", "part_of_the_ranks", "flood"}


@pytest.mark.xdist_group("streaks")
def test_a_rank_that_waits_for_its_peer_still_tears_down(streaks):
    _, lines = streaks
    teardowns = Counter(pid for name, _, pid in lines if name == "torn-down")
    assert {teardowns[pid] for _, rank, pid in lines if rank == "0"} == {1}


def test_a_run_that_a_plugin_stops_tears_down_and_starts_no_further_test(project):
    stops = """
        import pytest

        def pytest_runtest_logfinish(nodeid):
            if nodeid.endswith("[8]"):
                pytest.exit("enough")
    """
    project.write("stops.py", stops)
    project.write("test_quick.py", QUICK_TESTS)
    run = project.run("-pstops")
    assert list(run.outcomes().values()) == ["passed"] * 9
    assert started(project, 0) == started(project, 1) == list(range(9))
    assert len(list(project.folder.glob("torn-down-*"))) == 2


def test_a_skip_that_a_plugin_adds_during_the_run_counts(project):
    skips = """
        import os, pytest

        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_protocol(item):
            if item.name == "test[9]" and "RANK" not in os.environ:
                item.parent.add_marker(pytest.mark.skip("enough"))
            return (yield)
    """
    project.write("skips.py", skips)
    project.write("test_quick.py", QUICK_TESTS)
    assert list(project.run("-pskips").outcomes().values()) == ["passed"] * 9 + ["skipped"] * 31
    assert started(project, 0) == started(project, 1) == list(range(9))
    assert len(list(project.folder.glob("torn-down-*"))) == 2


@pytest.mark.parametrize(
    "ending", ["assert number != 5", "number != 5 or request.applymarker(pytest.mark.xfail(strict=True))"]
)
def test_nothing_starts_after_the_failure_that_ends_a_run(project, ending):
    project.write(
        "test_quick.py", QUICK_TESTS.replace("number, rank", "number, rank, request") + f"        {ending}\n"
    )
    assert project.run("-x").status == 1
    assert started(project, 0) == started(project, 1) == list(range(6))


def test_logs_are_caught_once_as_a_logger_starts_and_stops_propagating(project):
    tests = """
        import logging, pytest

        child = logging.getLogger("mine.child")  # "mine" is a placeholder until the first test

        @pytest.fixture(params=[True, False, True, False, False])
        def changed(request):
            logger = logging.getLogger("mine")
            logger.propagate = request.param
            logger.handlers.clear() if request.param_index == 4 else None

        {mark}
        def test(changed, caplog, record_property):
            child.warning("once")
            child.debug("never")
            record_property("caught", caplog.messages)
    """
    caught = []
    for mark in ("", "@pytest.mark.ranks(2, shared=True, framework=None)"):
        project.write("test_logs.py", tests.format(mark=mark))
        assert project.run("--junitxml=out.xml", "--log-level=INFO", "-pno:cacheprovider").status == 0
        caught.append((project.folder / "out.xml").read_text().split('name="caught" value="')[1:])
    plain, on_ranks = ([each.partition('"')[0] for each in run] for run in caught)
    assert on_ranks == plain
    assert plain[0] == "['once']"


def test_shared_ranks_run_only_the_hooks_of_a_tests_own_folder(project):
    for name in ("a", "b"):
        hook = f"def pytest_runtest_setup(item):\n    item.user_properties.append(('hook', {name!r}))\n"
        project.write(f"{name}/conftest.py", hook)
        project.write(
            f"{name}/test_{name}.py",
            f"""
            import pytest

            @pytest.mark.ranks(2, shared=True, framework=None)
            @pytest.mark.parametrize("number", range(2))
            def test_{name}(number, request):
                assert request.node.user_properties == [("hook", {name!r})]
            """,
        )
    assert [test.outcome for test in project.run().tests.values()] == ["passed"] * 4

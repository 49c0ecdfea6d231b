"""Shared ranks go on to their next test before the last has been reported."""

import sys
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
    import pathlib, time, pytest

    pytestmark = pytest.mark.ranks(2, shared=True, framework=None)

    @pytest.fixture(scope="session", autouse=True)
    def kept(rank):
        yield
        pathlib.Path(f"torn-down-{rank}").touch()

    @pytest.mark.parametrize("number", range(40))
    def test(number, rank):
        with open(f"started-{rank}", "a") as log:
            print(number, file=log)
        time.sleep(0.2 * (number > 9))
"""
AWAITS_THE_NEXT = """
    import pathlib, time

    def pytest_runtest_logfinish(nodeid):
        if nodeid.endswith("[3]"):
            deadline = time.monotonic() + {seconds}
            while "4" not in (started := pathlib.Path("started-0").read_text().split()):
                if time.monotonic() > deadline:
                    break
                time.sleep(0.01)
            print(f"4 has started: {{'4' in started}}")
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


@pytest.mark.parametrize(("file", "seconds", "is_ahead"), [("waits.py", 60, True), ("conftest.py", 1, False)])
def test_ranks_wait_for_the_report_only_where_a_conftest_has_a_hook_there(project, file, seconds, is_ahead):
    project.write("waits.py", "")
    project.write(file, AWAITS_THE_NEXT.format(seconds=seconds))
    project.write("test_quick.py", QUICK_TESTS.replace("range(40)", "range(8)"))
    run = project.run("-pwaits")
    assert run.status == 0
    assert f"4 has started: {is_ahead}" in run.output


def test_after_an_unmarked_test_ranks_wait_only_for_the_end_of_its_fixtures(project):
    first = """
        import pathlib, time, pytest

        @pytest.fixture(scope="module")
        def local():
            yield
            time.sleep(0.5)
            pathlib.Path("ranks-had-gone-on").write_text(str(pathlib.Path("started-0").exists()))

        def test_unmarked(local): pass

        @pytest.mark.ranks(2, shared=True, framework=None)
        @pytest.mark.parametrize("letter", "abc")
        def test_shared(letter): pass
    """
    project.write("test_first.py", first)
    project.write("test_quick.py", QUICK_TESTS.replace("range(40)", "range(8)"))
    project.write("waits.py", AWAITS_THE_NEXT.format(seconds=60))
    run = project.run("-pwaits")
    assert run.status == 0
    assert (project.folder / "ranks-had-gone-on").read_text() == "False"
    assert "4 has started: True" in run.output


def test_a_run_that_a_plugin_stops_tears_down_and_names_what_ran_ahead(project):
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
    assert started(project, 0) == started(project, 1)
    assert 9 < len(started(project, 0)) < 40
    assert run.output.count("was run ahead of its turn") == len(started(project, 0)) - 9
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


@pytest.mark.skipif(sys.platform != "linux", reason="the policy is Linux's")
def test_only_ranks_that_run_ahead_are_scheduled_as_a_batch(project):
    tests = """
        import os, pytest

        def policies():
            return {os.sched_getscheduler(int(thread)) for thread in os.listdir("/proc/self/task")}

        @pytest.mark.ranks(2, shared=True)
        @pytest.mark.parametrize("number", range(2))
        def test_shared(number):
            assert policies() == {os.SCHED_BATCH}

        @pytest.mark.ranks(2)
        def test_fresh():
            assert policies() == {os.SCHED_OTHER}

        def test_unmarked():
            assert policies() == {os.SCHED_OTHER}
    """
    project.write("test_policy.py", tests)
    assert list(project.run().outcomes().values()) == ["passed"] * 4


def test_a_debugger_is_answered_though_tests_were_sent_ahead(project):
    tests = (
        QUICK_TESTS.replace("range(40)", "range(8)") + "        if (number, rank) == (4, 1): breakpoint()\n"
    )
    project.write("test_quick.py", tests)
    run = project.run(stdin="p number * 111\nc\n")
    assert "444" in run.output
    assert run.status == 0
    assert started(project, 1) == list(range(8))


def test_a_test_may_depend_on_one_that_has_not_been_reported(project):
    tests = """
        import pytest

        pytestmark = pytest.mark.ranks(2, shared=True, framework=None)

        @pytest.mark.dependency()
        def test_passes(): pass

        @pytest.mark.dependency()
        def test_skips(): pytest.skip()

        @pytest.mark.dependency(depends=["test_passes"])
        def test_after_a_pass(): pass

        @pytest.mark.dependency(depends=["test_skips"])
        def test_after_a_skip(): pass
    """
    project.write("test_depends.py", tests)
    assert list(project.run().outcomes().values()) == ["passed", "skipped", "passed", "skipped"]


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


def test_each_phases_report_has_the_keywords_of_its_time(project):
    project.write(
        "listing.py",
        """
        def pytest_runtest_logreport(report):
            print(f"\\nkeywords of {report.nodeid} {report.when}: {sorted(report.keywords)}")
        """,
    )
    tests = """
        import pytest

        @pytest.mark.ranks(2, shared=True, framework=None)
        @pytest.mark.parametrize("adds", [False, True, False])
        def test(adds, request):
            if adds:
                request.node.add_marker(pytest.mark.filterwarnings("ignore"))
    """
    project.write("test_keywords.py", tests)
    listed = []
    for arguments in (["-pno:distrepro"], []):
        lines = project.run("-plisting", *arguments).output.splitlines()
        listed.append([line for line in lines if line.startswith("keywords of")])
    assert listed[1] == listed[0]
    assert ["filterwarnings" in line for line in listed[1]] == [False] * 4 + [True] * 2 + [False] * 3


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


def test_a_long_streak_keeps_each_tests_output_and_its_faults(project):
    tests = """
        import os, pytest

        @pytest.mark.ranks(2, shared=True, framework=None)
        @pytest.mark.parametrize("number", range(1200))
        def test(number, rank):
            print(f"{number} on {rank}" + "." * 100_000 * (number % 250 == 0), end="")
            assert (number, rank) != (600, 1)
            if (number, rank) == (1100, 0):
                os.abort()
    """
    project.write("test_long.py", tests)
    run = project.run()
    failures = {name: test.text for name, test in run.tests.items() if test.outcome != "passed"}
    assert list(failures) == ["test[600]", "test[1100]"]
    assert failures["test[600]"].startswith("rank 1 failed: assert")
    assert failures["test[1100]"].startswith("rank 0 died: SIGABRT")
    for number in set(range(1200)) - {1100}:
        for rank in range(2):
            printed = run.tests[f"test[{number}]"].sections[f"Captured stdout rank {rank}"]
            assert printed == f"{number} on {rank}" + "." * 100_000 * (number % 250 == 0)

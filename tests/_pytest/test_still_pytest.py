"""pytest's own features, on ranks. Most use `framework=None`, which spares the import of torch."""

import itertools
import json
import textwrap
from collections import Counter
from xml.etree import ElementTree

import pytest

pytestmark = pytest.mark.slow

HEADER = "import os, time, pytest\npytestmark = pytest.mark.ranks(framework=None)\n"


@pytest.fixture
def write(project):
    return lambda text: project.write("test_it.py", HEADER + textwrap.dedent(text))


def test_kinds_of_test(project, write):
    write("""
        import unittest

        class TestClass:
            def test_method(self, rank, world_size):
                assert rank < world_size == 3

        class Case(unittest.TestCase):
            @classmethod
            def setUpClass(cls):
                cls.rank = os.environ["RANK"]

            def test_fails(self):
                self.assertNotEqual(self.rank, "2")

            def test_subtest(self):
                with self.subTest(part=1):
                    self.assertNotEqual(self.rank, "1")

            @unittest.skip("no")
            def test_skips(self): pass

        @pytest.mark.xfail(strict=True)
        def test_xfails(): assert False

        @pytest.mark.xfail(strict=True)
        def test_xpasses(): pass

        def test_unknown_fixture(nothing): pass

        @pytest.fixture
        def bad_end(rank):
            yield
            assert rank != 1

        def test_teardown(bad_end): pass

        def test_teardown_before_the_others_pass(bad_end, rank): time.sleep(1000 * (rank == 0))

        def test_replaced_getpid(monkeypatch): monkeypatch.setattr(os, "getpid", lambda: 1)

        def test_capture(capfd, rank):
            print(rank)
            assert capfd.readouterr().out == f"{rank}\\n"
    """)
    run = project.run("--nproc", "3")
    assert run.outcomes() == {
        "TestClass::test_method": "passed",
        "Case::test_fails": "failed",
        "Case::test_subtest": "failed",
        "Case::test_skips": "skipped",
        "test_xfails": "xfailed",
        "test_xpasses": "failed",
        "test_unknown_fixture": "error",
        "test_teardown": "error",
        "test_teardown_before_the_others_pass": "failed",
        "test_replaced_getpid": "passed",
        "test_capture": "passed",
    }
    assert run.tests["Case::test_fails"].text.startswith("rank 2 failed: AssertionError: '2' == '2'")
    assert run.tests["Case::test_subtest"].text.startswith("rank 1 failed: ")
    assert run.tests["test_teardown"].text.startswith("rank 1 failed: assert 1 != 1")
    assert "fixture 'nothing' not found" in run.tests["test_unknown_fixture"].text.partition("\n")[0]


FIXTURES = """
    def log(text):
        with open("log", "a") as file:
            file.write(f"{text}\\n")

    def logged(scope):
        @pytest.fixture(scope=scope, name=f"of_{scope}")
        def fixture():
            log(f"up {scope}")
            yield
            log(f"down {scope}")
        return fixture

    a, b, c, d = map(logged, ["session", "module", "class", "function"])

    @pytest.mark.ranks(shared=SHARED)
    class TestIt:
        @pytest.mark.parametrize("number", range(3))
        def test_it(self, number, rank, of_session, of_module, of_class, of_function):
            log(f"pid {os.getpid()}")
            assert (number, rank) != FAILING
"""


@pytest.mark.parametrize(
    ("shared", "failing", "arguments", "worlds", "tests"),
    [
        (False, None, (), 3, 3),
        (True, None, (), 1, 3),
        (True, (0, 1), (), 2, 3),
        (True, (1, 1), ("-x",), 1, 2),
    ],
)
def test_how_often_fixtures_run(project, write, shared, failing, arguments, worlds, tests):
    write(FIXTURES.replace("SHARED", str(shared)).replace("FAILING", str(failing)))
    project.run(*arguments)
    lines = Counter((project.folder / "log").read_text().splitlines())
    assert len([line for line in lines if line.startswith("pid")]) == 2 * worlds
    assert lines["up function"] == lines["down function"] == 2 * tests
    for scope in ("class", "module", "session"):
        assert lines[f"up {scope}"] == lines[f"down {scope}"] == 2 * worlds


def test_shared_ranks_and_unmarked_tests_each_keep_their_fixtures(project):
    module = """
        import os, pytest

        @pytest.fixture(scope="module")
        def resource():
            yield
            with open("log", "a") as file:
                file.write(f"{__name__} {os.getenv('RANK')}\\n")

        @pytest.mark.ranks(1, framework=None, shared=True)
        def test_first(resource): pass

        def test_unmarked(resource): pass

        @pytest.mark.ranks(1, framework=None, shared=True)
        def test_last(resource): pass
    """
    project.write("test_a.py", module)
    project.write("test_b.py", module)
    assert project.run().status == 0
    ends = (project.folder / "log").read_text().splitlines()
    assert ends == ["test_a 0", "test_a None", "test_b 0", "test_b None"]


def test_a_kept_fixture_that_fails_after_the_last_test_is_mentioned(project, write):
    write("""
        @pytest.fixture(scope="module")
        def kept():
            yield
            raise KeyError("at the end")

        @pytest.mark.ranks(shared=True)
        def test_first(kept): pass

        def test_stops_the_run(): assert False

        @pytest.mark.ranks(shared=True)
        def test_never(kept): pass
    """)
    assert "did not end well: rank 0 failed: KeyError: 'at the end'" in project.run("-x").output


def test_parameters_that_cannot_be_pickled_or_named_alike(project, write):
    write("""
        import threading, uuid

        @pytest.mark.parametrize("value", [lambda: 1, threading.Lock()])
        def test_unpicklable(value): assert callable(value)

        @pytest.mark.parametrize("number", range(3), ids=lambda number: f"{number}-{uuid.uuid4()}")
        def test_random_ids(number): assert number != 1

        @pytest.mark.parametrize("word", set("abcdefgh"))
        def test_set_order(word): assert word != "c"
    """)
    outcomes = project.run().outcomes()
    failed = sorted(name[:18] for name, outcome in outcomes.items() if outcome != "passed")
    assert (len(outcomes), failed) == (13, ["test_random_ids[1-", "test_set_order[c]", "test_unpicklable[v"])


def test_selecting_and_stopping(project, write):
    write("""
        @pytest.mark.parametrize("number", range(4))
        def test_it(number, rank): assert (number % 2, rank) != (1, 1)
    """)
    assert project.run("-x").outcomes() == {"test_it[0]": "passed", "test_it[1]": "failed"}
    assert project.run("--lf").outcomes() == {"test_it[1]": "failed"}
    assert project.run("-k", "2 or 3").outcomes() == {"test_it[2]": "passed", "test_it[3]": "failed"}
    assert project.run("test_it.py::test_it[3]").outcomes() == {"test_it[3]": "failed"}


def test_files_with_one_name_outside_the_root(project):
    for name, outcome in (("a", False), ("b", True)):
        project.write(f"{name}/test_it.py", f"{HEADER}def test_it(): assert {outcome}")
    project.write("root/pytest.ini", "[pytest]")
    assert (
        "1 failed, 1 passed"
        in project.run("-c", "root/pytest.ini", "--import-mode=importlib", "a", "b").output
    )


def test_plugins_and_hooks_cannot_hide_a_failure(project, write):
    hooks = """
        import os, pytest

        def pytest_sessionstart():
            if "DISTREPRO_RANK_SIDE" not in os.environ:
                os.mkdir("once")

        def pytest_collection_modifyitems(config, items):
            for item in items * (not config.getoption("-m")):
                item.add_marker("skip")

        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_makereport():
            report = yield
            report.outcome = "rerun" if report.failed else report.outcome
            return report
    """
    project.write("conftest.py", (project.folder / "conftest.py").read_text() + textwrap.dedent(hooks))
    write("def test_it(rank): assert rank == 0")
    assert project.run("-m", "ranks").outcomes() == {"test_it": "failed"}


TALKATIVE = """
    import logging, sys, warnings

    def test_it(rank, record_property, shared_tmp_path):
        print("said", rank)
        print("moaned", rank, file=sys.stderr, end="")
        logging.warning("logged %s", rank)
        warnings.warn(f"warned {rank}", DeprecationWarning)
        record_property(f"of{rank}", rank)
        time.sleep(0.2 * rank)
        (shared_tmp_path / str(rank)).touch()
        while not (shared_tmp_path / "0").exists():
            time.sleep(0.01)
        assert rank == 0
"""


@pytest.mark.parametrize(
    "arguments", [(), ("-n", "1"), ("--ranks-start=spawn",)], ids=["alone", "xdist", "spawn"]
)
def test_output_logs_and_warnings_come_by_rank(project, write, arguments):
    write(TALKATIVE)
    run = project.run("--junitxml=junit.xml", "-ojunit_logging=all", "--durations=1", *arguments)
    sections = run.tests["test_it"].sections
    for rank in range(2):
        assert sections[f"Captured stdout rank {rank}"] == f"said {rank}\n"
        assert sections[f"Captured stderr rank {rank}"] == f"moaned {rank}"
        assert sections[f"Captured log call rank {rank}"].endswith(f"logged {rank}")
        assert f"DeprecationWarning: [rank {rank}] warned {rank}" in run.output
    assert "s call     test_it.py::test_it" in run.output
    (case,) = ElementTree.parse(project.folder / "junit.xml").iter("testcase")
    assert case.find("failure").get("message").startswith("rank 1 failed: assert 1 == 0")
    assert float(case.get("time")) >= 0.2
    assert "said 1" in case.find("system-out").text
    assert [each.get("name") for each in case.iter("property")] == ["of0", "of1"]


def test_uncaptured_output_is_labelled(project, write):
    write(TALKATIVE)
    output = project.run("-s").output
    for line in ("[rank 0] said 0\n", "[rank 1] said 1\n", "[rank 1] moaned 1\n"):
        assert line in output


@pytest.mark.parametrize(
    "arguments", [(), ("-n", "1"), ("--ranks-start=spawn",)], ids=["alone", "xdist", "spawn"]
)
def test_coverage_counts_what_the_ranks_ran(project, write, arguments):
    project.write(
        "library.py", "def act(rank):\n if rank == 0:\n  return 0\n if rank == 1:\n  return 1\n return 2"
    )
    write("""
        import pathlib, time, library

        def test_it(rank, request):
            # Rank 0 would be killed, and its lines lost, if the failure came long before its teardown.
            sign = pathlib.Path("rank-0-is-in-teardown")
            if rank == 0:
                request.addfinalizer(sign.touch)
            while rank and not sign.exists():
                time.sleep(0.01)
            assert library.act(rank) == 0
    """)
    project.run("--cov=library", "--cov-report=json", *arguments)
    measured = json.loads((project.folder / "coverage.json").read_text())["files"]["library.py"]
    assert measured["missing_lines"] == [6]


def test_pytest_timeout_gives_a_hang_report(project, write):
    write("""
        @pytest.mark.timeout(1)
        def test_marked(rank): time.sleep(1000 * rank)

        def test_by_option(rank): time.sleep(1000 * rank)

        @pytest.mark.timeout(500)
        def test_next(): pass
    """)
    tests = project.run("--timeout=1.5").tests
    assert tests["test_marked"].text.startswith("hang: rank 1 did not finish within 1 s")
    assert tests["test_by_option"].text.startswith("hang: rank 1 did not finish within 1.5 s")
    assert tests["test_next"].outcome == "passed"


# What these messages do to the clock is tested in test_supervision.py, where nothing has to wait for it.
LOG_PAUSES = """
    from distrepro._pytest.supervisor_side.console import Console

    def see(self, world, rank, message, see=Console.see):
        if (name := type(message).__name__) in ("Debugging", "Importing", "WantsLine"):
            with open("pauses", "a") as file:
                print(rank, name, *vars(message).values(), file=file)
        see(self, world, rank, message)

    Console.see = see
"""


@pytest.fixture
def pauses(project):
    project.write("conftest.py", (project.folder / "conftest.py").read_text() + textwrap.dedent(LOG_PAUSES))
    log = project.folder / "pauses"
    return lambda: [line for line, _ in itertools.groupby(log.read_text().splitlines())]


def test_an_import_in_a_test_stops_the_clock(project, write, pauses):
    project.write("late.py", "")
    write("""
        def test_it(rank):
            time.sleep(0.06)  # a rank speaks of its imports at most every 0.05 s
            with open("pauses", "a") as file:
                file.write("importing\\n" * rank)
            if rank:
                import late
    """)
    assert project.run().outcomes() == {"test_it": "passed"}
    assert "1 Importing" in pauses()[pauses().index("importing") :]


def test_breakpoint_stops_the_clock(project, write, pauses):
    write("""
        def test_it(rank):
            answer = 40 + rank
            if rank == 1:
                breakpoint()
    """)
    run = project.run(stdin="p answer + 1\nc\n")
    assert "[rank 1] (Pdb) " in run.output
    assert "[rank 1] 42" in run.output
    assert run.outcomes() == {"test_it": "passed"}
    said = [line for line in pauses() if "Importing" not in line]
    assert said[-5:] == [*["1 Debugging True", "1 WantsLine"] * 2, "1 Debugging False"]


def test_torchs_breakpoint_gives_a_prompt_on_the_rank_that_it_names(project, write, pauses):
    write("""
        from torch.distributed import breakpoint as on_one_rank

        @pytest.mark.ranks(framework="torch")
        def test_it(rank, shared_tmp_path):
            on_one_rank(1)
            assert (shared_tmp_path / "typed").exists()
    """)
    run = project.run(stdin="up\np 41 + rank\n(shared_tmp_path / 'typed').touch()\nc\n")
    assert "[rank 1] 42" in run.output
    assert run.outcomes() == {"test_it": "passed"}
    said = [line for line in pauses() if "Importing" not in line]
    assert said[-9:] == [*["1 Debugging True", "1 WantsLine"] * 4, "1 Debugging False"]


def test_post_mortem_on_the_failing_rank(project, write, pauses):
    write("""
        def test_it(rank):
            time.sleep(1000 * (1 - rank))
            assert rank == 0

        def test_quit(rank): assert rank == 0

        def test_never(): pass
    """)
    run = project.run("--pdb", stdin="p 'seen', rank\nc\nq\n")
    assert "('seen', 1)" in run.output
    assert next(line for line in pauses() if "Importing" not in line) == "1 Debugging True"
    assert run.tests["test_it"].text.startswith("rank 1 failed: assert 1 == 0")
    assert run.outcomes() == {"test_it": "failed", "test_quit": "failed"}
    assert "Quitting debugger" in run.output


def test_without_a_marked_test_it_costs_nothing(project):
    project.write(
        "test_it.py",
        """
        import sys, psutil

        def test_it():
            "@pytest.mark.ranks"
            assert not {"torch", "jax", "rich", "filelock", "distrepro.ranks.supervisor"} & set(sys.modules)
            assert not psutil.Process().children()
        """,
    )
    assert project.run().outcomes() == {"test_it": "passed"}

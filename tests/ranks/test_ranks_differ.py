"""Forked ranks differ from each other as torchrun's do, and see the variables that torchrun's would."""

from collections import Counter

import pytest

pytestmark = pytest.mark.slow

HEADER = """
import os, pytest

with open("imports", "a") as log:
    print("imported", file=log)

pytestmark = pytest.mark.ranks(framework=None)
"""


@pytest.fixture
def run(project):
    """Gives the run, and how many processes beside pytest's own imported the tests."""

    def run(text, *arguments, **options):
        path = project.write("test_it.py", text)
        path.write_text(HEADER + path.read_text())
        finished = project.run(*arguments, **options)
        return finished, len((project.folder / "imports").read_text().split()) - 1

    return run


TELLING = """
    import random

    DRAWN = random.Random().random()

    def test_it(rank):
        with open("told", "a") as file:
            print(rank, hash("text"), DRAWN, file=file)
"""


def told(project):
    return [line.split()[1:] for line in sorted((project.folder / "told").read_text().splitlines())]


def count_distinct(project):
    """How many hash seeds the ranks told of, and how many draws."""
    return [len(set(column)) for column in zip(*told(project), strict=True)]


@pytest.fixture(autouse=True)
def _no_fixed_hash_seed(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_each_rank_has_its_own_hash_seed_and_draws(project, run, start):
    run(TELLING, "--nproc=4", f"--ranks-start={start}")
    assert count_distinct(project) == [4, 4]


@pytest.mark.parametrize("shared", [False, True])
def test_restarted_ranks_differ_from_all_before_them_and_later_tests_need_no_import(project, run, shared):
    finished, imports = run(f"""
        import random
        from distrepro.ranks.worker.current_task import next_restart

        DRAWN = random.Random().random()

        @pytest.mark.ranks(shared={shared})
        @pytest.mark.parametrize("again", range(2))
        def test_it(rank, again):
            with open("told", "a") as file:
                print(rank, hash("text"), DRAWN, file=file)
            for size in (None, 3):
                if (restart := next_restart()).stage == "before":
                    restart.now(size)
    """)
    assert (set(finished.outcomes().values()), len(told(project))) == ({"passed"}, 2 * 7)
    assert (count_distinct(project), imports) == ([7, 7], 7)


def test_adopted_launches_differ_from_each_other_and_from_a_lasting_fixtures(project):
    project.write(
        "test_it.py",
        """
        import pytest, random, torch

        DRAWN = random.Random().random()

        def tell(rank):
            with open("told", "a") as file:
                print(rank, hash("text"), DRAWN, file=file)

        @pytest.fixture(scope="module")
        def saved(): torch.multiprocessing.spawn(tell)

        def test_first(saved): pass

        def test_second(saved):
            torch.multiprocessing.spawn(tell)
            torch.multiprocessing.spawn(tell, nprocs=2)
        """,
    )
    assert "adopted 2 tests" in project.run("--ranks-adopt").output
    assert count_distinct(project) == [4, 4]


def test_a_hash_seed_that_the_user_set_holds(project, run):
    run(TELLING, env={"PYTHONHASHSEED": "5"})
    (first, _), (second, _) = told(project)
    assert first == second


def test_each_rank_of_each_test_reads_a_file_from_where_the_import_left_it(run):
    finished, imports = run("""
        DATA = open(__file__, "rb", buffering=0)
        DATA.read(1)

        @pytest.mark.ranks([2, 4])
        def test_it(): assert DATA.read(6) == b"import"
    """)
    assert (Counter(finished.outcomes().values()), imports) == ({"passed": 2}, 4)


@pytest.mark.parametrize(
    ("reading", "imports"),
    [
        ("{'RANK': os.getenv('RANK')}", 3),
        ("{name: os.environ.get(name) for name in ('LOCAL_RANK', 'WORLD_SIZE')}", 2 + 3),
        ("{'MASTER_PORT': os.getenv('MASTER_PORT')}", 3),
        (
            "{name: text for name, text in dict(os.environ).items() if 'RANK' in name or 'MASTER' in name}",
            2 + 3,
        ),
    ],
    ids=["rank", "size", "port", "copy"],
)
def test_variables_read_at_import_cost_an_import_a_rank_and_not_one_a_test(run, reading, imports):
    finished, counted = run(f"""
        import socket

        SEEN = {reading}

        @pytest.mark.ranks([2, 3])
        @pytest.mark.parametrize("shared", [pytest.param(1, marks=pytest.mark.ranks(shared=True)), 0])
        def test_it(rank, shared):
            assert SEEN and SEEN == {{name: os.environ[name] for name in SEEN}}
            if rank == 0:
                globals()["kept"] = socket.create_server(("127.0.0.1", int(os.environ["MASTER_PORT"])))
    """)
    assert (Counter(finished.outcomes().values()), counted) == ({"passed": 4}, imports)
    assert "fresh interpreters" not in finished.output


def test_a_group_that_an_import_starts_needs_fresh_interpreters(run):
    finished, _ = run("""
        import torch.distributed as dist

        if "RANK" in os.environ:
            dist.init_process_group("gloo")

        @pytest.mark.ranks(3)
        def test_it():
            assert dist.get_world_size() == 3
            dist.barrier()
    """)
    assert finished.outcomes() == {"test_it": "passed"}
    assert "since test_it (line 12) started a process group" in finished.output


@pytest.mark.parametrize("refusal", ["assert False", "raise SystemExit(3)"])
def test_a_conftest_that_insists_on_its_world_size(project, run, refusal):
    with (project.folder / "conftest.py").open("a") as conftest:
        conftest.write(f"import os\nif os.environ.get('WORLD_SIZE', '3') != '3': {refusal}")
    finished, _ = run("def test_it(world_size): assert world_size == 3", "--nproc=3")
    assert finished.outcomes() == {"test_it": "passed"}
    assert "reads WORLD_SIZE at import, and pytest then stopped" in finished.output


@pytest.mark.parametrize("start", ["auto", "spawn"])
def test_a_statically_skipped_test_starts_no_rank(project, run, start):
    finished, imports = run(
        """
        import unittest

        os.register_at_fork(after_in_child=lambda: open("forked", "w").close())

        @pytest.mark.skip(reason="never")
        def test_skip(): pass

        @pytest.mark.skipif(os.name == "posix", reason="not here")
        def test_skipif(): pass

        class Case(unittest.TestCase):
            @unittest.skip("nor this")
            def test_it(self): pass
        """,
        f"--ranks-start={start}",
        "-rs",
    )
    assert set(finished.outcomes().values()) == {"skipped"}
    assert all(reason in finished.output for reason in ("never", "not here", "nor this"))
    assert imports == 0 if start == "spawn" else not (project.folder / "forked").exists()


@pytest.mark.parametrize(
    "condition",
    ["'RANK' not in os.environ", "'RANK' not in dict(os.environ)", "\"'RANK' not in os.environ\""],
)
def test_a_skip_that_holds_only_outside_the_ranks_hides_no_failure(run, condition):
    finished, _ = run(f"""
        @pytest.mark.skipif({condition}, reason="needs ranks")
        def test_it(): assert False
    """)
    assert finished.outcomes() == {"test_it": "failed"}

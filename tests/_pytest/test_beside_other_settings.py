"""A project's own options, warning filters and plugins."""

import textwrap

import pytest

HEADER = "import warnings, pytest\npytestmark = pytest.mark.ranks(framework=None)\n"


@pytest.mark.parametrize(
    ("launcher", "arguments"),
    [((), ("-Werror",)), ((), ("-Werror", "--ranks-start=spawn")), (("-Werror",), ())],
    ids=["pytest's", "spawn", "python's"],
)
def test_warnings_as_errors(project, launcher, arguments):
    # pytest reads a wheel's list of files, which an editable install lacks.
    project.write("distrepro-0.dist-info/METADATA", "Name: distrepro\nVersion: 0")
    project.write("distrepro-0.dist-info/entry_points.txt", "[pytest11]\ndistrepro = distrepro.plugin")
    project.write("distrepro-0.dist-info/RECORD", "distrepro/__init__.py,,")
    project.write("test_it.py", f"{HEADER}def test_quiet(): pass\ndef test_warns(): warnings.warn('so')")
    run = project.run(*arguments, launcher=launcher)
    assert run.outcomes() == {"test_quiet": "passed", "test_warns": "failed"}
    assert run.tests["test_warns"].text.startswith("rank 0 failed: UserWarning: so")
    assert "ResourceWarning" not in run.output


def test_warnings_as_errors_with_torch(project):
    test = "@pytest.mark.ranks([1, 2])\ndef test_it(tmp_path): torch.distributed.barrier()"
    project.write("test_it.py", f"import pytest, torch\n{test}")
    run = project.run("-Werror")
    assert (run.status, len(run.tests)) == (0, 2)


OWN_OPTION = "def pytest_addoption(parser): {}.addoption('--nproc', default='many')\n"


@pytest.mark.parametrize(
    ("where", "owner", "arguments", "theirs", "size"),
    [
        ("conftest.py", "parser", (), "many", 2),
        ("conftest.py", "parser", ("--nproc", "3"), "3", 3),
        ("conftest.py", "parser.getgroup('theirs')", ("--nproc=auto", "-onproc=1"), "auto", 2),
        ("deep/conftest.py", "parser", ("-onproc=1",), "many", 1),
        ("theirs.py", "parser", ("-ptheirs", "--nproc=3"), "3", 3),
    ],
)
def test_a_project_with_an_nproc_of_its_own(project, where, owner, arguments, theirs, size):
    path = project.folder / where
    project.write(where, (path.read_text() if path.exists() else "") + OWN_OPTION.format(owner))
    check = f"assert (pytestconfig.getoption('--nproc'), world_size) == {theirs, size}"
    project.write("deep/test_it.py", f"{HEADER}def test_it(pytestconfig, world_size): {check}")
    assert project.run(*arguments).outcomes() == {"test_it": "passed"}


def test_pytest_dependency(project):
    tests = """
        import pytest
        from pytest_dependency import depends

        ranks, after = pytest.mark.ranks(framework=None), lambda *names: pytest.mark.dependency(depends=names)

        @after()
        def test_unmarked(): pass

        @ranks
        @after("test_unmarked")
        def test_first(): pass

        @ranks
        @after("test_first")
        def test_second(rank): assert rank == 0

        @ranks
        @after("test_second")
        def test_after_a_failure(): pass

        @after("test_first")
        def test_unmarked_after_ranks(): assert False

        @ranks
        def test_asking_as_it_runs(request):
            depends(request, ["test_first"])
            assert False
    """
    project.write("test_it.py", textwrap.dedent(tests))
    assert list(project.run().outcomes().values()) == [*["passed"] * 2, "failed", "skipped", *["failed"] * 2]

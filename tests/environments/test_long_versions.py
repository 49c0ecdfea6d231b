"""Python refuses to read a number of 5,000 digits, and packaging lets that out as a ValueError."""

import pytest

from distrepro.environments.builder import interpreter_for
from distrepro.errors import UserError

LONG = "9" * 5000
LIMIT = "longer than the limit of 100 digits"


@pytest.mark.parametrize(
    "words",
    [
        "--versions {}",
        "--versions >=1.{}",
        "--versions ==1.0+{}",
        "--with torch>={}",
        "--with numpy;python_version<'{}'",
    ],
)
def test_in_an_option(quick, words):
    quick.index.publish_toys("bad")
    outcome = quick.distrepro("matrix", "toy", *words.format(LONG).split())
    assert (outcome.status, LIMIT in outcome.output, len(outcome.output) < 500) == (2, True, True)


@pytest.mark.parametrize(
    "marker", ["os_name ~= 'posix'", "(" * 2000 + "os_name == 'a'" + ")" * 2000], ids=len
)
def test_a_marker_that_cannot_be_evaluated(sandbox, marker):
    sandbox.index.publish_toys("bad")
    with pytest.raises(UserError, match=r"cannot evaluate|is not a requirement"):
        interpreter_for("toy", "1.0", [f"numpy; {marker}"])


@pytest.mark.parametrize("package", ["toy", "torchtitan", "deepspeed"])
def test_in_a_target(sandbox, package):
    sandbox.index.publish(package, "1.0")
    with pytest.raises(UserError, match=LIMIT):
        interpreter_for(package, LONG)


def test_on_an_index_page(quick):
    quick.index.publish_toys("bad")
    quick.index.publish("toy", "1.1", python=f">=3.{LONG}")
    with (quick.index.folder / "toy/index.html").open("a") as page:
        page.write(f'<a href="toy-{LONG}.tar.gz">long</a>')
    outcome = quick.distrepro("matrix", "toy")
    assert outcome.verdicts() == {"1.0": "affected", "1.1": "inconclusive"}
    assert LIMIT in outcome.results[1]["detail"]


@pytest.mark.parametrize("line", ['requires-python = ">=3.{}"', "number = {}"])
def test_in_a_commits_project(quick, line):
    repository = quick.new_repository()
    with (repository.folder / "pyproject.toml").open("a") as project:
        project.write(f'[project]\nname = "toy"\nversion = "9.0.dev0"\n{line.format(LONG)}\n')
    repository.commit("bad")
    (result,) = quick.distrepro("matrix", "toy", "--git", repository.folder).results
    assert (result["verdict"], result["obstacle"]) == ("inconclusive", "build")

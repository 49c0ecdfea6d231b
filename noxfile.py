"""The project's tasks. Environments for the frameworks are built by distrepro itself."""

import datetime
import os
import re
from collections.abc import Collection
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.sessions = ["lint", "tests"]
nox.options.reuse_venv = "yes"

PROJECT = nox.project.load_toml("pyproject.toml")
LOCK = Path("constraints.txt")
IN_PARALLEL = ["-n", "auto", "--maxprocesses", "8", "--dist", "loadgroup"]
SLOW = "releases or slow"
SWEEPS = [
    "tests/cases/code/test_exported_cases.py",
    "tests/cases/test_settings.py",
    "tests/ranks/test_mocks.py",
]
OF_TORCH = ["filelock", "jinja2", "markupsafe", "numpy", "typing-extensions"]
# Those of the runner's tests whose ranks use torch.
RUNNER_TESTS = [
    "tests/_pytest/adoption/test_harness_features.py::test_a_sample_of_the_suite_in_torchs_wheel",
    "tests/ranks/cluster/test_torchrun.py",
    "tests/ranks/test_collective_check.py",
    "tests/ranks/test_faults.py",
    "tests/ranks/test_mocks.py::test_the_collective_check",
    "tests/ranks/test_race_check.py",
    "tests/ranks/test_sound_tests.py",
    "tests/invariants/test_on_ranks.py",
    "tests/vetting/test_plain_torch.py",
    "tests/vetting/test_sandbox.py",
    "-k",
    "not (test_faults.py and jax)",
]
# Between them, these use every dependency.
QUICK_TESTS = [
    "tests/_pytest/test_beside_other_settings.py",
    "tests/_pytest/test_still_pytest.py",
    "tests/audit",
    "tests/cli/test_case_commands.py",
    "tests/configurations",
    "tests/environments/test_cpu_torch.py",
    "tests/environments/test_environments.py",
    "tests/environments/test_index.py",
    "tests/environments/test_overrides.py",
    "tests/reports/test_markdown.py",
    "tests/reports/test_terminal.py",
]


def install(
    session: nox.Session, *requirements: str, newest: bool = False, unlocked: Collection[str] = ()
) -> None:
    """The versions are the lock's, unless the `newest` are wanted or a name is `unlocked`."""
    # The tests start hundreds of Pythons, and each would compile what it imports again.
    session.env["PYTHONDONTWRITEBYTECODE"] = None
    # pip, unlike uv, follows the user's index and find-links settings, and so finds their CPU torch.
    variables = {} if newest else constraints(session, unlocked)
    session.install("--no-compile", "--editable", ".", *requirements, env=variables)


def constraints(session: nox.Session, unlocked: Collection[str]) -> dict[str, str]:
    """As variables, since pip's own option would not reach the environments in which it builds."""
    lines = [line for line in LOCK.read_text().splitlines() if line.partition("==")[0] not in unlocked]
    path = Path(session.virtualenv.location, LOCK.name).absolute()
    path.write_text("\n".join(lines))
    names = ("PIP_CONSTRAINT", "PIP_BUILD_CONSTRAINT")
    return {name: f"{os.environ.get(name, '')} {path.as_uri()}".strip() for name in names}


def group(*names: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(PROJECT, *names)


def minimum(requirement: str) -> str:
    if not (found := re.fullmatch(r"([\w.-]+)>=([\d.]+)", requirement)):
        raise ValueError(f"pyproject.toml should give {requirement!r} as name>=version")
    return f"{found[1]}=={found[2]}"


@nox.session
def repro(session: nox.Session) -> None:
    """Run each case on its last affected release and on the next: nox -s repro [-- CASE...]"""
    install(session)
    session.run("python", "tools/dated.py", "distrepro", "repro", *session.posargs)


@nox.session
def nightly(session: nox.Session) -> None:
    """Run the cases on the frameworks' mains and new releases, and say what changed."""
    install(session, newest=True)
    session.run("distrepro", "nightly", *session.posargs)


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests that are not slow, or those that the arguments name."""
    install(session, *group("tests"))
    session.run("pytest", *(session.posargs or [*IN_PARALLEL, "-m", f"not ({SLOW})"]))


@nox.session
def slow(session: nox.Session) -> None:
    """Run the tests that install real releases, or take long."""
    install(session, *group("tests"))
    session.run("pytest", "-m", SLOW, *(session.posargs or IN_PARALLEL))


@nox.session
def sweeps(session: nox.Session) -> None:
    """Run in full the checks of which the other sessions try only a sample."""
    install(session, *group("tests"))
    session.run("pytest", *(session.posargs or [*IN_PARALLEL, *SWEEPS]), env={"DISTREPRO_TEST_SWEEPS": "1"})


@nox.session
def unit(session: nox.Session) -> None:
    """Run the tests that need no ranks, environments or browser."""
    install(session, *group("tests"))
    session.run("pytest", "-m", "unit", *(session.posargs or IN_PARALLEL))


@nox.session
def minimums(session: nox.Session) -> None:
    """Run the quicker tests on the lowest versions that pyproject.toml allows."""
    declared = [*PROJECT["project"]["dependencies"], *PROJECT["project"]["optional-dependencies"]["xdist"]]
    pins = [minimum(requirement) for requirement in declared]
    install(session, *pins, *group("tests"), unlocked=[pin.partition("==")[0] for pin in pins])
    session.run("pytest", *(session.posargs or [*IN_PARALLEL, *QUICK_TESTS]))


# Not reused, or the newest would stay what it once was.
@nox.session(
    venv_backend="micromamba|mamba|conda",
    venv_params=["--override-channels", "--channel=conda-forge"],
    reuse_venv=False,
)
# The newest torch is not built for every Python, and the solver would take an older one without a word.
@nox.parametrize(
    "python,torch", [("3.11", "pytorch-cpu=2.6"), ("3.13", "pytorch-cpu>=2.14")], ids=["2.6", "newest"]
)
def torches(session: nox.Session, torch: str) -> None:
    """Run the runner's and vet's tests on conda-forge's CPU builds of torch 2.6 and the newest."""
    session.conda_install("--override-channels", torch, "numpy", channel="conda-forge", auto_offline=False)
    others = [each for each in group("tests") if not each.startswith("torch=")]
    # conda has chosen torch's own dependencies, and pip must leave them.
    install(session, *others, newest=">" in torch, unlocked=OF_TORCH)
    session.run("python", "-c", "import torch; print('torch', torch.__version__)")
    session.run("pytest", *(session.posargs or [*IN_PARALLEL, *RUNNER_TESTS]))


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on everything, strict mypy on the source, the layers, and the generated files."""
    install(session, *group("lint"))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports", "--no-cache", "--no-logo")
    session.run("python", "docs/generate.py", "--check")


@nox.session
def bench(session: nox.Session) -> None:
    """Measure the runner, its checks, the matrix, audit and the hunts: nox -s bench [-- PART...]"""
    install(session, *group("bench"))
    session.run("python", "tools/dated.py", "python", "-m", "benchmarks", *session.posargs)


@nox.session
def lock(session: nox.Session) -> None:
    """Move the tested dependencies to those of yesterday, or of a day: nox -s lock [-- YYYY-MM-DD]"""
    yesterday = datetime.datetime.now(datetime.UTC).date() - datetime.timedelta(days=1)
    day = datetime.date.fromisoformat(session.posargs[0]) if session.posargs else yesterday
    wanted = [*PROJECT["project"]["dependencies"], *PROJECT["build-system"]["requires"], "wheel"]
    wanted += group(*PROJECT["dependency-groups"])
    given = Path(session.create_tmp(), "requirements.in")
    given.write_text("\n".join(wanted))
    oldest = PROJECT["project"]["requires-python"].removeprefix(">=")
    options = ["--universal", f"--python-version={oldest}", f"--exclude-newer={day}T23:59:59Z"]
    # pyproject.toml pins torch, and leaves its build to the user.
    options += ["--no-emit-package=torch", "--no-header", "--no-annotate"]
    session.install("uv")
    pins = session.run("uv", "pip", "compile", str(given), *options, silent=True, stderr=None)
    LOCK.write_text(f"# The dependencies as of {day}. `nox -s lock` writes this file.\n{pins}")

"""The project's tasks. Environments for the frameworks are built by distrepro itself."""

import re

import nox

nox.needs_version = ">=2025.2.9"
nox.options.sessions = ["lint", "tests"]
nox.options.reuse_venv = "yes"

PROJECT = nox.project.load_toml("pyproject.toml")
IN_PARALLEL = ["-n", "auto", "--maxprocesses", "8", "--dist", "loadgroup"]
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
    "-k",
    "not (test_faults.py and jax)",
]
# Between them, these use every dependency.
QUICK_TESTS = [
    "tests/_pytest/test_beside_other_settings.py",
    "tests/_pytest/test_still_pytest.py",
    "tests/audit",
    "tests/cli/test_case_commands.py",
    "tests/environments/test_cpu_torch.py",
    "tests/environments/test_environments.py",
    "tests/environments/test_overrides.py",
    "tests/reports/test_markdown.py",
    "tests/reports/test_terminal.py",
]


def install(session: nox.Session, *requirements: str) -> None:
    # The tests start hundreds of Pythons, and each would compile our source again.
    session.env["PYTHONDONTWRITEBYTECODE"] = None
    # pip, unlike uv, follows the user's index and find-links settings, and so finds their CPU torch.
    session.install("--no-compile", "--editable", ".", *requirements)
    session.run_install("python", "tools/compile_installed.py")


def group(name: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(PROJECT, name)


def minimum(requirement: str) -> str:
    if not (found := re.fullmatch(r"([\w.-]+)>=([\d.]+)", requirement)):
        raise ValueError(f"pyproject.toml should give {requirement!r} as name>=version")
    return f"{found[1]}=={found[2]}"


@nox.session
def repro(session: nox.Session) -> None:
    """Run each case on its last affected release and on the next: nox -s repro [-- CASE...]"""
    install(session)
    session.run("distrepro", "repro", *session.posargs)


@nox.session
def nightly(session: nox.Session) -> None:
    """Run the cases on the frameworks' mains and new releases, and say what changed."""
    install(session)
    session.run("distrepro", "nightly", *session.posargs)


@nox.session
def tests(session: nox.Session) -> None:
    """Run the test suite."""
    install(session, *group("tests"))
    session.run("pytest", *(session.posargs or IN_PARALLEL))


@nox.session
def minimums(session: nox.Session) -> None:
    """Run the quicker tests on the lowest versions that pyproject.toml allows."""
    declared = [*PROJECT["project"]["dependencies"], *PROJECT["project"]["optional-dependencies"]["xdist"]]
    install(session, *map(minimum, declared), *group("tests"))
    # With -m, since an old pytest finds the tests' helpers only if the checkout is on the path.
    session.run("python", "-m", "pytest", *(session.posargs or [*IN_PARALLEL, *QUICK_TESTS]))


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
    """Run the runner's tests on conda-forge's CPU builds of torch 2.6 and the newest."""
    session.conda_install("--override-channels", torch, "numpy", channel="conda-forge", auto_offline=False)
    install(session, *(each for each in group("tests") if not each.startswith("torch=")))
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
    session.run("python", "-m", "benchmarks", *session.posargs)

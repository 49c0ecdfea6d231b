"""The project's tasks. Environments for the frameworks are built by distrepro itself."""

import nox

nox.needs_version = ">=2025.2.9"
nox.options.sessions = ["lint", "tests"]
nox.options.reuse_venv = "yes"

PROJECT = nox.project.load_toml("pyproject.toml")


def install(session: nox.Session, *groups: str) -> None:
    # pip, unlike uv, follows the user's index and find-links settings, and so finds their CPU torch.
    session.install("--editable", ".", *nox.project.dependency_groups(PROJECT, *groups))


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
    install(session, "tests")
    session.run("pytest", *(session.posargs or ["-n", "auto", "--maxprocesses", "8", "--dist", "loadgroup"]))


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on everything, strict mypy on the source, the layers, and the generated files."""
    install(session, "lint")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports", "--no-cache", "--no-logo")
    session.run("python", "docs/generate.py", "--check")


@nox.session
def bench(session: nox.Session) -> None:
    """Measure the runner, the matrix and audit: nox -s bench [-- PART...]"""
    install(session, "bench")
    session.run("python", "-m", "benchmarks", *session.posargs)

import gc
import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings
from tools.dated import date_environments

from distrepro.vetting.sandbox.confinement import NoSandbox, confined

from .support.configuration_files import read  # noqa: F401
from .support.made_up_results import command, history, own_catalog, report, result  # noqa: F401
from .support.sandbox import quick, sandbox  # noqa: F401
from .support.toy_cases import toy, write_case  # noqa: F401
from .support.waiting import wait_for  # noqa: F401

pytest_plugins = ["tests.support.unit_tests"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# These tests hold runs against what gloo says and what was recorded on it, and must not wait for a lease.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
# torch's idle threads would spin, and take a core from the other tests.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# A shell's background job ignores SIGINT, and so would every process that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

SAMPLES = Path(__file__).parent / "support" / "samples"
# Each is imported by both pytest and its zygote, so a run that does not name it goes without.
SLOW_PLUGINS = {"hypothesispytest": None, "pytest_cov": "--cov", "xdist": "-n", "xdist.looponfail": "-n"}
REPORT_LOG = """
import atexit, gc, json, os

atexit.register(gc.freeze)  # or Python's last collection would spend half a second on torch's objects

def pytest_runtest_logreport(report):
    if "PYTEST_XDIST_WORKER" not in os.environ:
        outcome = "xfailed" if hasattr(report, "wasxfail") else report.outcome
        entry = [report.nodeid, report.when, outcome, str(report.longrepr or ""), report.sections]
        with open(os.path.join(os.path.dirname(__file__), "reports.jsonl"), "a") as file:
            print(json.dumps(entry), file=file)
"""


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the imports make is never garbage, and searching it again and again slows the tests."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("releases"):
        date_environments()


@dataclass
class Reported:
    outcome: str = "passed"
    text: str = ""
    sections: dict | None = None


@dataclass
class Run:
    status: int
    output: str
    tests: dict

    def outcomes(self):
        return {name: test.outcome for name, test in self.tests.items()}


class Project:
    """A user's folder of tests, in which pytest runs as a process of its own."""

    def __init__(self, folder):
        self.folder = folder
        self.write("pytest.ini", "[pytest]\n")
        self.write("logged_reports.py", REPORT_LOG)
        self.write("conftest.py", 'pytest_plugins = ["logged_reports"]\n')

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def copy_sample(self, name):
        shutil.copy(SAMPLES / f"{name}.py", self.folder / f"test_{name}.py")

    def pytest_arguments(self, *arguments):
        unused = [
            name for name, flag in SLOW_PLUGINS.items() if not any(flag and flag in a for a in arguments)
        ]
        return ["-m", "pytest", *(f"-pno:{name}" for name in unused), *arguments]

    def start(self, *arguments, launcher=(), env=None, **options):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        temporary = self.folder / ".tmp"
        temporary.mkdir(exist_ok=True)
        return subprocess.Popen(
            [sys.executable, *launcher, *self.pytest_arguments(*arguments)],
            cwd=self.folder,
            env={**inherited, "COLUMNS": "200", "PYTEST_DEBUG_TEMPROOT": str(temporary), **(env or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **options,
        )

    def run(self, *arguments, stdin="", **options):
        (self.folder / "reports.jsonl").unlink(missing_ok=True)
        return self.finish(self.start(*arguments, **options), stdin)

    def finish(self, process, stdin=""):
        try:
            output = process.communicate(stdin, timeout=900)[0]
        finally:
            process.kill()
        print(output[-20_000:])
        tests, log = {}, self.folder / "reports.jsonl"
        for line in log.read_text().splitlines() if log.exists() else ():
            nodeid, when, outcome, text, sections = json.loads(line)
            test = tests.setdefault(nodeid.partition("::")[2], Reported())
            test.sections = dict(sections)
            if outcome != "passed":
                test.outcome, test.text = "error" if outcome == "failed" and when != "call" else outcome, text
        return Run(process.returncode, output, tests)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="session")
def new_project(tmp_path_factory):
    return lambda: Project(tmp_path_factory.mktemp("project"))


@pytest.fixture(scope="session")
def namespaces(real_ranks):
    """For a test that runs `vet`."""
    try:
        confined(lambda views: None, network=False, written=[])
    except NoSandbox as reason:
        pytest.skip(f"this machine allows no sandbox: {reason}")

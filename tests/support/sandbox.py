"""A package index, git repositories and cases for a toy package, all in a temporary folder."""

import json
import os
import subprocess
import sys
import sysconfig
import textwrap
import zipfile
from dataclasses import dataclass

import pytest
from click.testing import CliRunner

from distrepro.cases.script import Script
from distrepro.cli import main
from distrepro.matrix import scheduler
from distrepro.ranks.cluster import gpus
from distrepro.results.model import Obstacle, Result

SOURCES = {
    "good": "def total(values):\n    return sum(values)\n",
    "bad": "def total(values):\n    return sum(values[:2])\n",
    "gone": "",
    "broken": "raise ImportError('half a refactoring')\n",
}
CASE_FILE = '''
"""The total leaves out all but two values."""

import toy
import torch
import torch.distributed

from distrepro.cases import Case

CASE = Case(
    id="toy-1",
    package="toy",
    title="The total is short",
    kind="silent",
    when="There are more than two values.",
    harm="The rest are lost.",
    symptom=r"the total is 3, not 7",
    component=["toy:total"],
)


def control():
    assert toy.total([1, 2]) == 3, "two values are added wrongly"


def trigger(rank):
    values = torch.tensor([1, 2, 4]) * (rank == 0)
    torch.distributed.all_reduce(values)
    assert (total := toy.total(values.tolist())) == 7, f"the total is {total}, not 7"
'''
# Needs nothing from an index.
BACKEND = """
import pathlib, zipfile

def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    name = "toy-9.0.dev0-py3-none-any.whl"
    with zipfile.ZipFile(pathlib.Path(wheel_directory, name), "w") as wheel:
        wheel.write("toy.py")
        metadata = "Metadata-Version: 2.1\\nName: toy\\nVersion: 9.0.dev0\\n"
        wheel.writestr("toy-9.0.dev0.dist-info/METADATA", metadata)
        wheel.writestr("toy-9.0.dev0.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n")
        wheel.writestr("toy-9.0.dev0.dist-info/RECORD", "")
    return name
"""
PROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'


class LocalIndex:
    def __init__(self, folder):
        self.folder, self.url = folder, folder.as_uri()

    def publish(self, name, version, source="", *, requires=(), python="", date="2025-01-01", **more):
        page = self.folder / name / "index.html"
        page.parent.mkdir(parents=True, exist_ok=True)
        path = page.with_name(f"{name}-{version}-py3-none-any.whl")
        metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        metadata += [f"Requires-Dist: {requirement}" for requirement in requires]
        with zipfile.ZipFile(path, "w") as wheel:
            for file, text in more.get("files", {f"{name}.py": SOURCES.get(source, source)}).items():
                wheel.writestr(file, text)
            wheel.writestr(f"{name}-{version}.dist-info/METADATA", "\n".join(metadata) + "\n")
            wheel.writestr(f"{name}-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{name}-{version}.dist-info/RECORD", "")
        facts = f'data-upload-time="{date}T12:00:00Z"' + (" data-yanked" if more.get("yanked") else "")
        facts += f' data-requires-python="{python}"' if python else ""
        with page.open("a") as file:
            file.write(f'<a href="{path.name}" {facts}>{path.name}</a>\n')
        return path

    def publish_torch(self, version):
        """A few bytes that lead to the real torch of these tests, so that ranks are real and builds quick."""
        self.publish("torch", version, files={"real-torch.pth": sysconfig.get_path("purelib")})

    def publish_toys(self, *states):
        for minor, state in enumerate(states):
            self.publish("toy", f"1.{minor}", state)


class GitRepository:
    def __init__(self, folder):
        self.folder, self._count = folder, 0
        folder.mkdir()
        self.git("init", "--quiet", "--initial-branch=main")
        (folder / "backend.py").write_text(BACKEND)
        (folder / "pyproject.toml").write_text(PROJECT)

    def git(self, *arguments):
        author = ["-c", "user.name=tests", "-c", "user.email=tests@example.invalid"]
        command = ["git", *author, "-C", str(self.folder), *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    def commit(self, state, subject=None):
        self._count += 1
        (self.folder / "toy.py").write_text(SOURCES.get(state, state))
        self.git("add", ".")
        self.git("commit", "--quiet", "--allow-empty", "-m", subject or f"Change {self._count}")
        return self.git("rev-parse", "HEAD")

    def merge(self, branch):
        self.git("merge", "--quiet", "--no-ff", "--no-edit", branch)
        return self.git("rev-parse", "HEAD")


@dataclass
class Outcome:
    status: int
    output: str
    document: dict

    @property
    def results(self):
        return self.document["results"]

    def verdicts(self):
        return {result.get("commit", result["version"]): result["verdict"] for result in self.results}


class Sandbox:
    def __init__(self, folder):
        self.folder, self.cache = folder, folder / "cache"
        self.index = self.new_index("index")
        self.index.publish_torch("2.13.0")
        self.index.publish("numpy", "2.0", files={})
        self.case = self.write("cases/toy_1.py", CASE_FILE)
        self.recorded = folder / "recorded"
        self.runs = []  # of the quick runner: (case, version)

    def new_index(self, name):
        return LocalIndex(self.folder / name)

    def new_repository(self):
        return GitRepository(self.folder / "toy repository")

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def distrepro(self, *arguments):
        """An exception that would reach the user as a traceback fails the test."""
        output = self.folder / "output.json"
        output.unlink(missing_ok=True)
        words = [str(word) for word in arguments]
        words += [] if "--json" in words else ["--json", str(output)]
        result = CliRunner().invoke(main, words, catch_exceptions=False)
        print(result.output)
        return Outcome(
            result.exit_code, result.output, json.loads(output.read_text()) if output.exists() else {}
        )

    def start(self, *arguments):
        command = [sys.executable, "-m", "distrepro", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(command, text=True, start_new_session=True, **pipes)

    def record(self, *arguments):
        return self.distrepro("matrix", "toy", "--record", "--recorded", self.recorded, *arguments)


@pytest.fixture
def sandbox(tmp_path, monkeypatch):
    """Nothing outside the folder can be reached from it. Its ranks are real."""
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_", "GIT_"))]:
        monkeypatch.delenv(name)
    made = Sandbox(tmp_path)
    variables = {
        "DISTREPRO_CACHE_DIR": made.cache,
        "DISTREPRO_CASES": made.case.parent,
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_INDEX_URL": made.index.url,
        "UV_NO_CONFIG": 1,
        "UV_CACHE_DIR": tmp_path / "uv",
        "GIT_CONFIG_GLOBAL": os.devnull,
        "CUDA_VISIBLE_DEVICES": "",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.chdir(tmp_path)
    return made


PROBE = """
import importlib.metadata
try:
    import toy
    print("not-affected" if toy.total([1, 2, 4]) == 7 else "affected")
except ImportError:
    print("inconclusive")
print(importlib.metadata.version("toy"))
print(next((each.version for each in importlib.metadata.distributions(name="torch")), "none"))
"""


@pytest.fixture
def quick(sandbox, monkeypatch):
    """Real environments, but one plain process in the place of ranks, which would each import torch."""

    class QuickRunner(scheduler.CaseRunner):
        def run(self, case, interpreter, **options):
            if isinstance(case, Script):
                return super().run(case, interpreter, **options)
            command = [interpreter.python, "-c", f"import sys; sys.path[:0] = {interpreter.paths!r}{PROBE}"]
            verdict, version, torch = subprocess.check_output(command, text=True).split()
            sandbox.runs.append((case.id, version))
            size = self._options.world_size
            backend = gpus.backend_for(interpreter.python, self._options.backend, size)
            return Result(
                *(case.id, "toy", version, size, verdict, "none", "seen"),
                obstacle=Obstacle.IMPORT if verdict == "inconclusive" else Obstacle.NONE,
                digest=case.digest,
                environment={"backend": backend, **({} if torch == "none" else {"torch": torch})},
            )

    monkeypatch.setattr(scheduler, "CaseRunner", QuickRunner)
    return sandbox

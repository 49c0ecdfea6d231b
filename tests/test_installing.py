"""Installed outside the checkout, distrepro gives the checkout's verdicts."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tools.releases import interpreter_for

pytestmark = [pytest.mark.releases, pytest.mark.xdist_group("installing")]

ROOT = Path(__file__).parents[1]
SOURCES = ("harness", "fixtures", "hunts", "repros")


def run(*command, cwd):
    subprocess.run(list(map(str, command)), cwd=cwd, check=True)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for name in SOURCES:
        shutil.copytree(
            ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    run("git", "init", "-q", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run(
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        "commit",
        "-qm",
        "All",
        cwd=folder,
    )
    return folder


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", folder, cwd=folder)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_check_from_an_installation(repository, environment, tmp_path, monkeypatch, source):
    pip, distrepro = environment / "bin/pip", environment / "bin/distrepro"
    monkeypatch.delenv("PYTHONPATH", raising=False)
    for name in ("PIP_CONSTRAINT", "PIP_BUILD_CONSTRAINT"):
        monkeypatch.setenv(name, (ROOT / "constraints.txt").as_uri())
    run(pip, "uninstall", "-qy", "distrepro", cwd=tmp_path)
    if source == "wheel":
        run(pip, "wheel", "-q", "--no-deps", repository, cwd=tmp_path)
    wanted = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{repository.as_uri()}"
    run(pip, "install", "-q", "--no-compile", wanted, cwd=tmp_path)

    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*.*") if "__pycache__" not in path.parts}

    (installed,) = environment.glob("lib/*/site-packages/distrepro")
    assert files(installed) == files(repository / "harness/distrepro")

    release = interpreter_for("deepspeed", "0.19.6")
    monkeypatch.setenv("PYTHONPATH", ":".join(release.paths))
    cases = ["--case=deepspeed-8298", "--case=deepspeed-8312"]
    checked = subprocess.run(
        [distrepro, "check", "--python", release.python, *cases, "--json=out"], cwd=tmp_path
    )
    found = json.loads((tmp_path / "out").read_text())["results"]
    assert [(each["verdict"], each["fix"]) for each in found] == [
        ("not-affected", "holds"),
        ("affected", "holds"),
    ]
    assert checked.returncode == 1

import errno
import os
import subprocess
import sys
from importlib.util import cache_from_source
from pathlib import Path

import pytest

from distrepro.environments import bytecode, compiler, pruning
from distrepro.environments.builder import interpreter_for
from distrepro.environments.cache import Cache
from distrepro.errors import UserError

SHARED = "def total():\n    return lambda: 7\n"


def compiled(source):
    return Path(cache_from_source(source))


@pytest.fixture
def releases(sandbox):
    """Two that have one file in common, with the folder of each one's package."""
    for version in ("1.0", "1.1"):
        files = {"toy/__init__.py": f"from toy.shared import total\nV = {version}", "toy/shared.py": SHARED}
        sandbox.index.publish("toy", version, files=files)
    interpreters = [interpreter_for("toy", version) for version in ("1.0", "1.1")]
    return [(each, Path(each.paths[0], "toy")) for each in interpreters]


@pytest.fixture
def compile_files(sandbox):
    """Gives those that were compiled."""

    def compile_files(files):
        paths = {name: sandbox.write(f"layer/{name}", text) for name, text in files.items()}
        bytecode.compile_packages(Cache(), sys.executable, sandbox.folder / "layer")
        return [name for name, path in paths.items() if compiled(path).exists()]

    return compile_files


def test_every_kind_of_layer_is_compiled(sandbox):
    sandbox.index.publish("numpy", "2.1", "IN = 'torch'")
    sandbox.index.publish("helper", "1.0", "IN = 'dependencies'")
    sandbox.index.publish("toy", "1.0", "IN = 'release'", requires=["helper"])
    interpreter_for("toy", "1.0")
    for kind, module in (("torch", "numpy"), ("dependencies", "helper"), ("release", "toy")):
        assert list(sandbox.cache.glob(f"{kind}/**/__pycache__/{module}.*.pyc"))


def test_a_file_in_two_releases_is_compiled_once_and_runs_as_each_ones_own(releases, evaluate):
    (_, old), (_, new) = releases
    assert compiled(old / "shared.py").samefile(compiled(new / "shared.py"))
    for (interpreter, folder), version in zip(releases, ("1.0", "1.1"), strict=True):
        # A verdict depends on whose file a traceback names.
        seen = evaluate(interpreter, "toy.V, toy.total().__code__.co_filename")
        assert seen == f"{version} {folder / 'shared.py'}"


def test_an_import_finds_the_bytecode_of_shared_and_changed_files(releases):
    interpreter, folder = releases[1]
    command = [interpreter.python, "-v", "-c", "import toy"]
    said = subprocess.run(command, cwd=folder.parent, capture_output=True, text=True, check=True).stderr
    for name in ("shared.py", "__init__.py"):
        assert f"code object from '{compiled(folder / name)}'" in said


def test_an_edit_in_one_release_is_seen_there_alone(releases, evaluate, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    (edited, folder), (other, _) = releases
    (folder / "shared.py").write_text(SHARED.replace("7", "8"))
    assert [evaluate(each, "toy.total()()") for each in (edited, other, edited)] == ["8", "7", "8"]


def test_optimised_bytecode_is_not_taken_for_the_usual(sandbox, monkeypatch, evaluate):
    for version in ("1.0", "1.1"):
        sandbox.index.publish("toy", version, "ASSERTS = __debug__")
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONOPTIMIZE", "1")
        interpreter_for("toy", "1.0")
    assert evaluate(interpreter_for("toy", "1.1"), "toy.ASSERTS") == "True"


def test_only_tests_and_transformers_models_are_left_out(compile_files):
    wanted = ["torch/testing/a.py", "toy/contests/a.py", "toy/models/bert/a.py", "transformers/models/a.py"]
    wanted += ["transformers/models/auto/a.py"]
    others = ["tests/a.py", "scipy/fft/tests/deep/a.py", "transformers/models/autoformer/a.py"]
    assert compile_files(dict.fromkeys([*wanted, *others], "")) == wanted


def test_a_file_that_is_not_python_stops_no_other(compile_files, monkeypatch):
    monkeypatch.setenv("PYTHONWARNINGS", "error")
    files = {"a.py": "print 'old'", "b.py": "\0", "c.py": "x = 1 is 1", "json.py": "raise SystemExit(1)"}
    assert compile_files(files) == ["c.py", "json.py"]


def test_every_file_is_compiled_when_they_are_shared_out(compile_files, monkeypatch):
    monkeypatch.setattr(bytecode, "cores", lambda: 3)
    files = {f"m{number}.py": f"x = {number % 50}" for number in range(301)}
    assert compile_files(files) == list(files)


def test_a_second_time_compiles_only_what_has_changed(sandbox, compile_files):
    def inodes():
        return [compiled(sandbox.folder / "layer" / name).stat().st_ino for name in ("a.py", "b.py")]

    compile_files({"a.py": "x = 1", "b.py": "x = 2"})
    before = inodes()
    compile_files({"a.py": "x = 1", "b.py": "x = 3"})
    assert [old == new for old, new in zip(before, inodes(), strict=True)] == [True, False]


def test_bytecode_that_cannot_be_written_fails_the_build(compile_files):
    with pytest.raises(UserError, match=r"^cannot byte-compile .*a\.py: File exists$"):
        compile_files({"a.py": "", "__pycache__": ""})


def test_a_disk_without_hard_links_still_gets_bytecode(tmp_path, monkeypatch):
    def refuse(*paths):
        raise OSError(errno.EPERM, "no hard links")

    monkeypatch.setattr(os, "link", refuse)
    (source := tmp_path / "a.py").write_text("")
    compiler.compile_once(source, tmp_path)
    assert compiled(source).exists()


def test_prune_keeps_the_bytecode_that_a_layer_still_has(sandbox, releases):
    (sandbox.cache / "in-use.lock").unlink()  # this process, unlike a real command, outlives its run
    cache, (_, kept) = Cache(), releases[1]
    (old,) = (layer for layer in cache.layers() if layer.facts["label"] == "toy 1.0")
    os.utime(old.marker, (0, 0))
    pruning.prune(cache, 30)
    stored = {path.stat().st_ino for path in sandbox.cache.glob("bytecode/*")}
    assert stored == {path.stat().st_ino for path in kept.glob("__pycache__/*")}
    assert len(stored) == 2

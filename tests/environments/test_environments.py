import os
import re
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from tools.dated import date_environments
from tools.releases import interpreter_for

from distrepro.environments.builder import Environments, Recipe
from distrepro.environments.cache import Cache
from distrepro.environments.pythons import python_for
from distrepro.environments.sources.installer import Installer
from distrepro.environments.targets import Target
from distrepro.errors import UserError
from distrepro.results import storage
from distrepro.results.model import Result
from distrepro.text import redacted

from ..support.sandbox import LocalIndex


def test_releases_share_a_python_and_a_torch(sandbox, evaluate):
    sandbox.index.publish("helper", "1.0")
    for version, requires in (("1.0", ["torch>=2"]), ("1.1", ["torch"]), ("1.2", ["helper"])):
        sandbox.index.publish("toy", version, f"VERSION = {version}", requires=requires)
    first, second, third = (interpreter_for("Toy", version) for version in ("1.0", "1.1", "1.2"))
    assert first.python == second.python != third.python
    assert [evaluate(each, "toy.VERSION") for each in (first, second, third)] == ["1.0", "1.1", "1.2"]
    assert len(list(sandbox.cache.glob("torch/*.json"))) == 1


def test_a_built_environment_needs_no_index(sandbox):
    sandbox.index.publish_toys("good")
    built = interpreter_for("toy", "1.0")
    sandbox.index.folder.rename(sandbox.folder / "elsewhere")
    assert interpreter_for("toy", "1.0") == built


def test_the_users_pin_wins_over_the_releases_and_may_be_torch(sandbox, evaluate):
    sandbox.index.publish_torch("2.6.0")
    for version in ("1.0", "2.0"):
        sandbox.index.publish("helper", version)
    sandbox.index.publish(
        "toy", "1.0", "from importlib.metadata import version", requires=["helper>=2", "torch"]
    )
    interpreter = interpreter_for("toy", "1.0", ["helper<2", "torch==2.6.0"])
    assert evaluate(interpreter, "toy.version('helper'), toy.version('torch')") == "1.0 2.6.0"


def test_a_rebuilt_wheel_in_pips_find_links_is_installed_again(sandbox, monkeypatch, evaluate):
    links = sandbox.new_index("links")
    config = sandbox.write("pip.conf", f"[global]\nfind-links = {links.folder / 'toy'}\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(config))
    for state, total in (("bad", "3"), ("good", "7")):
        links.publish("toy", "1.0", state).with_name("index.html").unlink()
        assert evaluate(interpreter_for("toy", "1.0"), "toy.total([1, 2, 4])") == total


def test_a_rebuilt_wheel_given_as_a_requirement_is_installed_again(sandbox, evaluate):
    sandbox.index.publish("toy", "1.0", "from helper import VALUE")
    for value in ("1", "22"):
        wheel = sandbox.new_index("links").publish("helper", "1.0", f"VALUE = {value}")
        assert evaluate(interpreter_for("toy", "1.0", [f"helper @ {wheel.as_uri()}"]), "toy.VALUE") == value


def test_a_release_gets_the_python_that_it_needs(sandbox, evaluate):
    needed = f"!=3.{sys.version_info.minor}.*"
    try:
        python_for(needed)
    except UserError:
        pytest.skip("needs a second Python")
    sandbox.index.publish("toy", "1.0", python=needed)
    assert int(evaluate(interpreter_for("toy", "1.0"), "sys.version_info.minor")) != sys.version_info.minor


def test_a_missing_python_is_named_with_the_way_to_get_it(sandbox):
    sandbox.index.publish("toy", "1.0", python=">=3.19")
    with pytest.raises(UserError, match=r"needs Python >=3\.19 .* `uv python install 3\.19`"):
        interpreter_for("toy", "1.0")


def test_a_release_that_does_not_import_gets_the_dependencies_of_its_day(quick):
    quick.index.publish("helper", "1.0", "good", date="2020-01-01")
    quick.index.publish("helper", "2.0", "gone", date="2024-01-01")
    quick.index.publish("toy", "1.0", "from helper import total", requires=["helper"], date="2021-06-01")
    (result,) = quick.distrepro("matrix", "toy").results
    assert (result["verdict"], result["environment"]["dependencies"]) == ("not-affected", "as of 2021-06-01")
    quick.runs.clear()
    assert quick.distrepro("matrix", "toy").results == [result]
    assert quick.runs == []


@pytest.mark.parametrize(("has_times", "note"), [(True, "as of 2023-06-01"), (False, "as recorded")])
def test_a_recorded_release_falls_back_to_what_it_was_recorded_with(quick, monkeypatch, has_times, note):
    """Its own day's dependencies cannot be had, and today's numpy and helper each break it."""
    quick.index.publish("helper", "1.0", "good", date="2020-01-01", yanked=True)
    quick.index.publish("helper", "1.1", "good", date="2023-01-01")
    quick.index.publish("numpy", "1.0", "OLD = 1", date="2020-01-01")
    quick.index.publish("numpy", "1.5", "", date="2023-01-01")
    source = "from helper import total\nfrom numpy import OLD"
    quick.index.publish("toy", "1.0", source, requires=["helper"], date="2021-06-01")
    if has_times:
        quick.index.publish("helper", "2.0", "gone", date="2024-01-01")
    else:
        remove_upload_times(quick.index)
    seen = Result("toy-1", "toy", "1.0", 2, "not-affected", "none", "", environment={"numpy": "1.0"})
    monkeypatch.setattr(storage, "RECORDED", quick.recorded)
    storage.save(quick.recorded / "toy.json", [replace(seen, date="2023-06-01")])
    (result,) = quick.distrepro("matrix", "toy").results
    assert (result["verdict"], result["environment"]["dependencies"]) == ("not-affected", note)
    quick.runs.clear()
    assert (quick.distrepro("matrix", "toy").results, quick.runs) == ([result], [])


def remove_upload_times(index):
    for page in index.folder.glob("*/index.html"):
        page.write_text(re.sub(r'data-upload-time="[^"]*"', "", page.read_text()))


@pytest.mark.parametrize("has_times", [True, False])
def test_our_own_tests_do_not_get_what_came_out_yesterday(sandbox, evaluate, monkeypatch, has_times):
    sandbox.index.publish("helper", "1.0", "AGE = 'old'")
    sandbox.index.publish("helper", "2.0", "AGE = 'new'", date="2998-01-01")
    sandbox.index.publish("toy", "1.0", "from helper import AGE", requires=["helper"])
    monkeypatch.setenv("UV_EXCLUDE_NEWER", "")  # so that it is put back
    monkeypatch.delenv("UV_EXCLUDE_NEWER")
    if has_times:
        date_environments.__wrapped__()
    else:
        remove_upload_times(sandbox.index)
        with pytest.warns(UserWarning, match="no upload times"):
            date_environments.__wrapped__()
    assert evaluate(interpreter_for("toy", "1.0"), "toy.AGE") == ("old" if has_times else "new")


def test_concurrent_builds_build_each_layer_once(sandbox):
    sandbox.index.publish_toys("good")
    notes = []
    with ThreadPoolExecutor(4) as pool:
        each = [Environments(note=notes.append) for _ in range(4)]
        built = set(pool.map(lambda environments: environments.build(Target("toy", "1.0"), Recipe()), each))
    assert len(built) == 1
    assert sorted(note.split()[1] for note in notes) == ["torch", "toy"]


def test_a_full_disk_leaves_nothing(sandbox):
    def fill(folder):
        (folder / "half").touch()
        raise OSError(28, "No space left on device")

    with pytest.raises(UserError, match="No space"):
        Cache().obtain("release", "key", fill)
    assert [path.name for path in (sandbox.cache / "release").iterdir() if path.suffix != ".lock"] == []


def finished(process):
    output = process.communicate()[0]
    return process.returncode, output


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_a_kill_during_a_build_leaves_nothing_that_looks_ready(quick, ending):
    repository, began = quick.new_repository(), quick.folder / "began"
    with (repository.folder / "backend.py").open("a") as backend:
        backend.write(f"import time\nif not (flag := pathlib.Path({str(began)!r})).exists():\n")
        backend.write("    flag.touch()\n    time.sleep(600)\n")
    repository.commit("bad")
    process = quick.start("matrix", "toy", "--git", repository.folder)
    while not began.exists() and process.poll() is None:
        time.sleep(0.02)
    os.killpg(process.pid, ending)
    status, output = finished(process)
    assert status == (130 if ending == signal.SIGINT else -signal.SIGKILL)
    assert "Traceback" not in output
    assert not list(quick.cache.glob("release/*.json"))
    assert list(quick.distrepro("matrix", "toy", "--git", repository.folder).verdicts().values()) == [
        "affected"
    ]
    assert len([path for path in (quick.cache / "release").iterdir() if path.is_dir()]) == 1


def test_a_release_that_does_not_build_is_inconclusive_with_the_cause(quick, publish_source):
    quick.index.publish_toys("bad")
    publish_source("toy", "1.1", "raise SystemExit('no compiler for \\x1b[2J here')")
    outcome = quick.distrepro("matrix", "toy")
    assert (outcome.status, outcome.verdicts()) == (0, {"1.0": "affected", "1.1": "inconclusive"})
    assert outcome.results[1]["obstacle"] == "build"
    assert "no compiler for" in outcome.results[1]["detail"]
    assert "\x1b" not in outcome.output


def test_prune_removes_the_unused_and_the_half_built_and_keeps_results(quick):
    quick.index.publish_toys("good", "bad")
    before = quick.distrepro("matrix", "toy").results
    (old,) = (marker for marker in quick.cache.glob("release/*.json") if "toy 1.0" in marker.read_text())
    os.utime(old, (0, 0))
    (quick.cache / "release/0123-killed").mkdir()
    (quick.cache / "in-use.lock").unlink()  # this process, unlike a real command, outlives its run
    assert "removed 2 layers" in finished(quick.start("envs", "prune"))[1]
    listing = finished(quick.start("envs", "list"))[1]
    assert ("toy 1.0" in listing, "toy 1.1" in listing, "torch 2.13.0" in listing) == (False, True, True)
    assert "removed 3 layers" in finished(quick.start("envs", "prune", "--all"))[1]
    quick.runs.clear()
    assert (quick.distrepro("matrix", "toy").results, quick.runs) == (before, [])


def test_prune_refuses_while_the_cache_is_in_use(sandbox):
    in_use = Cache()
    status, output = finished(sandbox.start("envs", "prune", "--all"))
    assert (status, f"another distrepro is using {in_use.root}" in output) == (2, True)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://me:p@ss@example.invalid/simple?token=x failed", "https://example.invalid/simple failed"),
        ("ssh://git@example.invalid/toy", "ssh://git@example.invalid/toy"),
    ],
)
def test_credentials_are_never_shown(text, shown):
    assert redacted(text) == shown


@pytest.mark.parametrize("form", ["path", "relative path", "http", "git"])
def test_a_requirement_may_name_any_kind_of_address(sandbox, serve, evaluate, form):
    sandbox.index.publish("front", "1.0")
    wheel = sandbox.new_index("links").publish("toy", "1.0+local", "bad")
    repository = sandbox.new_repository()
    repository.commit("bad")
    address = {
        "path": str(wheel),
        "relative path": f"./{wheel.relative_to(sandbox.folder)}",
        "http": f"{serve().url}/{wheel.relative_to(sandbox.folder)}".replace("://", "://me:secret@"),
        "git": f"git+{repository.folder.as_uri()}@main",
    }[form]
    assert evaluate(interpreter_for("front", "1.0", [f"toy @ {address}"]), "toy.total([1, 2, 4])") == "3"


def test_a_day_and_a_second_index_without_times_keep_the_preferred_versions(sandbox, tmp_path, monkeypatch):
    undated = LocalIndex(tmp_path / "undated")
    for version in ("1.0", "2.0", "3.0"):
        sandbox.index.publish("helper", version)
        sandbox.index.publish("other", version)
    undated.publish("helper", "3.0")
    remove_upload_times(undated)
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", undated.url)
    preferred = {"helper": "helper==3.0", "other": "other==1.0"}
    pins = Installer().resolve(
        sys.executable, list(preferred), prefer=preferred.values(), before="2026-01-01"
    )
    assert pins == preferred

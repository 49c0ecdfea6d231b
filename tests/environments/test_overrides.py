"""uv's overrides may change dependencies, but never what a result names."""

import json
from pathlib import Path

import pytest

from distrepro.environments.builder import Environments, Recipe
from distrepro.environments.sources.repository import Repository
from distrepro.environments.targets import Target
from distrepro.errors import UserError

TOY = Target("toy", "1.0")


def build(target=TOY, **recipe):
    return Environments().build(target, Recipe(**recipe))


@pytest.fixture(params=["UV_OVERRIDE", "pyproject.toml"])
def override(request, sandbox, configure_uv, monkeypatch):
    def override(*lines):
        if request.param == "UV_OVERRIDE":
            sandbox.write("inner.txt", "\n".join(lines))
            monkeypatch.setenv("UV_OVERRIDE", str(sandbox.write("overrides.txt", "-r inner.txt")))
        else:
            configure_uv("pyproject.toml", f"[tool.uv]\noverride-dependencies = {json.dumps(lines)}")

    return override


@pytest.fixture
def helpers(sandbox):
    for version in ("1.0", "2.0", "3.0"):
        sandbox.index.publish("helper", version, f"VERSION = {version}")
    sandbox.index.publish("toy", "1.0", "import helper", requires=["helper"])


@pytest.mark.parametrize("other", ["version", "source"])
def test_the_release_or_commit_asked_for_is_installed(sandbox, override, evaluate, other):
    sandbox.index.publish_toys("bad", "good")
    fork = sandbox.new_index("fork").publish("toy", "1.0", "good")
    repository = sandbox.new_repository()
    repository.commit("bad")
    (commit,) = Repository(str(repository.folder), Environments().cache).commits("HEAD")
    override("toy==1.1" if other == "version" else f"toy @ {fork.as_uri()}")
    for target in (TOY, Target("toy", commit=commit)):
        assert evaluate(build(target).interpreter, "toy.total([1, 2, 4])") == "3"


@pytest.mark.parametrize("other", ["version", "source"])
def test_a_cached_layer_with_other_code_is_replaced(sandbox, evaluate, other):
    sandbox.index.publish_toys("bad")
    home = Path(build().built.home)
    (info,) = home.glob("*.dist-info")
    for linked in (home / "toy.py", info / "METADATA"):  # to uv's cache, which must stay as it is
        linked.unlink()
    (home / "toy.py").write_text("def total(values): return 7")
    (info / "METADATA").write_text(f"Name: toy\nVersion: {1.1 if other == 'version' else 1.0}\n")
    if other == "source":
        (info / "direct_url.json").write_text('{"url": "file:///fork/toy-1.0-py3-none-any.whl"}')
    assert evaluate(build().interpreter, "toy.total([1, 2, 4])") == "3"


def test_a_release_of_torch_is_never_another(sandbox, override):
    sandbox.index.publish_torch("2.6.0")
    sandbox.index.publish_toys("good")
    override("torch==2.6.0")
    for _ in range(2):
        with pytest.raises(UserError, match=r"uv gave torch==2\.6\.0 for torch==2\.13\.0"):
            build(Target("torch", "2.13.0"))
        build()  # this may have the other torch, whose layer is then in the cache
    override()
    environment = build(Target("torch", "2.13.0"))
    assert (environment.version, Path(environment.built.home, "torch-2.13.0.dist-info").is_dir()) == (
        "2.13.0",
        True,
    )


def test_a_cached_layer_with_another_torch_is_replaced(sandbox):
    before = build(Target("torch", "2.13.0"))
    (marker,) = sandbox.cache.glob("torch/*.json")
    marker.write_text(marker.read_text().replace("2.13.0", "2.6.0"))
    after = build(Target("torch", "2.13.0"))
    assert (after.version, after.built == before.built) == ("2.13.0", False)


def test_dependencies_follow_the_overrides_as_they_come_change_and_go(helpers, override, evaluate):
    seen, keys = [], set()
    for lines in ([], ["helper==1.0"], ["helper==2.0"], []):
        override(*lines)
        seen.append(evaluate((environment := build()).interpreter, "toy.helper.VERSION"))
        keys.add(environment.key)
    assert (seen, len(keys)) == (["3.0", "1.0", "2.0", "3.0"], 3)


@pytest.mark.parametrize("asker", ["chosen", "required"])
def test_what_the_user_or_a_case_asks_for_is_not_overridden(helpers, override, asker):
    override("helper==2.0")
    with pytest.raises(UserError, match=r"uv gave helper==2\.0 for helper<2\. .*UV_OVERRIDE"):
        build(**{asker: ("helper<2",)})


def test_an_overriding_wheel_is_installed_again_when_rebuilt(sandbox, helpers, override, evaluate):
    for value in ("4", "55"):
        wheel = sandbox.new_index("fork").publish("helper", "1.0", f"VERSION = {value}")
        override(f"helper @ {wheel.as_uri()}")
        assert evaluate(build().interpreter, "toy.helper.VERSION") == value


def test_an_overriding_folder_is_refused(sandbox, override):
    sandbox.index.publish("toy", "1.0", requires=["helper"])
    project = sandbox.write("fork/pyproject.toml", '[project]\nname = "helper"\nversion = "1.0"')
    override(f"helper @ {project.parent.as_uri()}")
    with pytest.raises(UserError, match="give a wheel"):
        build()


def test_a_constraint_bars_no_release(sandbox, monkeypatch):
    sandbox.index.publish_toys("bad", "good")
    monkeypatch.setenv("UV_CONSTRAINT", str(sandbox.write("constraints.txt", "toy>=1.1")))
    assert build().version == "1.0"


def test_a_target_in_uvs_settings_is_left_alone(sandbox, helpers, configure_uv, evaluate):
    kept = sandbox.write("vendor/kept-1.0.dist-info/METADATA", "Name: kept\nVersion: 1.0\n")
    kept.with_name("RECORD").write_text("kept-1.0.dist-info/METADATA,,\n")
    configure_uv("uv.toml", f"[pip]\ntarget = {json.dumps(str(kept.parents[1]))}")
    assert evaluate(build().interpreter, "toy.helper.VERSION") == "3.0"
    assert [path.name for path in kept.parents[1].iterdir()] == [kept.parent.name]

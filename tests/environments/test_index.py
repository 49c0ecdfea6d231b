import base64
import time

import pytest
from tools.releases import interpreter_for

from distrepro.environments.builder import Environments, Recipe
from distrepro.environments.sources.index import parse_specifier
from distrepro.environments.targets import Target
from distrepro.errors import UserError

LOGIN = f"Basic {base64.b64encode(b'me:s3cret').decode()}"


def select(package, specifier=""):
    return Environments().index.select(package, parse_specifier(specifier))


@pytest.fixture
def waits(monkeypatch):
    waited = []
    monkeypatch.setattr(time, "sleep", waited.append)
    return waited


@pytest.fixture
def index_with(sandbox, serve, monkeypatch):
    def index_with(intercept):
        sandbox.index.publish_toys("bad", "good")
        server = serve(intercept)
        monkeypatch.setenv("PIP_INDEX_URL", f"{server.url}/index")
        return server

    return index_with


@pytest.mark.parametrize(
    "fault",
    [
        lambda request: request.answer(503),
        lambda request: request.answer(429, Retry_After="Wed, 21 Oct 2026 07:28:00 GMT"),
        lambda request: True,
        lambda request: request.answer(200, b'<a href="toy-1.0.tar.gz">', Content_Length=999),
    ],
    ids=["503", "429", "no answer", "half a page"],
)
def test_a_passing_fault_is_tried_again(index_with, waits, fault):
    server = index_with(lambda request: len(server.requests) <= 2 and fault(request))
    assert (select("toy"), len(server.requests)) == (["1.0", "1.1"], 3)


@pytest.mark.parametrize(("status", "expected"), [(503, [30, 30, 30]), (401, [])])
def test_a_lasting_fault_is_reported_after_bounded_waits(index_with, waits, status, expected):
    index_with(lambda request: request.answer(status, Retry_After=3600))
    with pytest.raises(UserError, match=f"cannot read the index .*HTTP {status}"):
        select("toy")
    assert waits == expected


@pytest.mark.parametrize(
    ("place", "text"),
    [
        ("UV_DEFAULT_INDEX", "my-corp.eu={url}"),
        ("UV_INDEX", "my-corp.eu={url}/"),
        ("uv.toml", '[[index]]\nname = "my-corp.eu"\nurl = "{url}"\ndefault = true'),
        ("pyproject.toml", '[[tool.uv.index]]\nname = "my-corp.eu"\nurl = "{url}"'),
    ],
)
def test_a_named_index_gets_its_login_and_no_other_does(quick, serve, configure_uv, monkeypatch, place, text):
    quick.new_index("private").publish("toy", "1.0", "bad")
    private = serve(lambda request: request.headers["Authorization"] != LOGIN and request.answer(401))
    public = serve()
    monkeypatch.setenv("PIP_INDEX_URL", f"{public.url}/index")
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", f"{public.url}/index")
    monkeypatch.setenv("UV_INDEX_MY_CORP_EU_USERNAME", "me")
    monkeypatch.setenv("UV_INDEX_MY_CORP_EU_PASSWORD", "s3cret")
    setting = text.format(url=f"{private.url}/private")
    if place.startswith("UV_"):
        monkeypatch.setenv(place, setting)
    else:
        configure_uv(place, setting)
    outcome = quick.distrepro("matrix", "toy")
    assert outcome.verdicts() == {"1.0": "affected"}
    assert {login for _, login in public.requests} == {None}
    assert "s3cret" not in outcome.output + "".join(path.read_text() for path in quick.cache.rglob("*.json"))


def test_a_login_follows_a_redirect_only_on_the_same_server(sandbox, serve, monkeypatch):
    sandbox.index.publish_toys("good")
    other = serve()
    moves = {"/old/toy/": "/new/toy/", "/new/toy/": f"{other.url}/index/toy/"}
    first = serve(lambda request: request.answer(302, Location=moves[request.path]))
    monkeypatch.setenv("PIP_INDEX_URL", f"{first.url}/old".replace("://", "://me:s3cret@"))
    assert select("toy") == ["1.0"]
    assert [login for _, login in first.requests + other.requests] == [LOGIN, LOGIN, None]


@pytest.mark.parametrize(
    ("specifier", "selected"),
    [
        ("", ["2.12.0", "2.13.0"]),
        ("2.13.0", ["2.13.0"]),
        ("2.12.0", ["2.12.0"]),
        ("2.13.0+cpu", ["2.13.0+cpu"]),
    ],
)
def test_a_releases_builds_count_as_one(sandbox, specifier, selected):
    for version in ("2.12.0+cpu", "2.13.0+cpu", "2.13.0+cu121.with.pypi.cudnn"):
        sandbox.index.publish_torch(version)
    assert select("torch", specifier) == selected
    for version in selected:
        assert Environments().build(Target("torch", version), Recipe()).version.startswith(version)


def test_a_fork_with_a_releases_number_is_not_that_release(sandbox, evaluate):
    for version in ("1.0", "1.0+fork"):
        sandbox.index.publish("toy", version, f"NAME = {version!r}")
    names = [evaluate(interpreter_for("toy", version), "toy.NAME") for version in select("toy")]
    assert names == ["1.0", "1.0+fork"]

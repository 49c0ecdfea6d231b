"""A user who has set nothing. Both the public index and torch's own are on loopback here."""

import json
import sys

import pytest

from distrepro.environments import subprocesses
from distrepro.environments.builder import Environments, Recipe
from distrepro.environments.sources import installer, uv_settings
from distrepro.environments.sources.installer import Installer
from distrepro.environments.targets import Target

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the usual build has no CUDA")


@pytest.fixture(autouse=True)
def server(sandbox, serve, monkeypatch):
    server = serve()
    monkeypatch.setenv("UV_DEFAULT_INDEX", f"{server.url}/index")
    monkeypatch.setenv("PIP_INDEX_URL", f"{server.url}/index")
    monkeypatch.setattr(uv_settings, "public_index", lambda: f"{server.url}/index")
    monkeypatch.setattr(installer, "CPU_INDEX", f"{server.url}/cpu")
    sandbox.new_index("cpu").publish_torch("2.13.0+cpu")
    for name in ("torchvision", "torchaudio"):
        sandbox.new_index("cpu").publish(name, "0.1.0+cpu")
    sandbox.index.publish("toy", "1.0", "from importlib.metadata import version", requires=["torch"])
    return server


@pytest.fixture
def notes():
    return []


@pytest.fixture
def installed(evaluate, notes):
    def installed(package, cpu_only=True, **recipe):
        built = Environments(note=notes.append).build(
            Target("toy", "1.0"), Recipe(cpu_only=cpu_only, **recipe)
        )
        return evaluate(built.interpreter, f"toy.version({package!r})")

    return installed


def test_only_a_run_on_cpu_takes_the_cpu_build(installed):
    assert [installed("torch", cpu_only) for cpu_only in (True, False)] == ["2.13.0+cpu", "2.13.0"]


def test_only_torchs_companions_come_from_its_index(sandbox, installed):
    for index, build, other in ((sandbox.index, "", "1.0"), (sandbox.new_index("cpu"), "+cpu", "9.0")):
        index.publish("torchvision", f"0.28.0{build}", requires=["torch==2.13.0", "helper"])
        index.publish("helper", other)
    found = [installed(name, required=("torchvision",)) for name in ("torchvision", "helper")]
    assert found == ["0.28.0+cpu", "1.0"]


@pytest.mark.parametrize(
    "name", ["PIP_FIND_LINKS", "UV_FIND_LINKS", "PIP_EXTRA_INDEX_URL", "UV_DEFAULT_INDEX"]
)
def test_a_user_who_named_a_source_gets_no_other(sandbox, server, installed, monkeypatch, name):
    monkeypatch.setenv(name, sandbox.index.url)
    assert installed("torch") == "2.13.0"
    assert not [path for path, _ in server.requests if path.startswith("/cpu")]


@pytest.mark.parametrize("place", ["variable", "file"])
def test_a_users_torch_backend_decides(configure_uv, monkeypatch, place):
    def applies():  # nothing is built, since uv would then go to torch's real index
        return Installer().may_take_cpu_torch

    assert applies()
    if place == "variable":
        monkeypatch.setenv("UV_TORCH_BACKEND", "cu126")
    else:
        configure_uv("uv.toml", '[pip]\ntorch-backend = "cu126"')
    assert not applies()


@pytest.mark.parametrize("refused", ["/cpu/torch/", ".whl", "no such version"])
def test_the_usual_build_is_the_fallback(sandbox, server, installed, notes, refused):
    server.intercept = lambda r: r.path.startswith("/cpu") and r.path.endswith(refused) and r.answer(403)
    version = "2.6.0" if refused == "no such version" else "2.13.0"
    sandbox.index.publish_torch("2.6.0")
    assert installed("torch", chosen=(f"torch=={version}",)) == version
    assert len([note for note in notes if "cannot get torch's CPU build" in note]) == 1


def test_an_interrupt_starts_no_other_download(installed, notes, monkeypatch):
    def terminated(*arguments, **options):
        subprocesses.run(["sh", "-c", "kill -TERM $$"])

    monkeypatch.setattr(Installer, "download_warning", terminated)
    with pytest.raises(subprocesses.CommandStopped):
        installed("torch")
    assert notes == ["installing toy 1.0"]


@pytest.mark.parametrize(
    ("size", "said"), [(2_900_000_000, "at least 2.9 GB to download"), (None, "about 3 GB"), (5000, None)]
)
def test_a_large_download_is_announced_before_it_starts(sandbox, server, size, said):
    sandbox.index.publish("torch", "2.14.0", requires=["nvidia-cublas"])
    wheel = sandbox.index.publish("nvidia_cublas", "1.0")
    wheel.with_name("nvidia_cublas-1.0-cp27-cp27m-win32.whl").touch()

    def with_sizes(request):
        if request.path.endswith("/"):
            folder = request.path.replace("-", "_")
            files = [
                {"filename": path.name, "url": folder + path.name, "hashes": {}}
                | ({"size": size} if size and path == wheel else {})
                for path in sorted((sandbox.folder / folder[1:]).glob("*.whl"))
            ]
            kind = "application/vnd.pypi.simple.v1+json"
            return request.answer(200, json.dumps({"files": files}).encode(), Content_Type=kind)
        return False

    server.intercept, heard = with_sizes, []
    environments = Environments(note=lambda note: heard.append((note, list(sandbox.cache.glob("torch/*/*")))))
    environments.build(Target("torch", "2.14.0"), Recipe())
    ((note, installed_by_then),) = heard
    assert (said in note if said else "download" not in note, installed_by_then) == (True, [])

import pytest
from click.testing import CliRunner

from distrepro.audit.pins import read_pins
from distrepro.audit.pins.combining import effective_pins
from distrepro.cli import main


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path.relative_to(tmp_path)

    return write


@pytest.fixture
def deepspeed_in(write):
    """What a file says of DeepSpeed: each pin as a version, "unreleased", or a range's text."""

    def deepspeed_in(name, content):
        pins = effective_pins(read_pins(write(name, content)), {"deepspeed"})
        return ["unreleased" if pin.unreleased else str(pin.exact or pin.text).strip() for pin in pins]

    return deepspeed_in


@pytest.fixture
def audit():
    return lambda *arguments: CliRunner().invoke(
        main, ["audit", *map(str, arguments)], catch_exceptions=False
    )

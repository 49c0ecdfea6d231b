import json
from pathlib import Path

import pytest

from distrepro.configurations.reading import read_configuration


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Reads a dict as a JSON file, and text as a YAML file unless it is given another name."""
    monkeypatch.chdir(tmp_path)

    def read(content, name=None, encoding="utf-8"):
        is_json = isinstance(content, dict)
        path = Path(name or ("ds.json" if is_json else "job.yaml"))
        path.parent.mkdir(exist_ok=True)
        path.write_bytes((json.dumps(content) if is_json else content).encode(encoding))
        return read_configuration(path)

    return read

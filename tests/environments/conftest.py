import http.server
import subprocess
import tarfile
import threading
from contextlib import ExitStack
from functools import partial

import pytest

from ..support.sandbox import PROJECT


class Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers["Authorization"]))
        if not self.server.intercept(self):
            super().do_GET()

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)
        return True

    def log_message(self, *arguments):
        pass


@pytest.fixture
def serve(sandbox, monkeypatch):
    """Serves the sandbox's folder on loopback. `intercept` may answer a request in its place."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ExitStack() as stack:

        def serve(intercept=lambda request: False):
            handler = partial(Handler, directory=sandbox.folder)
            server = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler))
            server.intercept, server.requests = intercept, []
            server.url = f"http://127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(server.shutdown)
            return server

        yield serve


@pytest.fixture
def evaluate():
    """The value of an expression in an environment, once `toy` is imported."""

    def evaluate(interpreter, expression):
        code = f"import sys; sys.path[:0] = {interpreter.paths!r}; import toy; print({expression})"
        return subprocess.check_output([interpreter.python, "-c", code], text=True).strip()

    return evaluate


@pytest.fixture
def publish_source(sandbox):
    """Publishes an sdist whose build backend is the text given."""

    def publish_source(name, version, backend):
        source = sandbox.write(f"{name}-{version}/backend.py", backend).parent
        (source / "pyproject.toml").write_text(PROJECT)
        (source / "toy.py").write_text("import sys")
        folder = sandbox.index.folder / name
        folder.mkdir(exist_ok=True)
        with tarfile.open(folder / f"{source.name}.tar.gz", "w:gz") as archive:
            archive.add(source, source.name)
        with (folder / "index.html").open("a") as page:
            page.write(f'<a href="{source.name}.tar.gz" data-upload-time="2025-01-01T12:00:00Z">sdist</a>')

    return publish_source


@pytest.fixture
def configure_uv(sandbox, monkeypatch):
    """Writes one of uv's files in the current folder, and has uv read it."""

    def configure_uv(name, text):
        monkeypatch.delenv("UV_NO_CONFIG", raising=False)
        # An empty file of the system's and none of the user's, so that no real index is named.
        monkeypatch.setenv("XDG_CONFIG_DIRS", str(sandbox.write("system/uv/uv.toml", "").parents[1]))
        monkeypatch.setenv("XDG_CONFIG_HOME", str(sandbox.folder / "user"))
        sandbox.write(name, text)

    return configure_uv

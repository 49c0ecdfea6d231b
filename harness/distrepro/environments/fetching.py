"""Gets a page from an index over HTTP, with the user's logins, certificates and proxy."""

import base64
import http.client
import netrc
import os
import ssl
import time
import urllib.error
import urllib.request
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import unquote, urlsplit

MAX_PAGE_BYTES = 64 * 2**20
TIMEOUT = 30.0
WAITS = (0.5, 2.0, 5.0)  # seconds before each further try
LONGEST_WAIT = 30.0  # whatever the server asks for

_ACCEPT = "application/vnd.pypi.simple.v1+json, text/html;q=0.1"
_BROKEN_OFF = (ConnectionResetError, ConnectionAbortedError, ssl.SSLEOFError, http.client.IncompleteRead)


def fetch(address: str, pip: Mapping[str, str], logins: Mapping[str, str]) -> bytes:
    """`logins` has `user:password` by an index's address. Raises what urllib does, after the last try."""
    opener = _opener(address, pip, _login(address, logins))
    for wait in WAITS:
        try:
            return _read(opener, address)
        except (OSError, http.client.HTTPException) as error:
            if not _may_pass(error):
                raise
            time.sleep(max(wait, _asked_wait(error)))
    return _read(opener, address)


def _may_pass(error: Exception) -> bool:
    """A busy server or a broken answer. A host that cannot be reached at all is reported at once."""
    if isinstance(error, urllib.error.HTTPError):
        return error.code in (408, 429) or error.code >= 500
    if isinstance(error, urllib.error.URLError):
        return isinstance(error.reason, _BROKEN_OFF)
    return isinstance(error, (*_BROKEN_OFF, TimeoutError))


def _asked_wait(error: Exception) -> float:
    asked = error.headers.get("Retry-After", "") if isinstance(error, urllib.error.HTTPError) else ""
    return min(float(asked), LONGEST_WAIT) if asked.isdecimal() else 0


def _read(opener: urllib.request.OpenerDirector, address: str) -> bytes:
    request = urllib.request.Request(_without_login(address), headers={"Accept": _ACCEPT})
    with opener.open(request, timeout=TIMEOUT) as response:
        content: bytes = response.read(MAX_PAGE_BYTES + 1)
        if len(content) > MAX_PAGE_BYTES:
            raise ValueError(f"the page is larger than the limit of {MAX_PAGE_BYTES // 2**20} MiB")
        # A read with a limit returns half a page without a word.
        if missing := getattr(response, "length", None):
            raise http.client.IncompleteRead(content, missing)
    return content


def _opener(address: str, pip: Mapping[str, str], login: str | None) -> urllib.request.OpenerDirector:
    parts = urlsplit(address)
    context = ssl.create_default_context()
    if "cert" in pip:
        context.load_verify_locations(pip["cert"])
    trusted = f"{pip.get('trusted-host', '')} {os.environ.get('UV_INSECURE_HOST', '')}".split()
    if parts.hostname in trusted or f"{parts.hostname}:{parts.port}" in trusted:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    proxies = dict.fromkeys(("http", "https"), pip["proxy"]) if "proxy" in pip else None
    handlers = [urllib.request.HTTPSHandler(context=context), urllib.request.ProxyHandler(proxies)]
    return urllib.request.build_opener(*handlers, *([_LogIn(address, login)] if login else []))


class _LogIn(urllib.request.BaseHandler):
    """The password follows a redirect on the same server, and no other."""

    def __init__(self, address: str, login: str) -> None:
        self._origin = urlsplit(_without_login(address))[:2]
        self._header = f"Basic {base64.b64encode(login.encode()).decode()}"

    def http_request(self, request: urllib.request.Request) -> urllib.request.Request:
        if urlsplit(request.full_url)[:2] == self._origin:
            request.add_unredirected_header("Authorization", self._header)
        return request

    https_request = http_request


def _login(address: str, logins: Mapping[str, str]) -> str | None:
    """In uv's order."""
    for index in sorted(logins, key=len, reverse=True):
        if _without_login(address).lower().startswith(f"{_without_login(index).lower().rstrip('/')}/"):
            return logins[index]
    parts = urlsplit(address)
    if parts.username is not None:
        return f"{unquote(parts.username)}:{unquote(parts.password or '')}"
    with suppress(OSError, netrc.NetrcParseError):
        if entry := netrc.netrc(os.environ.get("NETRC")).authenticators(parts.hostname or ""):
            return f"{entry[0]}:{entry[2]}"
    return None


def _without_login(address: str) -> str:
    parts = urlsplit(address)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()

"""Gets a page from an index over HTTP, with the user's logins, certificates and proxy."""

import netrc  # noqa: F401  requests would import it on first use, in a thread
import os
import ssl
import time
import warnings
from collections.abc import Mapping
from urllib.parse import urlsplit

import requests
from urllib3.exceptions import InsecureRequestWarning, MaxRetryError

MAX_PAGE_BYTES = 64 * 2**20
TIMEOUT = 30.0
WAITS = (0.5, 2.0, 5.0)  # seconds before each further try
LONGEST_WAIT = 30.0  # whatever the server asks for

_ACCEPT = "application/vnd.pypi.simple.v1+json, text/html;q=0.1"


def fetch(address: str, pip: Mapping[str, str], login: tuple[str, str] | None) -> bytes:
    """Empty where the index has no such page. Without a `login`, that of .netrc is used."""
    for wait in WAITS:
        try:
            return _read(address, pip, login)
        except requests.RequestException as error:
            if not _may_pass(error):
                raise
            asked = "" if error.response is None else error.response.headers.get("Retry-After", "")
            time.sleep(max(wait, min(float(asked), LONGEST_WAIT)) if asked.isdecimal() else wait)
    return _read(address, pip, login)


def _may_pass(error: requests.RequestException) -> bool:
    """A busy server or a broken answer. A host that cannot be reached at all is reported at once."""
    if error.response is not None:
        return error.response.status_code in (408, 429) or error.response.status_code >= 500
    return not (isinstance(error, ValueError) or isinstance(error.args[0], MaxRetryError))


def _read(address: str, pip: Mapping[str, str], login: tuple[str, str] | None) -> bytes:
    parts = urlsplit(address)
    trusted = f"{pip.get('trusted-host', '')} {os.environ.get('UV_INSECURE_HOST', '')}".split()
    verify: bool | str = pip.get("cert") or ssl.get_default_verify_paths().cafile or True
    if parts.hostname in trusted or f"{parts.hostname}:{parts.port}" in trusted:
        warnings.simplefilter("ignore", InsecureRequestWarning)
        verify = False
    proxies = dict.fromkeys(("http", "https"), pip["proxy"]) if "proxy" in pip else None
    headers = {"Accept": _ACCEPT}
    with requests.get(
        address, headers=headers, auth=login, verify=verify, proxies=proxies, timeout=TIMEOUT, stream=True
    ) as response:
        # Indexes served from a storage bucket, such as PyTorch's, say 403 for a name that they lack.
        is_bucket = "AmazonS3" in response.headers.get("Server", "")
        if response.status_code == 404 or (response.status_code == 403 and is_bucket):
            return b""
        response.raise_for_status()
        page = bytearray()
        for piece in response.iter_content(2**20):
            page += piece
            if len(page) > MAX_PAGE_BYTES:
                raise ValueError(f"the page is larger than the limit of {MAX_PAGE_BYTES // 2**20} MiB")
    return bytes(page)

"""Which versions can be compared, and which are builds of one release."""

import functools
import re

from packaging.utils import parse_sdist_filename, parse_wheel_filename
from packaging.version import Version

from distrepro.errors import UserError
from distrepro.text import one_line

# A label such as +cu121 names a build of the release. Any other, such as a commit's hash, is other code:
# DeepSpeed's main calls itself 0.19.6+<hash> before 0.19.6 is out.
HARDWARE_WORDS = {"cpu", "cu", "cuda", "cudnn", "rocm", "xpu", "tpu", "torch", "pt", "cxx", "abi"}
HARDWARE_WORDS |= {"with", "pypi"}  # torch 2.1.0+cu121.with.pypi.cudnn


def checked_version(text: str) -> Version:
    try:
        return Version(text)
    except ValueError:
        raise UserError(f"{one_line(text, 40)!r} is not a version such as 1.2.3") from None


def release_of(build: Version) -> Version:
    """2.13.0 for 2.13.0+cpu. A version whose label names no hardware is a release of its own."""
    words = re.findall("[a-z]+", build.local or "")
    return Version(build.public) if words and HARDWARE_WORDS.issuperset(words) else build


def parse_version(text: str | None) -> Version | None:
    """None for one that cannot be ordered."""
    try:
        return checked_version(text) if text else None
    except UserError:
        return None


@functools.lru_cache(maxsize=4096)  # the record names each release once for every case
def parse_release(text: str | None) -> Version | None:
    return release_of(version) if (version := parse_version(text)) else None


def parse_filename(filename: str) -> tuple[str, Version] | None:
    """The package and the version of a wheel or an sdist. None for any other file."""
    parse = parse_wheel_filename if filename.endswith(".whl") else parse_sdist_filename
    try:
        return parse(filename)[:2]
    except ValueError:
        return None

"""Adds the matrix's results to the recorded ones, with nothing in them of the machine that ran them."""

import re
import socket
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from distrepro.cases.code import digest
from distrepro.cases.conclusions import shortened
from distrepro.cases.reading import BUNDLED
from distrepro.environments.builder import Environments
from distrepro.environments.cache import key_of
from distrepro.grouping import grouped
from distrepro.results import storage
from distrepro.results.merging import is_decided_run, merge
from distrepro.results.model import Result
from distrepro.results.ranges import release_version
from distrepro.results.setups import backend_of, setup_of

MAX_EVIDENCE = 1500  # characters; the recorded results ship in the wheel

_URL = re.compile(r"\b(?:https?|file)://[^\s`'\")>]*")
_PATH = re.compile(r"(?:(?<![\w./>)\]-])|(?<=-[IL]))(?:/[\w.+@~%=-]+){2,}")
_IMPORT_ROOT = re.compile(
    r".*/(?:site-packages|(?:torch|release)/[0-9a-f]{16}-[0-9a-f]{6}|lib/python3\.\d+|(?=distrepro(?:_\w+)?/))/?"
)


def record(folder: Path, package: str, fresh: Sequence[Result], environments: Environments) -> Path:
    sources = environments.installer.sources
    hosts = [urlsplit(address).hostname or "" for address in (*sources.indexes, *sources.find_links)]
    folders = [str(environments.cache.root), str(Path.home()), str(Path.cwd())]
    public = [without_machine(result, [*hosts, socket.gethostname()], folders) for result in fresh]
    path = folder / f"{package}.json"
    with environments.cache.locked("results", key_of(path.resolve())):
        storage.save(path, update_recorded(storage.load(path) if path.exists() else [], public))
    return path


def update_recorded(earlier: Sequence[Result], fresh: Sequence[Result]) -> list[Result]:
    """Merges as a report does, without the results that the fresh ones have made needless."""
    recorded = grouped(earlier, _spot)
    news = [result for result in fresh if _is_news(result, recorded.get(_spot(result), ()))]
    later = grouped(news, _spot)
    current = [old for old in earlier if not any(_outdates(new, old) for new in later.get(_spot(old), ()))]
    return merge([*current, *news])


def _spot(result: Result) -> object:
    return result.case, release_version(result), result.world_size, backend_of(result)


def _may_be_same_code(old: Result, new: Result) -> bool:
    """A digest of 16 digits was made in another way, so nothing is erased on its account."""
    return old.digest == new.digest or (len(old.digest), len(new.digest)) == (16, digest.LENGTH)


def _is_news(result: Result, recorded: Sequence[Result]) -> bool:
    """A failure to install or import casts no doubt on a verdict that the same code has reached."""
    is_decided = any(is_decided_run(old) and _may_be_same_code(old, result) for old in recorded)
    return not (result.obstacle.says_nothing_of_the_release or (result.obstacle and is_decided))


def _outdates(new: Result, old: Result) -> bool:
    """While the case's code is the same, a verdict or a broken remedy gives way only to its own repeat."""
    if not _may_be_same_code(old, new) or old.inferred:
        return True
    if new.inferred or not (old.obstacle or setup_of(new) == setup_of(old)):
        return False
    remedies = (new.fix, old.fix), (new.workaround, old.workaround)
    hides_a_break = any(was == "broken" != now for now, was in remedies)
    is_repeat = new.verdict == old.verdict and not hides_a_break
    return is_repeat or old.verdict == "inconclusive"


def without_machine(result: Result, hosts: Sequence[str], folders: Sequence[str] = ()) -> Result:
    def clean(text: str) -> str:
        text = _URL.sub("<address>", text).replace(f"{BUNDLED}/", "repros/")
        for folder in folders:  # the pattern for paths would stop at a space
            text = text.replace(folder, re.sub(r"[^\w/.-]", "_", folder))
        text = _PATH.sub(_short_path, text)
        for host in filter(None, hosts):
            # A one-word name may be a word of the message too, so it counts only before a port or a pid.
            after = r"(?![\w-])" if "." in host else r"(?=:\d)"
            text = re.sub(rf"(?<![\w.-]){re.escape(host)}{after}", "<host>", text)
        return text

    return replace(
        result,
        detail=clean(result.detail),
        evidence=shortened(clean(result.evidence), MAX_EVIDENCE),
        fix_detail=shortened(clean(result.fix_detail), MAX_EVIDENCE),
        workaround_detail=shortened(clean(result.workaround_detail), MAX_EVIDENCE),
        command=clean(result.command),
        environment={name: clean(value) for name, value in result.environment.items()},
    )


def _short_path(path: re.Match[str]) -> str:
    """A module's path from where it is imported; of any other, the last part."""
    root = _IMPORT_ROOT.match(path[0])
    inner = path[0][root.end() :] if root else ""
    return inner if inner.endswith((".py", ".so")) else f".../{path[0].rpartition('/')[2]}"

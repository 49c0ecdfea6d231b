"""Adds the matrix's results to the recorded ones, with nothing in them of the machine that ran them."""

from __future__ import annotations

import re
import socket
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from packaging.version import Version

from distrepro.cases.catalog import BUNDLED
from distrepro.environments.builder import Environments
from distrepro.environments.cache import key_of
from distrepro.results import model as results
from distrepro.results.model import Result
from distrepro.results.ranges import release_version

MAX_EVIDENCE = 1500  # characters; the recorded results ship in the wheel

_SAYS_NOTHING = ("world-size", "no-gpu")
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
        results.save(path, merged(results.load(path) if path.exists() else [], public))
    return path


def merged(earlier: Iterable[Result], fresh: Iterable[Result]) -> list[Result]:
    """A fresh result replaces the earlier one, unless it knows less about the same case."""
    kept = {_place(result): result for result in earlier}
    for result in fresh:
        before = kept.get(_place(result))
        knows_less = before and before.digest == result.digest and _certainty(result) < _certainty(before)
        if result.obstacle not in _SAYS_NOTHING and not knows_less:
            kept[_place(result)] = result
    return [kept[place] for place in sorted(kept)]


def without_machine(result: Result, hosts: Sequence[str], folders: Sequence[str] = ()) -> Result:
    def clean(text: str) -> str:
        text = _URL.sub("<address>", text).replace(f"{BUNDLED}/", "repros/")
        for folder in folders:  # the pattern for paths would stop at a space
            text = text.replace(folder, re.sub(r"[^\w/.-]", "_", folder))
        text = _PATH.sub(_shortened, text)
        for host in filter(None, hosts):
            # A one-word name may be a word of the message too, so it counts only before a port or a pid.
            after = r"(?![\w-])" if "." in host else r"(?=:\d)"
            text = re.sub(rf"(?<![\w.-]){re.escape(host)}{after}", "<host>", text)
        return text

    def cut(text: str) -> str:
        half = MAX_EVIDENCE // 2
        return text if len(text) <= MAX_EVIDENCE else f"{text[:half]}\n[...]\n{text[-half:]}"

    return replace(
        result,
        detail=clean(result.detail),
        evidence=cut(clean(result.evidence)),
        fix_detail=cut(clean(result.fix_detail)),
        command=clean(result.command),
        environment={name: clean(value) for name, value in result.environment.items()},
    )


def _shortened(path: re.Match[str]) -> str:
    """A module's path from where it is imported; of any other, the last part."""
    root = _IMPORT_ROOT.match(path[0])
    inner = path[0][root.end() :] if root else ""
    return inner if inner.endswith((".py", ".so")) else f".../{path[0].rpartition('/')[2]}"


def _place(result: Result) -> tuple[str, Version, int, bool]:
    on_gpus = result.environment.get("backend") == "nccl"
    return result.case, release_version(result) or Version("0"), result.world_size, on_gpus


def _certainty(result: Result) -> int:
    """An inconclusive run outweighs a guess."""
    return 0 if result.inferred else 1 if result.verdict == "inconclusive" else 2

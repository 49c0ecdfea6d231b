"""A private copy of a git repository. The original is only ever fetched from."""

from __future__ import annotations

import json
import os
import re
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from distrepro.environments import subprocesses
from distrepro.environments.cache import Cache, key_of
from distrepro.environments.subprocesses import CommandFailed
from distrepro.errors import UserError
from distrepro.files import write_atomically
from distrepro.text import one_line, redacted

_ADDRESS = re.compile(r"\w[\w+.-]*://[^/]*|[^/@:]+@[^/:]+:")  # up to here, an @ belongs to a login
# Set inside a git hook, these would point every command at the user's own repository.
_LOCATING = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR")
_REFS = [f"+refs/{kind}/*:refs/{kind}/*" for kind in ("heads", "tags", "remotes")]


def split_ref(location: str) -> tuple[str, str]:
    """`URL[@REF]` as a URL and a ref."""
    if os.path.exists(location):
        return location, "HEAD"
    start = found.end() if (found := _ADDRESS.match(location)) else 0
    cuts = [index for index in range(start, len(location)) if location[index] == "@"]
    cut = next((index for index in cuts if os.path.exists(location[:index])), cuts[-1] if cuts else None)
    return (location, "HEAD") if cut is None else (location[:cut], location[cut + 1 :])


@dataclass(frozen=True)
class Commit:
    repository: Repository
    hash: str

    @property
    def date(self) -> str:
        return self.repository.git("log", "-1", "--no-show-signature", "--format=%cs", self.hash).strip()

    @property
    def subject(self) -> str:
        return one_line(self.repository.git("log", "-1", "--no-show-signature", "--format=%s", self.hash))

    @property
    def requires_python(self) -> str:
        try:
            project = tomllib.loads(self.repository.git("cat-file", "blob", f"{self.hash}:pyproject.toml"))
            return str(project["project"]["requires-python"])
        except (CommandFailed, ValueError, RecursionError, KeyError, TypeError):
            return ""

    def check_out(self, folder: Path) -> None:
        """A real clone, since some builds ask git for their version."""
        _git("clone", "--quiet", "--shared", "--no-checkout", "--", self.repository.folder, folder)
        _git("-C", folder, "checkout", "--quiet", "--detach", self.hash)
        if (folder / ".gitmodules").exists():
            with suppress(CommandFailed):  # most builds do without; one that cannot will say so
                _git("-C", folder, "submodule", "update", "--quiet", "--init", "--recursive")


class Repository:
    def __init__(self, url: str, cache: Cache) -> None:
        if not url.strip():
            raise UserError("cannot fetch the git repository: its URL is empty")
        url = url.removeprefix("git+") if "://" in url else url
        self._url = os.path.abspath(url) if os.path.exists(url) else url
        self.shown = redacted(self._url)
        self._cache, self._key = cache, key_of(self.shown)
        self.folder = cache.root / "git" / self._key

    def commits(self, *refs: str) -> list[Commit]:
        """Fetches, and gives the commit that each ref names now."""
        with self._cache.locked("git", self._key):
            for stale in self.folder.glob("**/*.lock"):  # left by a killed fetch
                stale.unlink()
            _git("init", "--quiet", "--bare", self.folder)
            try:
                self._fetch("--prune", "--", self._url, *_REFS)
            except CommandFailed as error:
                raise UserError(
                    f"cannot fetch the git repository {self.shown!r}: {one_line(str(error))}"
                ) from None
            write_atomically(self.folder.with_suffix(".json"), json.dumps({"label": self.shown}))
            return [Commit(self, self._resolve(ref)) for ref in refs]

    def merge_base(self, one: str, other: str) -> str | None:
        try:
            return self.git("merge-base", one, other).strip()
        except CommandFailed:
            return None

    def count(self, old: str, new: str) -> int:
        return int(self.git("rev-list", "--count", new, f"^{old}"))

    def history(self, old: str, new: str) -> dict[str, list[str]]:
        """Each commit on a way from `old` to `new`, with its parents. Parents come first."""
        options = ("--ancestry-path", "--topo-order", "--reverse", "--parents")
        lines = self.git("rev-list", *options, new, f"^{old}").splitlines()
        return {commit: parents for commit, *parents in map(str.split, lines)}

    def suspects(self, changed: str, unchanged: Sequence[str]) -> dict[str, int]:
        """The commits that may be the first changed one, each with the fewest that trying it rules out."""
        lines = self.git("rev-list", "--bisect-all", changed, "--not", *unchanged)
        return {commit: int(count) for commit, count in re.findall(r"^(\w+) .*dist=(\d+)", lines, re.M)}

    def git(self, *arguments: str) -> str:
        return _git(f"--git-dir={self.folder}", *arguments)

    def _fetch(self, *arguments: str) -> None:
        # FETCH_HEAD would store the URL.
        self.git("fetch", "--quiet", "--no-write-fetch-head", "--no-auto-gc", "--update-shallow", *arguments)

    def _resolve(self, ref: str) -> str:
        name, steps = re.split(r"(?=[~^])|$", ref, maxsplit=1)
        if name != "HEAD":
            with suppress(CommandFailed):
                return self._parse(ref)
        if re.fullmatch(r"\w[\w./-]*", name):  # HEAD, or a ref outside the usual, such as pull/12/head
            with suppress(CommandFailed):
                self._fetch("--", self._url, f"+{name}:refs/distrepro/asked")
                return self._parse(f"refs/distrepro/asked{steps}")
        raise UserError(f"bad ref {ref!r}: {self.shown} has no such branch, tag or commit")

    def _parse(self, ref: str) -> str:
        found = self.git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}").strip()
        if not found.isalnum():  # "^main" parses, and names no commit
            raise CommandFailed(found)
        return found


def _git(*arguments: str | Path) -> str:
    variables = {name: value for name, value in os.environ.items() if name not in _LOCATING}
    return subprocesses.run(
        ["git", "-c", f"core.hooksPath={os.devnull}", *arguments], {**variables, "GIT_TERMINAL_PROMPT": "0"}
    )

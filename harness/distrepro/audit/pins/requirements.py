"""pip's requirements files, of which `pip freeze` writes one."""

import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from packaging.requirements import Requirement

from distrepro.audit.pins.model import FROM_SOURCE, Pin, installed, name_on_index
from distrepro.audit.pins.parsing import CHATTER, COMMENT, check_length, unreadable
from distrepro.errors import UserError
from distrepro.files import read_text
from distrepro.text import one_line
from distrepro.versions import parse_filename, parse_version

MAX_DEPTH = 50

_EXPECTED = "a requirement such as name==1.2.3"
_TRAILING_OPTIONS = re.compile(r"\s(?:--[a-z]|-C)")
_VARIABLE = re.compile(r"\$\{([A-Z0-9_]+)\}")
# `pip freeze` names an editable install that has no remote only in a comment above it.
_EDITABLE_COMMENT = re.compile(r"# Editable .*\(([\w.-]+)==([^()]*)\)$")
# Linux distributions ship versions such as 0.23ubuntu1, and `pip freeze` prints them.
_LEGACY_VERSION = re.compile(r"([\w.-]+)===?(\d[\w.+!~-]*)")
_LOCATION = re.compile(r"[./~]|[\w+.-]+(:[/\\]|[/\\])|git\+|file:|\S+\.(whl|zip|tar\.gz)($|[\[;\s])")
_TAG = re.compile(r"(?:@|/archive/(?:refs/tags/)?)(?:[a-z]+-)?v?(\d+(?:\.\d+)+(?:(?:a|b|rc)\d+)?)(?![\w-])")
_SHORT_OPTIONS = {"-r": "--requirement", "-c": "--constraint", "-e": "--editable"}
_MISPLACED = re.compile(r"-|[\w.\[\]-]+[<>=~!]=")  # no value of an option: a list's bullet, or a pin
_IGNORED_OPTION = re.compile(r"--[a-z]|-[ifC]")


class Reader:
    """Follows `-r` and `-c`, reading each file once."""

    def __init__(self) -> None:
        self._open: dict[str, Path] = {}
        self._done: set[str] = set()

    def pins(self, path: Path, text: str) -> Iterator[Pin]:
        identity = os.path.realpath(path)
        self._open[identity] = path
        for number, line in _logical_lines(text):
            yield from self.line_pins(line, path, f"{path}:{number}")
        del self._open[identity]
        self._done.add(identity)

    def line_pins(self, line: str, path: Path, where: str) -> Iterator[Pin]:
        if editable := _EDITABLE_COMMENT.match(line[:300]):
            yield installed(editable[1], editable[2], where, from_source=True)
        line = COMMENT.split(line, maxsplit=1)[0].strip()
        if line.startswith("-"):
            for option, value in _options(line, where):
                if option == "--editable":
                    yield _located(value, where)
                else:
                    yield from self.include(_expanded(value), path, where)
        elif line and not CHATTER.match(line):
            yield parse_requirement(_TRAILING_OPTIONS.split(line, maxsplit=1)[0].strip(), where)

    def include(self, name: str, parent: Path, where: str) -> Iterator[Pin]:
        if re.match(r"https?://", name, re.I):
            raise unreadable(where, name, "a local file: audit is offline, so download it and name the copy")
        path = parent.parent / (unquote(name.removeprefix("file://")) if name.startswith("file://") else name)
        try:
            identity = os.path.realpath(path)
        except ValueError:
            raise unreadable(where, name, "a file name") from None
        if identity in self._open:
            cycle = " -> ".join(map(str, [*self._open.values(), path]))
            raise UserError(f"{where}: the files include each other in a cycle ({cycle}); remove this line")
        if len(self._open) >= MAX_DEPTH:
            raise UserError(f"{where}: files are included deeper than the limit of {MAX_DEPTH}")
        if identity not in self._done:
            try:
                text = read_text(path)
            except UserError as error:
                raise UserError(f"{where}: {error}") from error
            yield from self.pins(path, text)


def parse_requirement(written: str, where: str) -> Pin:
    """A PEP 508 requirement, or a bare path or URL."""
    check_length(written, where)
    text = _expanded(written)
    if _LOCATION.match(text):
        return _located(text, where)
    try:
        requirement = Requirement(text)
    except (ValueError, RecursionError):
        if legacy := _LEGACY_VERSION.fullmatch(text):
            return installed(legacy[1], legacy[2], where)
        unset = _VARIABLE.search(text)
        raise unreadable(where, written, f"{unset[1]} to be set" if unset else _EXPECTED) from None
    name, condition = name_on_index(requirement.name), str(requirement.marker or "")
    if requirement.url:
        return replace(_located(requirement.url, where, name), condition=condition)
    return Pin(name, str(requirement.specifier), where, ((requirement.specifier,),), condition=condition)


def _located(location: str, where: str, name: str = "") -> Pin:
    """A wheel's or an sdist's file name gives its version. Anything else is no known release."""
    location, _, marker = location.partition("; ")
    named = re.match(r"([\w.-]+)(\[[^]]*\])? *@ ", location) or re.search(r"[#&]egg=([\w.-]+)", location)
    address = re.split(r"[#?\[;]|/archive/", location.replace("\\", "/"), maxsplit=1)[0].strip()
    filename = unquote(address.rpartition("/")[2])
    if (parsed := parse_filename(filename)) and name in ("", parsed[0]):
        pin = installed(parsed[0], str(parsed[1]), where, condition=marker.strip())
        return replace(pin, standalone=False)
    without_host = re.sub(r"^[\w+.-]+://[^/]*", "", address)
    without_ref = without_host.partition("@")[0] if "://" in address else without_host
    *parents, folder = without_ref.rstrip("/").removesuffix(".git").split("/")
    name = name_on_index(name or (named[1] if named else folder), parents[-1] if parents else "")
    tag = _TAG.search(location)
    near = parse_version(tag[1]) if tag else None
    return Pin(name, "", where, unreleased=FROM_SOURCE, condition=marker.strip(), near=near)


def _expanded(text: str) -> str:
    return _VARIABLE.sub(lambda match: os.environ.get(match[1]) or match[0], text)


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Joins the lines that end in a backslash. A comment line ends the entry, and is never continued."""
    parts: list[str] = []
    for number, line in enumerate([*text.split("\n"), ""], 1):
        comment = line.lstrip().startswith("#")
        if line.rstrip().endswith("\\") and not comment:
            parts.append(line.rstrip()[:-1])
        else:
            yield number - len(parts), "".join([*parts, " " if parts and comment else "", line])
            parts = []


def _options(line: str, where: str) -> Iterator[tuple[str, str]]:
    """The options that name a file or a package, under their long names."""
    check_length(line, where)
    try:
        # A path typed on Windows keeps its separators.
        words = iter(shlex.split(re.sub(r"\\(?=[\w.])", "/", line)))
    except ValueError:
        raise unreadable(where, line, "a closing quote") from None
    for word in words:
        option, _, value = word.partition("=") if word.startswith("--") else (word[:2], "", word[2:])
        option = _SHORT_OPTIONS.get(option, option)
        # pip takes any unambiguous start of a long option.
        full = [name for name in _SHORT_OPTIONS.values() if len(option) > 3 and name.startswith(option)]
        if full:
            if not (value := value or next(words, "")):
                raise unreadable(where, line, f"a value after {one_line(word)}")
            yield full[0], value
        elif not _IGNORED_OPTION.match(word) and _MISPLACED.match(word):
            raise unreadable(where, line, f"an option of pip's, or {_EXPECTED}")

"""What `conda list` prints: its columns, `--export` or `--explicit`."""

import re
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from distrepro.audit.pins.conda import conda_pin, without_bare_repeats
from distrepro.audit.pins.model import FROM_SOURCE, Pin, installed
from distrepro.audit.pins.parsing import COMMENT, check_length, unreadable

_SIGN = re.compile(
    r"^[ \t]*(# This file may be used to create an environment|# packages in environment at|@EXPLICIT"
    r"|[\w.-]+=[\w.+!]+=[\w.+]+[ \t]*$)",
    re.M,
)
_ARCHIVE = re.compile(r"([\w.+-]+)-([^-]+)-[^-]+\.(?:conda|tar\.bz2)")
_DEVELOP = re.compile(r"[=\s](dev_0|<develop>)$")


def is_list(text: str) -> bool:
    return bool(_SIGN.search(text))


def pins(path: Path, text: str) -> list[Pin]:
    found = []
    for number, whole in enumerate(text.split("\n"), 1):
        line, where = COMMENT.split(whole, maxsplit=1)[0].strip(), f"{path}:{number}"
        if line and line != "@EXPLICIT":
            check_length(line, where)
            pin = listed_pin(line, where)
            found.append(replace(pin, rules=(), unreleased=FROM_SOURCE) if _DEVELOP.search(line) else pin)
    return without_bare_repeats(found)


def listed_pin(line: str, where: str) -> Pin:
    if line.startswith("-"):  # pip's `-r FILE` would pass for a package
        raise unreadable(where, line, "a conda package, as in the rest of this file")
    if "/" in line.split()[0] and "::" not in line:
        filename = unquote(line.partition("#")[0].rpartition("/")[2])
        if not (archive := _ARCHIVE.fullmatch(filename)):
            raise unreadable(where, line, "the address of a conda package")
        return installed(archive[1], archive[2], where)
    words = line.split()
    if len(words) > 2 and words[1][0].isalnum() and words[0][-1].isalnum():  # name, version, build, channel
        return conda_pin(" ".join(words[:3]).removesuffix(" <pip>"), where)
    return conda_pin(line, where)

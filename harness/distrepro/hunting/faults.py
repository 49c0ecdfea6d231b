"""Tells from an exception how an example ended. This runs on the ranks, on the standard library."""

import os
import re
import traceback
from collections.abc import Sequence
from typing import Literal

from distrepro.cases.model import NotOffered
from distrepro.hunting.example import Complaint
from distrepro.installation.origins import Places, is_at
from distrepro.ranks.worker.channel import Message
from distrepro.ranks.worker.messages import Note
from distrepro.ranks.worker.rank import error_text, is_ours

FaultKind = Literal["silent", "crash", "refused", "skipped", "unfit", "needs a GPU"]

# What differs between two errors of one cause: quoted names, shapes, and whatever has a digit in it.
_PARTICULARS = re.compile(r"'[^']*'|\"[^\"]*\"|\[[^\]]*\]|\([^)]*\)|\S*\d\S*")
_WORDS_OF_A_CAUSE = 4
_OF_THE_CPU = re.compile(
    r"with Gloo|ProcessGroupGloo.* (does not support|unsupported)|[Bb]ackend gloo does not support"
    r"|not compiled with CUDA|Found no NVIDIA driver|not implemented for '(Half|BFloat16)'"
)
_WAYS = {
    "race": "a race with the call",
    "mismatch": "the ranks call different collectives",
    "stuck": "the ranks do not finish",
}


class Origin(Message):
    """What failures are grouped by: it is equal for those that look alike."""

    way: Literal["none", "complaint", "error", "death", "race", "mismatch", "stuck", "other"] = "none"
    what: str = ""  # a complaint's words, an error's type and gist, or how a rank died
    site: str = ""  # a file and a line

    def __str__(self) -> str:
        what = _WAYS.get(self.way, self.what)
        return f"{what} at {self.site}" if self.site else what


class Fault(Note):
    rank: int
    kind: FaultKind
    origin: Origin


def classify(
    error: BaseException, hunt_folders: Sequence[str], places: Places, refusals: str
) -> tuple[FaultKind, Origin]:
    """`places` are those of the package under test."""
    if isinstance(error, NotOffered):
        return "skipped", Origin("error", str(error))
    chain = [error]
    while chain[-1].__cause__ and chain[-1].__cause__ not in chain:
        chain.append(chain[-1].__cause__)
    frames = [frame for link in chain for frame in _frames(link)]
    own = [is_ours(file) or any(is_at(file, folder) for folder in hunt_folders) for file, _ in frames]
    if isinstance(error, AssertionError) and own[len(_frames(error)) - 1]:
        if error.args and isinstance(error.args[0], Complaint):
            return "silent", Origin("complaint", error.args[0].what)
        return "silent", Origin("error", "an assertion fails", _innermost(_frames(error), {}))
    for link in chain:
        if _OF_THE_CPU.search(str(link)):
            return "needs a GPU", Origin("error", _gist(link))
        if isinstance(link, NotImplementedError) or (refusals and re.search(refusals, error_text(link))):
            return "refused", Origin("error", _gist(link))
    # Compiled code has no frames, and raises RuntimeError.
    if all(own) and not isinstance(error, RuntimeError):
        return "unfit", Origin("error", error_text(error)[:200], _innermost(frames, {}))
    return "crash", Origin("error", _gist(chain[-1]), _innermost(frames, places))


def _frames(error: BaseException) -> list[tuple[str, int]]:
    return [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]


def _gist(error: BaseException) -> str:
    words = _PARTICULARS.sub("", str(error)[:1000].partition("\n")[0]).split()
    return " ".join([f"{type(error).__name__}:", *words[:_WORDS_OF_A_CAUSE]]).removesuffix(":")


def _innermost(frames: Sequence[tuple[str, int]], places: Places) -> str:
    for file, line in reversed(frames):
        for place in (place for paths in places.values() for place in paths):
            if is_at(file, place):
                return f"{os.path.relpath(file, os.path.dirname(place))}:{line}"
    return f"{os.path.basename(frames[-1][0])}:{frames[-1][1]}"

"""Compares the numbers that runs have printed, leaving out those of time and memory."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from distrepro.text import printable

_NUMBER = re.compile(r"(?<![\w.])-?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan|inf)\b", re.IGNORECASE)
_OF_MACHINE = re.compile(
    r"""
    \d{4}[-/]\d\d[-/]\d\d | \d+:\d\d(:\d\d)?([.,]\d+)?
    | [\d.]+[ ]?(ms|s|secs?|seconds|min|\w*/s(ec)?|[MG]i?B)\b
    | (?<![a-z])(mem|memory|rss|ram)(?![a-z])
      ([^a-z] | us(ed|age) | peak | max | free | total | alloc[a-z]* | reserved | percent | [KMG]i?B)*
    | (time|elapsed|eta|speed|throughput|per_sec|/sec|took|duration|\bdt\b|mfu|\bdata\b|\bpid\b)
      [\w'"\ ]{0,12}?[:=]?[\ '"]*\d[\d.e+-]*([ ]\([ ]*[\d.]+\))?
    """,
    re.IGNORECASE | re.VERBOSE,
)
_PROGRESS_BAR = re.compile(r"\d%\||it/s|s/it")


class Difference(NamedTuple):
    line: str
    before: str
    after: str


def _numbers(output: str) -> dict[tuple[str, int, int], tuple[str, str]]:
    """Each with its line. A number's key is the line's wording, which of such lines it is, and its place."""
    found = {}
    seen: Counter[str] = Counter()
    for raw in re.split(r"[\r\n]", output):
        line = printable(raw[:2000])
        if _PROGRESS_BAR.search(line):
            continue
        rest = _OF_MACHINE.sub("", line)
        wording = "".join(_NUMBER.sub("#", rest).split())
        seen[wording] += 1
        for place, number in enumerate(_NUMBER.findall(rest)):
            found[wording, seen[wording], place] = number, line
    return found


def difference(befores: Sequence[str], afters: Sequence[str], tolerance: float = 0) -> Difference | None:
    """The first number that is the same in all `befores`, and another one in all `afters`."""
    first, *others = map(_numbers, befores)
    changed, *repeats = map(_numbers, afters)
    for key, (before, line) in first.items():
        after = changed.get(key, (before,))[0]
        is_steady = all(each.get(key, ("",))[0] == before for each in others) and all(
            each.get(key, ("",))[0] == after for each in repeats
        )
        if (
            is_steady
            and before != after
            and not abs(float(before) - float(after)) <= tolerance * abs(float(before))
        ):
            return Difference(line, before, after)
    return None

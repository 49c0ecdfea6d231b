"""Joins results files, such as the shards of one matrix. Recording merges in the same way."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from packaging.utils import InvalidName, canonicalize_name
from packaging.version import Version

from distrepro.results import storage
from distrepro.results.model import Result
from distrepro.results.ranges import release_version


def merge_files(paths: Sequence[Path], note: Callable[[str], None]) -> tuple[list[Result], dict[str, Any]]:
    """The files' results, and those of their other fields on which they do not disagree.

    Hunts' candidates add up.
    """
    results: list[Result] = []
    fields: dict[str, Any] = {}
    disputed = set()
    candidates: dict[str, Any] | None = None
    for path in paths:
        found, others = storage.load_document(path)
        results += found
        if isinstance(others.get("candidates"), list):
            candidates = (candidates or {}) | {json.dumps(each): each for each in others.pop("candidates")}
        disputed |= {name for name, value in others.items() if fields.setdefault(name, value) != value}
    for name in sorted(disputed):
        del fields[name]
        note(f'the files disagree on "{name}", so the report leaves it out')
    return merge(results), fields if candidates is None else {**fields, "candidates": [*candidates.values()]}


def merge(results: Iterable[Result]) -> list[Result]:
    """Drops copies, and what a run has since settled. Runs that disagree are all kept."""
    spots: dict[object, dict[str, Result]] = defaultdict(dict)
    for result in map(_with_canonical_package, results):
        version = release_version(result) or result.version
        spot = result.package, result.case, version, result.commit, result.world_size
        spots[spot].setdefault(json.dumps(result.to_json(), sort_keys=True), result)
    kept = []
    for group in spots.values():
        runs = [result for result in group.values() if is_decided_run(result)]
        kept += [result for _, result in sorted(group.items()) if not _is_settled(result, runs)]
    # Commits have no order that results tell, so they keep the one they came in.
    return sorted(kept, key=_order)


def _with_canonical_package(result: Result) -> Result:
    try:
        return replace(result, package=canonicalize_name(result.package.strip(), validate=True))
    except InvalidName:
        return result


def is_decided_run(result: Result) -> bool:
    return not result.inferred and result.verdict != "inconclusive"


def _is_settled(result: Result, runs: Sequence[Result]) -> bool:
    if result.inferred:
        return bool(runs)
    return result.verdict == "inconclusive" and any(_is_retry(run, result) for run in runs)


def _is_retry(run: Result, failed: Result) -> bool:
    """With no date to tell which came first, only a failure to start gives way: any other may be a race."""
    later = run.date > failed.date > "" or (bool(failed.obstacle) and run.date >= failed.date)
    return later and all(run.environment.get(key) == value for key, value in failed.environment.items())


def _order(result: Result) -> tuple[str, str, bool, Version, int]:
    version = release_version(result)
    return result.package, result.case, version is None, version or Version("0"), result.world_size

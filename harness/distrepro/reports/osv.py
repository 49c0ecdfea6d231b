"""Results as OSV records (https://ossf.github.io/osv-schema/), one file a case."""

import hashlib
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

from packaging.utils import canonicalize_name
from packaging.version import Version

from distrepro.cases.model import CaseFile, case_file, is_intended
from distrepro.errors import UserError
from distrepro.files import write_atomically
from distrepro.reports import markdown
from distrepro.reports.grid import later_releases
from distrepro.reports.terminal import remedies_summary
from distrepro.results import ranges
from distrepro.results.model import Result
from distrepro.results.ranges import Release
from distrepro.text import one_line

SCHEMA_VERSION = "1.7.0"
PREFIX = "x_distrepro-"


def write(folder: Path, results: Sequence[Result], cases: Mapping[str, CaseFile]) -> None:
    if folder.exists() and not folder.is_dir():
        raise UserError(f"OSV is one file a case, and {folder} is not a folder; give --output a folder")
    folder.mkdir(parents=True, exist_ok=True)
    for record in records(results, cases):
        write_atomically(folder / f"{record['id']}.json", json.dumps(record, indent=2) + "\n")


def records(results: Sequence[Result], cases: Mapping[str, CaseFile]) -> Iterator[dict[str, Any]]:
    known, later = ranges.versions_by_package(results), later_releases(results)
    by_id: dict[str, dict[str, list[Result]]] = defaultdict(dict)
    for (package, case_id), group in ranges.by_case(results).items():
        by_id[case_id][package] = group
    for case_id, packages in by_id.items():
        file = next(filter(None, (case_file(cases, package, case_id) for package in packages)), None)
        histories = [
            _history(name, group, known[name] | later[name], is_intended(file))
            for name, group in packages.items()
        ]
        record = {
            "schema_version": SCHEMA_VERSION,
            "id": _record_id(case_id),
            "modified": _modified(itertools.chain(*packages.values())),
            "summary": one_line(file.case.title if file else case_id),
            "details": "\n\n".join([*_description(file), *map(markdown.text, histories)]),
            "affected": [_affected(name, group, known[name]) for name, group in packages.items()],
            "database_specific": {"case": case_id, **({"kind": file.case.kind} if file else {})},
        }
        if file and file.case.link:
            record["references"] = [{"type": "REPORT", "url": quote(file.case.link, safe=":/?#=%&@+,;")}]
        yield record


def _record_id(case_id: str) -> str:
    """It names a file too. Where a script's name has to change for that, a hash keeps it unique."""
    safe = re.sub(r"[^a-z0-9_.-]", "_", case_id.lower())[:100]
    if safe != case_id:
        safe += "-" + hashlib.sha256(ascii(case_id).encode()).hexdigest()[:8]
    return PREFIX + safe


def _modified(results: Iterable[Result]) -> str:
    """The newest run's time, so that the same results give the same file."""
    times = []
    for result in results:
        with suppress(ValueError, OverflowError):
            time = datetime.fromisoformat(result.date)
            times.append(time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC))
    return max(times, default=datetime.now(UTC)).isoformat(timespec="seconds").replace("+00:00", "Z")


def _description(file: CaseFile | None) -> list[str]:
    if not file:
        return []
    facts = {
        "Trigger": markdown.text(file.case.when),
        "Harm": markdown.text(file.case.harm),
        "Our patch": markdown.code(file.fix_line or ""),
        "Workaround": markdown.text(file.case.workaround),
        "Only with": markdown.code(", ".join(file.case.only_with)),
        "Upstream": file.report_note,
    }
    return [f"{name}: {fact}" for name, fact in facts.items() if fact]


def _history(package: str, results: Sequence[Result], known: Iterable[Version], intended: bool) -> str:
    parts = [ranges.describe(results, known, intended), remedies_summary(results)]
    return f"{package}: {'; '.join(filter(None, parts))}."


def _affected(package: str, results: Sequence[Result], known: Iterable[Version]) -> dict[str, Any]:
    releases = ranges.releases(results, known)
    name = canonicalize_name(package)
    inferred = [release for release in releases if release.inferred and release.verdict == "affected"]
    undecided = [release for release in releases if release.verdict in ("inconclusive", ranges.NOT_RUN)]
    return {
        "package": {
            "ecosystem": "PyPI",
            "name": name,
            "purl": f"pkg:pypi/{quote(name, '', errors='replace')}",
        },
        "ranges": list(_ranges(releases)),
        "versions": [str(release.version) for release in releases if release.affected],
        "database_specific": {
            "inferred_affected": [str(release.version) for release in inferred],
            "not_decided": [str(release.version) for release in undecided],
        },
    }


def _ranges(releases: Sequence[Release]) -> Iterator[dict[str, Any]]:
    """A range lasts until a release has run clear. `last_affected` 2.16.0 would leave out 2.16.0+cu130."""
    decided = [release for release in releases if release.affected or release.clear]
    spans = [next(members) for _, members in itertools.groupby(decided, lambda release: release.affected)]
    for first, following in itertools.zip_longest(spans, spans[1:]):
        if first.affected:
            end = [{"fixed": str(following.version)}] if following else []
            yield {"type": "ECOSYSTEM", "events": [{"introduced": str(first.version)}, *end]}

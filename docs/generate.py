"""Writes docs/cases.md, the README's table and pyproject.toml's extras.

Run it after recording results, or editing a case or a package's record. With --check it only fails if a
file is stale.
"""

import argparse
import json
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from distrepro.cases.catalog import load_catalog
from distrepro.cases.model import CaseFile
from distrepro.errors import UserError
from distrepro.files import write_atomically
from distrepro.frameworks import known_packages
from distrepro.grouping import grouped
from distrepro.reports.markdown import code, link, table, text
from distrepro.reports.terminal import fix_summary
from distrepro.results import ranges
from distrepro.results.model import Result
from distrepro.results.recorded import load_recorded
from distrepro.text import count

INTRODUCTION = """\
<!-- Written by docs/generate.py. Edit the case files in repros/ instead. -->

# The cases

Each case is a real bug, run against its package's releases. *Silent* bugs give wrong results and no error.
*Absent* means that the release lacks the component, and *inconclusive* that the run decided nothing.
Releases outside a case's ranges were not run. `distrepro report --format html --output report.html` gives
every run's evidence and environment."""


@dataclass(frozen=True)
class Entry:
    file: CaseFile
    history: str
    results: Sequence[Result]

    @property
    def fix(self) -> str:
        if not self.file.fix_line:
            return "none"
        return fix_summary(self.results).removeprefix("the fix ").removeprefix("is ") or "not run"


def entries() -> list[Entry]:
    catalog, recorded = load_catalog(), load_recorded()
    if catalog.refused:
        raise catalog.refused[0]
    groups, known = ranges.by_case(recorded), ranges.versions_by_package(recorded)
    found = []
    for file in sorted(catalog.cases.values(), key=lambda file: (file.package, file.id)):
        results = groups.get((file.package, file.id), [])
        found.append(Entry(file, ranges.describe(results, known[file.package]), results))
    return found


def catalogue(found: Sequence[Entry]) -> str:
    blocks = [INTRODUCTION]
    for package, members in grouped(found, lambda entry: entry.file.package).items():
        blocks += [f"## {text(package)}", coverage(package, members)]
        blocks += [block for entry in members for block in section(entry)]
    return "\n\n".join(blocks) + "\n"


def coverage(package: str, members: Sequence[Entry]) -> str:
    run = [result for entry in members for result in entry.results if not result.inferred]
    if not (versions := sorted(ranges.versions_by_package(run)[package])):
        return "No results are recorded."
    sizes = " and ".join(map(str, sorted({result.world_size for result in run})))
    span = f"{versions[0]} to {versions[-1]}" if versions[1:] else versions[0]
    return f"Run on {count(len(versions), 'release')} ({span}), on {sizes} ranks."


def section(entry: Entry) -> Iterator[str]:
    file, case = entry.file, entry.file.case
    affected = [release for release in ranges.releases(entry.results) if release.affected]
    source = [link(file.path.name, f"../repros/{file.path.name}")]
    facts = {
        "Trigger": text(case.when),
        "Harm": text(case.harm),
        "Releases": text(entry.history),
        "Seen": code(affected[-1].results[0].detail) if affected else "",
        "Our fix": f"{code(file.fix_line)} ({text(entry.fix)})" if file.fix_line else "none",
        "Source": ", ".join(source + ([link("the upstream report", case.link)] if case.link else [])),
    }
    yield f"### {file.id}"
    yield f"**{text(case.title)}** ({case.kind})"
    yield file.description  # written with Markdown's backticks
    yield "\n".join(f"- {name}: {fact}" for name, fact in facts.items() if fact)


def filled(path: Path, start: str, text: str) -> str:
    """The file, with `text` between the line `start` and the matching end line."""
    end = start.replace(":start", ":end")
    before, has_start, rest = path.read_text("utf-8").partition(start)
    _, has_end, after = rest.partition(end)
    if not (has_start and has_end):
        raise UserError(f"{path.name} needs the lines {start} and {end}, in that order")
    return f"{before}{start}\n{text}\n{end}{after}"


def overview(found: Sequence[Entry]) -> str:
    rows = [
        [
            link(entry.file.id, "docs/cases.md#" + re.sub(r"[^\w-]", "", entry.file.id)),
            f"{text(entry.file.case.title)} ({entry.file.case.kind})",
            text(entry.history),
            text(entry.fix),
        ]
        for entry in found
    ]
    return table(["case", "bug", "releases", "our fix"], rows)


def main(arguments: Sequence[str], root: Path) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing; fail if a file is stale")
    check = parser.parse_args(arguments).check
    try:
        found, readme, project = entries(), root / "README.md", root / "pyproject.toml"
        extras = [f"{each.name} = {json.dumps(each.extra)}" for each in known_packages() if each.extra]
        wanted = {
            root / "docs" / "cases.md": catalogue(found),
            readme: filled(readme, "<!-- recorded:start -->", overview(found)),
            project: filled(project, "# packages:start", "\n".join(extras)),
        }
        stale = [path for path in wanted if not path.exists() or path.read_text("utf-8") != wanted[path]]
        for path in stale:
            if check:
                print(f"{path.relative_to(root)} is stale: run `python docs/generate.py`", file=sys.stderr)
            else:
                write_atomically(path, wanted[path])
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 1 if check and stale else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:], Path(__file__).resolve().parents[1]))

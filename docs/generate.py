"""Writes docs/cases.md and the README's table.

Run it after recording results, or editing a case or a package's record. With --check it only fails if a
file is stale.
"""

import argparse
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from distrepro.cases.catalog import load_catalog
from distrepro.cases.model import CaseFile, is_intended
from distrepro.errors import UserError
from distrepro.files import write_atomically
from distrepro.grouping import grouped
from distrepro.reports.markdown import code, link, table, text
from distrepro.reports.terminal import fix_summary
from distrepro.results import ranges
from distrepro.results.model import Result
from distrepro.results.storage import load_recorded
from distrepro.text import count

INTRODUCTION = """\
<!-- Written by docs/generate.py. Edit the case files in repros/ instead. -->

# The cases

Each case is a real bug, run against its package's releases. *Silent* bugs give wrong results and no error.
*Absent* means that the release lacks the component, and *inconclusive* that the run decided nothing.
An *inferred* release was not run, and lies between two that gave the same verdict. Releases outside a case's
ranges were not run. "Fixed" is upstream's doing; *our patch* is [applied in your script](fixes.md).
`distrepro report --format html --output report.html` gives every run's evidence and environment."""

HUNTED = """\
## Found by the hunts

[`distrepro hunt`](hunts.md) found these. "No report found" means that a search of upstream's tracker found
none, which does not prove that the bug is new. `distrepro export ID` writes a script to paste into a report.\
"""

# For the README: silent, open, and met in ordinary use. One that a release has fixed drops out.
WORST = (
    "accelerate-4359",
    "accelerate-dispatch-dataset-state",
    "deepspeed-warm-start-undone",
    "torch-139735",
    "torch-dtensor-mean-loss-gradient",
    "transformers-47688",
    "transformers-48805",
)


@dataclass(frozen=True)
class Entry:
    """One case on one package."""

    file: CaseFile
    history: str
    is_open: bool
    results: Sequence[Result]

    @property
    def link(self) -> str:
        return link(self.file.id, "#" + re.sub(r"[^\w-]", "", self.file.id))

    @property
    def title(self) -> str:
        return f"{text(self.file.case.title)} ({self.file.case.kind})"

    @property
    def report(self) -> str:
        case = self.file.case
        return link("the upstream report", case.link) if case.link else self.file.report_note


def entries() -> list[Entry]:
    catalog, recorded = load_catalog(), load_recorded()
    if catalog.refused:
        raise catalog.refused[0]
    groups, known = ranges.by_case(recorded), ranges.versions_by_package(recorded)
    found = []
    for file in sorted(catalog.select(), key=lambda file: (file.package, file.id)):
        results, published = groups.get((file.package, file.id), []), known[file.package]
        history = ranges.describe(results, published, is_intended(file))
        found.append(Entry(file, history, ranges.is_open(results, published, is_intended(file)), results))
    return found


def by_package(found: Sequence[Entry]) -> dict[str, list[Entry]]:
    return grouped(found, lambda entry: entry.file.package)


def catalogue(found: Sequence[Entry]) -> str:
    blocks = [INTRODUCTION]
    if hunted := [entry for entry in found if entry.file.case.found_by]:
        rows = [[e.link, e.title, code(e.file.case.found_by), e.report] for e in hunted]
        blocks += [HUNTED, table(["case", "bug", "hunt", "report"], rows)]
    for package, members in by_package(found).items():
        blocks += [f"## {text(package)}", coverage(members)]
        for entry in members:
            if entry.file.id.startswith(package):
                blocks += section(entry)
            else:  # it is described under the package's other name
                blocks.append(f"{entry.link}: {text(entry.history)}.")
    return "\n\n".join(blocks) + "\n"


def releases_run(members: Sequence[Entry]) -> str:
    run = [result for entry in members for result in entry.results if not result.inferred]
    if not (versions := sorted(ranges.versions_by_package(run)[members[0].file.package])):
        return "no release"
    span = f"{versions[0]} to {versions[-1]}" if versions[1:] else versions[0]
    return f"{count(len(versions), 'release')} ({span})"


def coverage(members: Sequence[Entry]) -> str:
    sizes = sorted({result.world_size for entry in members for result in entry.results})
    if not sizes:
        return "No results are recorded."
    return f"Run on {releases_run(members)}, on {' and '.join(map(str, sizes))} ranks."


def section(entry: Entry) -> Iterator[str]:
    file, case = entry.file, entry.file.case
    affected = [release for release in ranges.releases(entry.results) if release.affected]
    patch = fix_summary(entry.results).removeprefix("our patch ").removeprefix("is ") or "not run"
    tried = ranges.Runs(tuple(entry.results)).workaround.replace("none", "not run")
    source = link(file.path.name, f"../repros/{file.path.parent.name}/{file.path.name}")
    facts = {
        "Trigger": prose(case.when),
        "Harm": prose(case.harm),
        "Features": ", ".join(map(code, case.features)),
        "Releases": text(entry.history),
        "Seen": code(affected[-1].results[0].detail) if affected else "",
        "Our patch": f"{code(file.fix_line)} ({text(patch)})"
        if file.fix_line
        else case.no_patch and f"none. {prose(case.no_patch)}",
        "Workaround": case.workaround and f"{prose(case.workaround)} ({tried})",
        "Source": "; ".join(filter(None, [source, entry.report])),
    }
    yield f"### {file.id}"
    yield f"**{text(case.title)}** ({case.kind})"
    yield file.description  # written with Markdown's backticks
    yield "\n".join(f"- {name}: {fact}" for name, fact in facts.items() if fact)


def prose(sentence: str) -> str:
    """Escaped, but for what the case's author put in backticks."""
    return re.sub(r"`[^`]+`|[^`\s]+", lambda part: part[0] if "`" in part[0] else text(part[0]), sentence)


def filled(path: Path, start: str, text: str) -> str:
    """The file, with `text` between the line `start` and the matching end line."""
    end = start.replace(":start", ":end")
    before, has_start, rest = path.read_text("utf-8").partition(start)
    _, has_end, after = rest.partition(end)
    if not (has_start and has_end):
        raise UserError(f"{path.name} needs the lines {start} and {end}, in that order")
    return f"{before}{start}\n{text}\n{end}{after}"


def overview(found: Sequence[Entry]) -> str:
    """A row a package, and the worst open bugs."""
    rows = [
        [
            link(package, f"#{package}"),
            str(len(members)),
            str(sum(entry.is_open for entry in members)),
            releases_run(members),
        ]
        for package, members in by_package(found).items()
    ]
    blocks = [
        f"The [catalogue](docs/cases.md) has {count(len({entry.file.id for entry in found}), 'case')}. "
        "A bug is *open* if the newest release that was run has it, "
        "unless upstream calls it intended.",
        table(["package", "cases", "open", "run on"], rows),
    ]
    if worst := [entry for entry in found if entry.file.id in WORST and entry.is_open]:
        blocks.append("Some of the worst open bugs, which all give wrong results and no error:")
        blocks.append("\n".join(f"- {entry.link}: {text(entry.file.case.title)}." for entry in worst))
    return "\n\n".join(blocks).replace("](#", "](docs/cases.md#")


def main(arguments: Sequence[str], root: Path) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing; fail if a file is stale")
    check = parser.parse_args(arguments).check
    try:
        found, readme = entries(), root / "README.md"
        wanted = {
            root / "docs" / "cases.md": catalogue(found),
            readme: filled(readme, "<!-- recorded:start -->", overview(found)),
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

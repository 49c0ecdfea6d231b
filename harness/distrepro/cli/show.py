import shutil
import textwrap
from collections.abc import Sequence
from pathlib import Path

import click

from distrepro.cases.model import is_intended
from distrepro.cli import options
from distrepro.results import ranges
from distrepro.results.storage import load_recorded
from distrepro.text import one_line, printable


@click.command("show")
@click.argument("case_id", metavar="ID")
@options.cases
def command(case_id: str, case_folders: Sequence[Path]) -> None:
    """Describe a case, and say which releases have its bug."""
    file = options.open_catalog(case_folders).get(case_id)
    case, recorded = file.case, load_recorded()
    by_case, published = ranges.by_case(recorded), ranges.versions_by_package(recorded)
    own = {each.package: by_case.get((each.package, case_id), []) for each in file.on_each_package()}
    histories = [
        (f"{package}: " if file.twins else "")
        + ranges.describe(results, published[package], is_intended(file))
        for package, results in own.items()
        if results
    ]
    facts = {
        "kind": case.kind,
        "when": case.when,
        "harm": case.harm,
        "features": ", ".join(case.features),
        "at fault": case.at_fault,
        "symptom": case.symptom,
        "needs": ", ".join([case.package, *case.installs]),
        "releases": "; ".join(histories) or "none recorded; `distrepro matrix` finds them",
        "our patch": file.fix_line
        or ("the case's own `fix()`" if file.fix else f"none. {case.no_patch}".strip(". ")),
        "workaround": case.workaround,
        "found by": case.found_by and f"distrepro hunt {case.found_by}",
        "report": case.link or file.report_note,
        "intended": case.intended,
        "file": str(file.path),
    }
    width = min(shutil.get_terminal_size().columns, 100)
    paragraphs = [textwrap.fill(part, width) for part in printable(file.description).split("\n\n")]
    rows = [f"{name:<10} {one_line(value, 2000)}" for name, value in facts.items() if value]
    click.echo("\n\n".join([f"{case.id}: {one_line(case.title)}", *paragraphs, "\n".join(rows)]))

"""The Markdown of an issue about one case, for a person to read and to file."""

import re
from collections.abc import Iterator, Sequence

from distrepro.cases.code.export import command_for, export_case, results_for, world_size_of
from distrepro.cases.model import Case, CaseFile
from distrepro.frameworks import package as package_record
from distrepro.reports.markdown import code, link, text
from distrepro.results import ranges
from distrepro.results.model import Result
from distrepro.text import one_line, printable

_FRAME = re.compile(r'^ *File "(?:[^"]*/site-packages/)?([^"/][^"]*)", line (\d+), in (\S+)', re.M)


def render(file: CaseFile, results: Sequence[Result]) -> str:
    case, run = file.case, results_for(file.case, results)
    in_order = [each for release in ranges.releases(run) for each in release.results]
    shown = next((each for each in reversed([*run, *in_order]) if each.verdict == "affected"), None)
    blocks = [
        f"# {text(case.title)}",
        f"**When:** {text(case.when)}",
        f"**What goes wrong:** {text(case.harm)}",
        f"Reported before: {link(case.link, case.link)}" if case.link else "",
        "## Expected and got",
        "Expected: the script below ends without an error, since it asserts only the right result.",
        *_got(case, shown),
        "## Releases",
        f"{text(case.package)}: {text(ranges.describe(run, intended=bool(case.intended)))}. "
        f"Run on the CPU, on {world_size_of(case)} ranks."
        + (f" It needs {code(', '.join(case.only_with))} too." if case.only_with else ""),
        "## Cause",
        printable(file.description),  # written with Markdown's backticks
        *_at_fault(case, shown),
        f"**Workaround:** {text(case.workaround)}" if case.workaround else "",
        "## To reproduce",
        _fenced(command_for(case), "sh"),
        _fenced(export_case(file, results), "python"),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _got(case: Case, shown: Result | None) -> Iterator[str]:
    if not shown:
        yield "Got: no run that showed the bug is on record. Run the script, and paste its error here."
        return
    place = f"commit {shown.commit[:10]}" if shown.commit else shown.version
    beside = ", ".join(f"{name} {value}" for name, value in shown.environment.items())
    yield text(f"Got, on {case.package} {place}{f' ({beside})' if beside else ''}:")
    yield _fenced(one_line(shown.evidence.partition("\n")[0] or shown.detail, 1000), "text")


def _at_fault(case: Case, shown: Result | None) -> Iterator[str]:
    if case.at_fault:
        module, _, name = case.at_fault.partition(":")
        yield f"The fault is in {code(name)}, in {code(module.replace('.', '/') + '.py')}."
    modules = package_record(case.package).modules or [case.package.replace("-", "_")]
    first_error = shown.evidence.partition("\nAlso rank")[0] if shown and case.kind == "crash" else ""
    if frames := [each for each in _FRAME.findall(first_error) if each[0].partition("/")[0] in modules]:
        path, line, function = frames[-1]
        yield f"That release raises at {code(f'{path}:{line}')}, in {code(function)}."


def _fenced(content: str, language: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", content)), default=0))
    return f"{fence}{language}\n{content.rstrip()}\n{fence}"

"""Results as one page that needs no other file and no network."""

import base64
import datetime
import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args, get_type_hints

import jinja2
from jinja2.utils import htmlsafe_json_dumps
from markupsafe import Markup

from distrepro.cases.features import FEATURES
from distrepro.cases.model import Case, CaseFile
from distrepro.reports.answers import answers
from distrepro.reports.grid import Grid, first_changed, grids, repeat_command, totals
from distrepro.results.model import Result
from distrepro.results.setups import backend_of
from distrepro.text import count, printable

MANY_CELLS = 5000  # beyond these, the browser lays out only the rows near the window

_TEMPLATES = Path(__file__).with_name("templates")
_SCRIPTS = ("dom.js", "question.js", "answers.js", "grid.js", "panel.js", "filters.js")
_SYMBOLS = {"affected": "\u2715", "not-affected": "\u2713", "absent": "\u2013", "inconclusive": "?"}
_MEANINGS = {
    "affected": "A run showed the bug.",
    "not affected": "A run showed the right result.",
    "absent": "The release lacks the feature that has the bug.",
    "inconclusive": "The run decided nothing, and its cell says why. The release may be broken too.",
    "clear": "Not affected, or absent. It may have bugs for which there is no case.",
    "may be affected": "No run decided, and a neighbour has the bug, or it depends on another package.",
    "open": "The newest release that was run has the bug, and upstream has not called it intended.",
    "silent": "The bug gives a wrong result and no error. The other kinds are crash and hang.",
    "our patch": "A fix that your script applies as it starts. It holds if the case passes with it.",
    "workaround": "What to do in place of a patch. It holds if the case passes that way.",
}


def render(results: Sequence[Result], cases: Mapping[str, CaseFile], fields: Mapping[str, Any]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        anchor=_anchor,
        code_spans=re.compile("`([^`]+)`").split,
        facts=_facts,
        repeat_command=repeat_command,
        run_heading=_run_heading,
    )
    style = (_TEMPLATES / "report.css").read_text("utf-8")
    script = "\n".join((_TEMPLATES / name).read_text("utf-8") for name in _SCRIPTS)
    arranged = grids(results, cases)
    used = {name for grid in arranged for row in grid.rows if row.case for name in row.case.features}
    return environment.get_template("report.html").render(
        grids=arranged,
        answers=htmlsafe_json_dumps(answers(results, cases, arranged), separators=(",", ":")),
        is_large=sum(len(grid.rows) * len(grid.columns) for grid in arranged) > MANY_CELLS,
        example=_example(arranged),
        kinds=get_args(get_type_hints(Case)["kind"]),
        totals=totals(results),
        today=datetime.datetime.now(datetime.UTC).date().isoformat(),
        hardware=_hardware(results),
        meanings=_MEANINGS,
        features={name: each for name, each in FEATURES.items() if name in used},
        first_changed=first_changed(fields),
        symbols=_SYMBOLS,
        style=Markup(style),
        script=Markup(script),
        # Beside the escaping: the browser runs nothing but these two, and loads nothing.
        policy=f"default-src 'none'; style-src {_hash_source(style)}; script-src {_hash_source(script)}",
    )


def _hardware(results: Sequence[Result]) -> str:
    on_gpus = sum(backend_of(result) == "nccl" for result in results)
    if not on_gpus:
        return "All runs were on the CPU, so they say nothing of bugs that need a GPU."
    return f"{count(on_gpus, 'run')} used GPUs, and any others the CPU."


def _example(arranged: Sequence[Grid]) -> str:
    """A release to type, from the package with the most cases."""
    grid = max(arranged, key=lambda grid: len(grid.rows), default=None)
    releases = [column for column in grid.columns if column[:1].isdigit()] if grid else []
    return f"{grid.package}=={releases[-1]}" if grid and releases else "package==1.2.3"


def _run_heading(result: Result, file: CaseFile | None) -> str:
    heading = f"{result.verdict.replace('-', ' ')} on {count(result.world_size, 'rank')}"
    if result.inferred:
        return f"{heading}: inferred from its neighbours, not run"
    parts = [heading]
    if (result.verdict, result.fix) == ("not-affected", "holds"):
        parts.append("our patch is not needed, and does no harm")
    for name, outcome, exists in (
        ("our patch", "" if parts[1:] else result.fix, file and file.fix),
        ("the workaround", result.workaround, file and file.case.workaround),
    ):
        if outcome in ("holds", "broken"):
            parts.append(f"{name} {'holds' if outcome == 'holds' else 'is broken'}")
        elif exists and result.verdict == "affected":
            parts.append(f"{name} was not run")
    return "; ".join(parts)


def _facts(result: Result) -> str:
    environment = [f"{name} {value}" for name, value in result.environment.items()]
    return " \u00b7 ".join(
        filter(None, [result.date, result.commit and f"commit {result.commit}", *environment])
    )


def _anchor(*names: str) -> str:
    """The same from one report to the next, so that a link to a cell lasts."""
    return hashlib.sha256(ascii(names).encode()).hexdigest()[:12]


def _hash_source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"

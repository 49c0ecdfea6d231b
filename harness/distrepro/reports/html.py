"""Results as one page that needs no other file and no network."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from distrepro.cases.model import CaseFile
from distrepro.reports.grid import first_changed, grids, repeat_command, totals
from distrepro.results.model import Result
from distrepro.text import printable

_TEMPLATES = Path(__file__).with_name("templates")
_SYMBOLS = {"affected": "\u2715", "not-affected": "\u2713", "absent": "\u2013", "inconclusive": "?"}


def render(results: Sequence[Result], cases: Mapping[str, CaseFile], fields: Mapping[str, Any]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    style, script = ((_TEMPLATES / name).read_text("utf-8") for name in ("report.css", "report.js"))
    return environment.get_template("report.html").render(
        grids=grids(results, cases),
        totals=totals(results),
        first_changed=first_changed(fields),
        symbols=_SYMBOLS,
        anchor=_anchor,
        repeat_command=repeat_command,
        style=Markup(style),
        script=Markup(script),
        # Beside the escaping: the browser runs nothing but these two, and loads nothing.
        policy=f"default-src 'none'; style-src {_hash_source(style)}; script-src {_hash_source(script)}",
    )


def _anchor(*names: str) -> str:
    """The same from one report to the next, so that a link to a cell lasts."""
    return hashlib.sha256(ascii(names).encode()).hexdigest()[:12]


def _hash_source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"

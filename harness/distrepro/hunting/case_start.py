"""Writes a candidate out as the start of a case."""

import hashlib
import json
import re
from pathlib import Path
from string import Template

from distrepro.cases.skeleton import write_case_file
from distrepro.hunting.candidates import Candidate
from distrepro.hunting.example import CHECK_RACES, DEVICES, RANKS, WORLD_OPTIONS, Option
from distrepro.hunting.report import HuntReport, options_text
from distrepro.ranks.limits import DEFAULT_RANKS

_TEMPLATE = Path(__file__).parent / "templates" / "case_start.txt"
_HARMS = {"silent": "A wrong result, and no error.", "crash": "The run fails.", "hang": "The run hangs."}


def write_case_start(report: HuntReport, candidate: Candidate, folder: Path) -> Path | None:
    """None if its file exists, which may have been edited since."""
    hunt, failure = report.hunt, candidate.failure
    mark = hashlib.sha256(json.dumps([hunt.name, failure.options]).encode()).hexdigest()[:8]
    case_id = f"{hunt.package}-hunt-{mark}"
    control = report.space.named({}) if candidate.control is None else candidate.control
    values = {
        "id": case_id,
        "package": hunt.package,
        "title": failure.cause,
        "kind": failure.kind,
        "when": f"In the {hunt.name} hunt: {options_text(failure.options)}.",
        "harm": _HARMS[failure.kind],
        "symptom": _symptom(candidate),
        "requires": list(hunt.requires),
        "world_size": failure.options.get(RANKS, DEFAULT_RANKS),
        "framework": hunt.framework or "torch",
        "devices": failure.options.get(DEVICES, report.space.options.get(DEVICES, Option(1)).values[0]),
        "check_races": bool(failure.options.get(CHECK_RACES)),
        "module": hunt.module,
        "control": {name: value for name, value in control.items() if name not in WORLD_OPTIONS},
        "trigger": {name: value for name, value in failure.options.items() if name not in WORLD_OPTIONS},
    }
    text = Template(_TEMPLATE.read_text("utf-8")).substitute({k: repr(v) for k, v in values.items()})
    try:
        return write_case_file(case_id, text, folder)
    except FileExistsError:
        return None


def _symptom(candidate: Candidate) -> str:
    failure = candidate.failure
    if failure.kind == "hang":
        return "^(hang|mismatch): "
    if failure.origin.way == "race":
        return "^race: "
    if failure.origin.way == "complaint":
        return re.escape(f"AssertionError: {failure.origin.what}")
    return r"\s+".join(map(re.escape, re.sub(r"^rank \d+ \w+: ", "", failure.detail).split()[:8]))

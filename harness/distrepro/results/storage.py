"""Reads and writes results files."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from distrepro.errors import UserError
from distrepro.files import read_bounded, write_atomically
from distrepro.results.model import Result

FORMAT = 1
MAX_FILE_BYTES = 64 * 2**20
RECORDED = Path(__file__).with_name("recorded")  # the results that ship in the package


def dumps(results: Iterable[Result], **top_level: Any) -> str:
    """One result a line, so that a stored file diffs well."""
    head = json.dumps({"format": FORMAT, **top_level})[:-1]
    rows = ",\n".join(json.dumps(result.to_json()) for result in results)
    return f'{head}, "results": [\n{rows}\n]}}\n'


def save(path: Path, results: Iterable[Result], **top_level: Any) -> None:
    write_atomically(path, dumps(results, **top_level))


def load(path: Path) -> list[Result]:
    return load_document(path)[0]


def load_recorded(folder: Path | None = None) -> list[Result]:
    """Every package's results, from `<package>.json` in `folder`, by default the package's own."""
    return [result for path in sorted((folder or RECORDED).glob("*.json")) for result in load(path)]


def load_document(path: Path) -> tuple[list[Result], dict[str, Any]]:
    """A file's results, and its other top-level fields, such as bisect's `first_changed`."""
    try:
        document = json.loads(read_bounded(path, MAX_FILE_BYTES))  # from bytes, it detects a BOM and UTF-16
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is cut short or is not JSON ({error}); write it again") from error
    version = document.pop("format", None) if isinstance(document, dict) else None
    if type(version) is int and version > FORMAT:
        raise UserError(f"{path} has results format {version}, newer than {FORMAT}; upgrade distrepro")
    if version != FORMAT or not isinstance(document.get("results"), list):
        raise UserError(f'{path} is not a results file: it needs "format": {FORMAT} and a list "results"')
    results = []
    for number, entry in enumerate(document.pop("results"), 1):
        try:
            results.append(Result.from_json(entry))
        except ValueError as error:
            raise UserError(f"{path}: result {number} {error}") from error
    return results, document

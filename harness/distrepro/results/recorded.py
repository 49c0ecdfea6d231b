"""The results that ship in the package."""

from pathlib import Path

from distrepro.results import storage
from distrepro.results.model import Result

RECORDED = Path(__file__).with_name("recorded")


def load_recorded(folder: Path | None = None) -> list[Result]:
    """Every package's results, from `<package>.json` in `folder`, by default the package's own."""
    return [result for path in sorted((folder or RECORDED).glob("*.json")) for result in storage.load(path)]

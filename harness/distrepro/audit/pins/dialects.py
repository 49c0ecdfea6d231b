"""Poetry's and conda's ways to write versions, as PEP 440 specifiers. Each raises ValueError on bad input."""

import re
from collections.abc import Callable

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from distrepro.audit.pins.model import Alternatives

_CLAUSE = re.compile(r"([<>=!~^]*)(.*)")


def poetry_versions(text: str) -> Alternatives:
    return _alternatives(text, _poetry_clause)


def conda_versions(text: str) -> Alternatives:
    return _alternatives(text, _conda_clause)


def without_spaces_after_operators(text: str) -> str:
    return re.sub(r"(?<=[<>=~^,|]) | (?=[,|])", "", " ".join(text.split()))


def _alternatives(text: str, translate: Callable[[str, str], str]) -> Alternatives:
    options = []
    for option in re.split(r"\|\|?", without_spaces_after_operators(text)):
        clauses = [_CLAUSE.findall(clause)[0] for clause in option.replace(",", " ").split()]
        translated = [translate(operator, version) for operator, version in clauses if version != "*"]
        options.append(SpecifierSet(",".join(translated)))
    return tuple(options)


def _poetry_clause(operator: str, version: str) -> str:
    if operator == "~=" and "." not in version:  # PEP 440 forbids it
        operator = "~"
    if operator in ("^", "~"):
        parts = Version(version).release
        if operator == "~":
            held = min(len(parts), 2)
        else:  # up to the first part that is not zero
            held = next((place for place, part in enumerate(parts[:3], 1) if part), min(len(parts), 3))
        limit = ".".join(map(str, [*parts[: held - 1], parts[held - 1] + 1]))
        return f">={version},<{limit}"
    wildcard = "" if operator.startswith(("<", ">")) else ".*"
    return ("==" if operator in ("", "=") else operator) + re.sub(r"(\.[xX*])+$", wildcard, version)


def _conda_clause(operator: str, version: str) -> str:
    stem = version.rstrip(".*")
    if operator == ">" and version.endswith("*"):  # conda's solvers differ here, so take the wider
        operator = ">="
    starts_with = operator == "=" or (version.endswith("*") and operator in ("", "==", "!="))
    operator = "==" if operator in ("", "=") else operator
    # `=1.2.3` means 1.2.3.*, and is how conda users pin: no release has a fourth part.
    return f"{operator}{stem}.*" if starts_with and stem.count(".") < 2 else operator + stem

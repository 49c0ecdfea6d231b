"""The file that `distrepro new` writes."""

import re
from pathlib import Path
from string import Template

from distrepro.cases.reading import ID_PATTERN
from distrepro.errors import UserError

MAX_ID_LENGTH = 100
_TEMPLATE = Path(__file__).parent / "templates" / "new_case.txt"


def package_of(case_id: str) -> str:
    numbered = re.fullmatch(r"(.+)-\d+", case_id)
    return numbered[1] if numbered else case_id.partition("-")[0]


def write_skeleton(case_id: str, folder: Path) -> Path:
    if len(case_id) > MAX_ID_LENGTH or not ID_PATTERN.fullmatch(case_id):
        raise UserError(
            f"{case_id[:MAX_ID_LENGTH]!r} is no case id. Give the package and its upstream report's number, "
            f"in lower case and at most {MAX_ID_LENGTH} characters, such as accelerate-4359."
        )
    text = Template(_TEMPLATE.read_text("utf-8")).substitute(id=case_id, package=package_of(case_id))
    return write_case_file(case_id, text, folder)


def write_case_file(case_id: str, text: str, folder: Path) -> Path:
    path = folder / f"{re.sub('[-.]', '_', case_id).lstrip('_')}.py"
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise FileExistsError(f"{path} exists already, and was left as it is") from None
    return path

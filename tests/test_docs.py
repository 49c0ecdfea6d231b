"""The README and the tutorial, followed as a reader would; and the links between the pages."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
STEP = re.compile(r"[Ss]ave this as\s+`(\S+)`.*?```python\n(.*?)```|```console\n(.*?)```", re.DOTALL)


@pytest.mark.usefixtures("real_ranks")
@pytest.mark.parametrize(("page", "commands"), [("README.md", 3), ("docs/tutorial.md", 9)])
def test_each_command_prints_what_the_page_shows(page, commands, tmp_path, request):
    if "distrepro vet" in (ROOT / page).read_text():
        request.getfixturevalue("namespaces")
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    variables |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "COLUMNS": "200"}
    for name, source, session in STEP.findall((ROOT / page).read_text()):
        if name:
            (tmp_path / name).write_text(source)
        for entry in re.split(r"(?m)^\$ ", session)[1:]:
            command, _, shown = entry.partition("\n")
            done = subprocess.run(
                command, shell=True, cwd=tmp_path, env=variables, capture_output=True, text=True
            )
            pattern = ".*".join(re.escape(piece.strip()) for piece in shown.split("..."))
            assert re.fullmatch(pattern, done.stdout.strip(), re.DOTALL), (
                f"{command}\n{done.stdout}{done.stderr}"
            )
            commands -= 1
    assert commands == 0


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_within_the_project_leads_somewhere():
    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []

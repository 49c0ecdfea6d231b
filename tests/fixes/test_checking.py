"""`check` gives a bundled fix no help that a script would not give it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import distrepro_fixes

PATCH = 'patches.wrap(part, "WORKS", lambda _: True)'
FIXES = {
    "imports": f"from toy import part; {PATCH}",
    "expects": f'part = require("part", "toy"); {PATCH}',
    "peeks": f'{PATCH} if (part := sys.modules.get("toy.part")) else patches.none_needed()',
}


def test_a_fix_that_needs_the_cases_imports_is_broken(tmp_path, toy, write_case):
    site = Path(shutil.copytree(toy, tmp_path / "site"))
    (site / "toy" / "part.py").write_text("WORKS = False\n")
    fixes = Path(shutil.copytree(Path(distrepro_fixes.__file__).parent, site / "distrepro_fixes"))
    for name, line in FIXES.items():
        head = "import sys\nfrom distrepro_fixes._locating import require\n"
        (fixes / f"toy_{name}.py").write_text(f"{head}def install(patches):\n    {line}\n")
        write_case(tmp_path / "cases", name, "assert toy.part.WORKS, 'BUG'", imports="import toy.part")
    arguments = ["--cases=cases", "--json=results.json", *(f"--case=toy-{name}" for name in FIXES)]
    done = subprocess.run(
        [sys.executable, "-m", "distrepro", "check", *arguments],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1, done.stderr
    results = {each["case"]: each for each in json.loads((tmp_path / "results.json").read_text())["results"]}
    outcomes = {case_id: each["fix"] for case_id, each in results.items()}
    assert outcomes == {"toy-imports": "holds", "toy-expects": "broken", "toy-peeks": "broken"}, done.stdout
    assert "was not applied" in results["toy-expects"]["fix_detail"]

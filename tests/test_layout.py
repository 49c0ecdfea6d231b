import subprocess
import sys
from pathlib import Path

import distrepro
from distrepro.cases.catalog import load_catalog

ROOT = Path(distrepro.__file__).parent
# All of these run in the Python under test, which may have nothing but its framework.
ON_RANKS = """
import importlib, pkgutil
import distrepro.cases.tasks, distrepro.hunting.tasks, distrepro.vetting.tasks

for name in ("distrepro.frameworks", "distrepro.invariants", "distrepro.ranks.worker"):
    for module in pkgutil.walk_packages(importlib.import_module(name).__path__, name + "."):
        importlib.import_module(module.name)
"""


def test_what_runs_on_a_rank_needs_only_the_standard_library(tmp_path):
    for name in ("distrepro", "distrepro_fixes", "distrepro_hunts"):
        (tmp_path / name).symlink_to(__import__(name).__path__[0])
    subprocess.run([sys.executable, "-S", "-E", "-c", ON_RANKS], cwd=tmp_path, check=True)


def test_no_folder_has_more_than_sixteen_modules():
    sizes = {path.parent.name: len(list(path.parent.glob("*.py"))) for path in ROOT.rglob("__init__.py")}
    assert {name: size for name, size in sizes.items() if size > 16} == {}


def test_a_bundled_case_is_in_its_packages_folder():
    """A case's folder goes on its ranks' path, where the folders beside it would pass for frameworks."""
    cases = load_catalog().cases.values()
    assert [case.id for case in cases if case.path.parent.name != case.package.replace("-", "_")] == []
    assert list(next(iter(cases)).path.parents[1].glob("[!_]*.py")) == []

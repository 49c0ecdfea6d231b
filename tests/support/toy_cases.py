"""The package `toy`, and cases about it."""

import textwrap

import pytest

CASE = '''"""A planted bug."""
import os, time
import torch, torch.distributed as dist
from distrepro.cases import Case, NotOffered
from distrepro.invariants import *
{imports}
CASE = Case({fields})

def control({arguments}):
{control}

def trigger({arguments}):
{trigger}

{rest}
'''


@pytest.fixture(scope="session")
def write_case():
    """Writes a case about the package `toy`, whose symptom is "BUG" unless told otherwise."""

    def write(
        folder, name, trigger, control="dist.barrier()", arguments="rank", imports="", rest="", **fields
    ):
        given = {
            "id": f"toy-{name}",
            "package": "toy",
            "title": "t",
            "kind": "silent",
            "when": "w",
            "harm": "h",
        }
        given |= {"symptom": "BUG", **fields}
        steps = {"control": control, "trigger": trigger}
        folder.mkdir(exist_ok=True)
        path = folder / f"toy_{name.replace('-', '_')}.py"
        path.write_text(
            CASE.format(
                fields=", ".join(f"{key}={value!r}" for key, value in given.items() if value is not None),
                arguments=arguments,
                imports=imports,
                rest=textwrap.dedent(rest),
                **{step: textwrap.indent(textwrap.dedent(code), "    ") for step, code in steps.items()},
            )
        )
        return path

    return write


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """A folder for sys.path that holds the package `toy` 1.5."""
    folder = tmp_path_factory.mktemp("site")
    for name, text in {
        "toy/__init__.py": "WORKS = False\nclass Part: pass\n",
        "toy/broken.py": "import a_dependency_that_is_missing\nclass Part: pass\n",
        "toy/models/__init__.py": "import a_dependency_that_is_missing",
        "toy/models/part.py": "class Part: pass",
        "toy-1.5.dist-info/METADATA": "Metadata-Version: 2.1\nName: toy\nVersion: 1.5\n",
    }.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder

import os
import subprocess
import sys

import pytest

# Compiling is slowed, so that the two imports overlap.
IMPORTER = """
import os, sys, time
from distrepro.ranks.worker.forking import bytecode

def wait_for_both(stage):
    open(f"{stage}-{sys.argv[1]}", "w").close()
    while not all(os.path.exists(f"{stage}-{number}") for number in "01"):
        time.sleep(0.01)

def hear(event, arguments):
    if event == "compile" and str(arguments[1]).endswith("library.py"):
        print("compiled")
        time.sleep(0.5)

bytecode.compile_in_turn()
sys.addaudithook(hear)
wait_for_both("started")
import library
"""


def import_side_by_side(folder, source, no_bytecode=""):
    (folder / "library.py").write_text(source)
    variables = {**os.environ, "PYTHONDONTWRITEBYTECODE": no_bytecode}
    options = {"cwd": folder, "env": variables, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    both = [subprocess.Popen([sys.executable, "-c", IMPORTER, number], **options) for number in "01"]
    try:
        return "".join(each.communicate(timeout=60)[0].decode() for each in both)
    finally:
        for each in both:
            each.kill()


@pytest.mark.parametrize(("no_bytecode", "compilations"), [("", 1), ("1", 2)])
def test_one_process_compiles_and_an_import_may_wait_for_its_peer(tmp_path, no_bytecode, compilations):
    source = "import __main__\n__main__.wait_for_both('importing')\nprint('imported')"
    output = import_side_by_side(tmp_path, source, no_bytecode)
    assert sorted(output.split()) == ["compiled"] * compilations + ["imported"] * 2


def test_a_module_that_does_not_compile_fails_in_each(tmp_path):
    assert import_side_by_side(tmp_path, "def (").count("SyntaxError") == 2

"""A verdict is about the code whose version the result names."""

import importlib.util
import json
import sys

import pytest

from distrepro.cases.reading import read_case
from distrepro.cases.runner import CaseRunner
from distrepro.cases.script import Script
from distrepro.installation.origins import OriginWatch
from distrepro.ranks.interpreter import Interpreter
from distrepro.ranks.options import RankOptions

FROM_CLONE = "sys.path.insert(0, CLONE)\n"
BY_FILE = """
spec = importlib.util.spec_from_file_location("toy", CLONE + "/toy/__init__.py")
toy = sys.modules["toy"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(toy)
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def metadata(name, version):
    return {
        f"{name}-{version}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    }


@pytest.fixture
def clone(tmp_path):
    """It calls itself what the installed release does."""
    files = {
        "toy/__init__.py": "WORKS = True\n__version__ = '1.5'",
        "toy/extra.py": "",
        **metadata("toy", "1.5"),
    }
    return write(tmp_path / "clone", files)


@pytest.fixture
def run_script(tmp_path, clone, real_ranks):
    def run(code, *paths, package="toy", symptom="BUG|^hang|died"):
        script = tmp_path / "report.py"
        script.write_text(f"import importlib.util, os, sys, time\nCLONE = {str(clone)!r}\n{code}\n")
        with CaseRunner(RankOptions(backend="gloo", timeout=2 if "sleep" in code else None), print) as runner:
            interpreter = Interpreter(sys.executable, tuple(map(str, paths)))
            return runner.run(Script.read(script, symptom, package), interpreter)

    return run


@pytest.mark.parametrize(
    "code",
    [
        FROM_CLONE + "import toy",
        FROM_CLONE + "import toy\nassert not toy.WORKS, 'BUG'",
        FROM_CLONE + "import toy\ntime.sleep(1000)",
        FROM_CLONE + "import toy\nos.abort()",
        FROM_CLONE + "import toy\nos._exit(0)",
        FROM_CLONE + "import toy\ndel sys.modules['toy']",
        FROM_CLONE + "if os.environ['RANK'] == '1':\n    import toy",
        FROM_CLONE + "if not os.fork():\n    import toy\n    os._exit(0)\nos.wait()",
        "import toy\ntoy.__path__.append(CLONE + '/toy')\nimport toy.extra",
        BY_FILE,
        BY_FILE + "assert not toy.WORKS, 'BUG'",
    ],
    ids=[
        "pass",
        "fail",
        "hang",
        "die",
        "exit",
        "forget",
        "one rank",
        "child",
        "submodule",
        "file",
        "file fails",
    ],
)
def test_a_script_that_runs_a_clone_is_inconclusive_however_it_ends(run_script, toy, clone, code):
    result = run_script(code, toy)
    assert result.verdict == "inconclusive"
    assert f"comes from {clone}/toy/" in result.detail


@pytest.mark.parametrize(
    ("name", "file", "is_other_code"),
    [
        ("toy", "site/toy/__init__.py", False),
        ("toy.part", "site/toy/inner/../part.py", False),
        ("toy.part", "site/toy/../clone/part.py", True),
        ("toy.part", "site/toy_clone/part.py", True),
        ("toys.part", "clone/toys/part.py", False),
        ("space.game.part", "site/space/game/part.py", False),
        ("space.game.part", "clone/space/game/part.py", True),
        ("space.games", "clone/space/games.py", False),
    ],
)
@pytest.mark.parametrize("is_lazy", [False, True])
def test_modules_that_are_there_already(monkeypatch, tmp_path, name, file, is_other_code, is_lazy):
    # The file does not exist, so loading the lazy module would fail.
    spec = importlib.util.spec_from_file_location(name, tmp_path / file)
    module = importlib.util.module_from_spec(spec)
    if is_lazy:
        importlib.util.LazyLoader(spec.loader).exec_module(module)
    monkeypatch.setitem(sys.modules, name, module)
    places, told = {"toy": [f"{tmp_path}/site/toy"], "space.game": [f"{tmp_path}/site/space/game"]}, []
    OriginWatch(places, told.append).check_imported()
    assert [note.reason.partition(",")[0] for note in told] == [
        f"{name} comes from {spec.origin}"
    ] * is_other_code


def test_a_module_beside_a_script_counts_though_only_a_subprocess_would_import_it(run_script, toy, tmp_path):
    write(tmp_path, {"toy.py": ""})
    assert f"toy comes from {tmp_path}/toy.py" in run_script("", toy).detail


def test_a_clone_of_a_named_framework_counts_too(run_script, toy, tmp_path):
    site = write(tmp_path / "site", {"transformers/__init__.py": "", **metadata("transformers", "4.0")})
    assert run_script("import transformers", toy, site).environment["transformers"] == "4.0"
    write(tmp_path, {"transformers/__init__.py": ""})
    assert (
        f"transformers comes from {tmp_path}/transformers"
        in run_script("import transformers", toy, site).detail
    )


def test_what_is_no_other_code_gets_its_verdict(run_script, tmp_path):
    """A folder of data with the package's name, links to an installer's cache, an alias and a namespace."""
    cached = write(tmp_path / "cached", {"a.py": "import json, sys\nsys.modules['space.toy.json'] = json"})
    record = {"space_toy-1.0.dist-info/RECORD": "space/toy/__init__.py,,", "space/toy/empty.py": ""}
    site = write(tmp_path / "site", {**metadata("space_toy", "1.0"), **record})
    (site / "space/toy/__init__.py").symlink_to(cached / "a.py")
    (tmp_path / "link").symlink_to(site)
    write(tmp_path, {"space/other.py": "", "space/toy/data.txt": ""})
    result = run_script("import space.toy, space.other", tmp_path / "link", package="space-toy")
    assert (result.verdict, result.version) == ("not-affected", "1.0")


@pytest.mark.parametrize("step", ["control", "trigger", "rest"])
def test_a_case_that_reaches_into_a_clone_is_inconclusive(write_case, toy, clone, tmp_path, step):
    code = f"toy.__path__.append('{clone}/toy'); import toy.extra as _"
    steps = {
        "control": "assert toy",
        "trigger": "assert toy",
        step: f"def fix(): {code}" if step == "rest" else code,
    }
    case = read_case(write_case(tmp_path, "1", imports="import toy", **steps))
    with CaseRunner(RankOptions(backend="gloo"), print) as runner:
        result = runner.run(case, Interpreter(sys.executable, (str(toy),)))
    assert (result.verdict, result.fix) == ("inconclusive", "none")
    assert result.detail.startswith(f"toy.extra comes from {clone}")


@pytest.mark.parametrize(("folder", "version"), [("project", "1.5"), ("site/checkout", "unknown")])
def test_metadata_names_only_the_code_that_it_describes(run_script, tmp_path, folder, version):
    source = {"url": (tmp_path / "project").as_uri(), "dir_info": {"editable": True}}
    editable = {**metadata("toy", "1.5"), "toy-1.5.dist-info/direct_url.json": json.dumps(source)}
    code = write(tmp_path / folder, {"toy/__init__.py": ""})
    result = run_script("import toy", code, write(tmp_path / "site", editable))
    assert (result.verdict, result.version) == ("not-affected", version)

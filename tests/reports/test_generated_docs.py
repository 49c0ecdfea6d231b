import importlib.util
import sys
from pathlib import Path

import pytest

from distrepro.results import storage

README, CATALOGUE = Path("README.md"), Path("docs/cases.md")


@pytest.fixture
def generate(monkeypatch, history, own_catalog):
    spec = importlib.util.spec_from_file_location("generate", Path(__file__).parents[2] / "docs/generate.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "generate", module)
    spec.loader.exec_module(module)
    README.write_text("before\n<!-- recorded:start -->\nold\n<!-- recorded:end -->\nafter\n")
    storage.save(Path("recorded/deepspeed.json"), history("AAN", fix="holds"))
    return lambda *arguments: module.main(arguments, Path.cwd())


def test_it_writes_a_row_a_package_between_the_markers_and_the_catalogue(generate):
    assert generate() == 0
    assert README.read_text().splitlines() == [
        "before",
        "<!-- recorded:start -->",
        "The [catalogue](docs/cases.md) has 1 case. "
        "A bug is *open* if the newest release that was run has it, "
        "unless upstream calls it intended.",
        "",
        "| package | cases | open | run on |",
        "| --- | --- | --- | --- |",
        "| [deepspeed](docs/cases.md#deepspeed) | 1 | 0 | 3 releases (1.0 to 1.2) |",
        "<!-- recorded:end -->",
        "after",
    ]
    for line in ("Run on 3 releases (1.0 to 1.2), on 2 ranks.", "What goes `wrong`.", "- Seen: `boom`"):
        assert line in CATALOGUE.read_text().splitlines()


@pytest.mark.parametrize(("letters", "is_listed"), [("AA", True), ("AN", False), ("AI", False)])
def test_a_worst_bug_is_listed_only_while_it_is_open(generate, history, letters, is_listed):
    sys.modules["generate"].WORST = ("deepspeed-8298",)
    storage.save(Path("recorded/deepspeed.json"), history(letters))
    assert generate() == 0
    line = "- [deepspeed-8298](docs/cases.md#deepspeed-8298): It cannot start."
    assert (line in README.read_text().splitlines()) == is_listed


def test_the_catalogue_says_what_a_hunt_found_and_whether_its_workaround_ran(generate, history):
    case = Path("a_case.py")
    case.write_text(case.read_text().replace("link=", 'found_by="fsdp", workaround="Set `a_b` *on*.", link='))
    for outcome, shown in (("holds", "holds"), ("", "not run")):
        storage.save(Path("recorded/deepspeed.json"), history("A", workaround=outcome))
        assert generate() == 0
        assert rf"- Workaround: Set `a_b` \*on\*. ({shown})" in CATALOGUE.read_text().splitlines()
    assert "| [deepspeed-8298](#deepspeed-8298) | It cannot start (crash) | `fsdp` |" in CATALOGUE.read_text()


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("recorded/deepspeed.json", "1.2", "1.3"),
        ("a_case.py", "An empty", "A full"),
        ("README.md", "3 releases", "x"),
    ],
)
def test_check_fails_on_a_stale_file_and_writes_nothing(generate, name, old, new):
    assert [generate("--check"), generate(), generate("--check")] == [1, 0, 0]
    Path(name).write_text(Path(name).read_text().replace(old, new))
    before = README.read_text(), CATALOGUE.read_text()
    assert generate("--check") == 1
    assert (README.read_text(), CATALOGUE.read_text()) == before


def test_a_readme_without_markers_is_left_alone(generate, capsys):
    README.write_text("mine")
    assert (generate(), README.read_text()) == (2, "mine")
    assert "needs the lines" in capsys.readouterr().err

"""What the HTML report says of a release, in a real browser."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from distrepro.cli import main
from distrepro.results import storage

# For each case that the answer names: its status, and what is said beside it.
TOLD = """() => Object.fromEntries([...document.querySelectorAll("#answers .id")].map((id) => {
    const item = id.closest("li");
    return [id.textContent, [item.querySelector(".tag").textContent, item.innerText]];
}))"""


@pytest.fixture
def given(history, result, add_case):
    add_case("deepspeed-1", workaround="Use less.")
    add_case("deepspeed-2")
    return [
        *history("AaANnNAIB.N", fix="holds"),
        *history("NAAAAAAAAAA", case="deepspeed-1", workaround="holds"),
        *history("NIA.NNNNNNN", case="deepspeed-2", fix="broken"),
        *[result(each, "not-affected", package="trl", case="trl-1") for each in ("2.0.0", "2.0.1", "2.1rc1")],
        result("2.0.1", "inconclusive", package="trl", case="trl-2"),
        *history("NN", package="jax", case="jax-1"),
        result("0.5", commit="abcdef0123456", package="jax", case="jax-1"),
    ]


def ask(page, text, field="Release"):
    page.get_by_label(field, exact=True).fill(text)
    return page.locator("#answers h2").all_inner_texts()


def audit(pin):
    Path("pins.txt").write_text(pin)
    arguments = ["audit", "pins.txt", "--results", "in.json", "--json", "audit.json"]
    printed = CliRunner().invoke(main, arguments, catch_exceptions=False).output
    return printed, {
        each["case"]: each["audit"] for each in json.loads(Path("audit.json").read_text())["results"]
    }


def test_the_page_says_what_audit_says(visit, given, add_case):
    add_case("deepspeed-without-results")
    page = visit(given)
    versions = [f"1.{minor}" for minor in range(11)] + ["1", "1.2.0", "1.2+cu121"]
    others = ["trl==2.0", "trl==2.0.1", "trl==2.1.rc1", "jax==1.1"]
    statuses, upgrades = set(), []
    for pin in [*(f"deepspeed=={version}" for version in versions), *others]:
        [heading] = ask(page, pin)
        told, (printed, findings) = page.evaluate(TOLD), audit(pin)
        assert {case: told[case][0] for case in told} == {
            c: each["status"] for c, each in findings.items()
        }, pin
        assert f"with cases: {heading.split(': ')[1]}\n" in printed
        for case, finding in findings.items():
            assert (f"{finding['clear_in']} is the lowest" in told[case][1]) == bool(finding["clear_in"])
            statuses.add(finding["status"])
        advice = [line.strip() for line in printed.splitlines() if line.startswith("  Upgrade ")]
        shown = page.locator(".answer > p", has_text="Upgrade ").all_inner_texts()
        assert shown == advice
        upgrades += advice
    assert (statuses, bool(upgrades)) == ({"affected", "may be affected", "not tested", "clear"}, True)


def test_a_release_is_understood_however_it_is_typed(visit, given):
    page = visit(given)
    for field in ("Release", "Filter"):
        for text in (
            "deepspeed 1.2",
            "deepspeed==1.2",
            "v1.2",
            "1.2",
            " DeepSpeed[all] == v1.2.0 ",
            "deepspeed-1.2",
            "deepspeed=1.2",
            "1.2+cpu deepspeed",
        ):
            assert ask(page, text, field) == ["affected deepspeed 1.2: 3 affected"], text
            assert page.locator(".release:visible").all_inner_texts() == ["1.2"]
            assert page.locator("output").inner_text() == "3 of 6 cases"
        ask(page, "", field)
    ask(page, "deepspeed 1.2")
    told = page.evaluate(TOLD)
    assert list(told) == ["deepspeed-1", "deepspeed-2", "deepspeed-8298"]  # silent ones first
    for words in ("deepspeed-1 open", "open as of 1.10", "Workaround: Use less. (holds)"):
        assert words in told["deepspeed-1"][1]
    assert "Our patch: broken on this release" in told["deepspeed-2"][1]
    assert "affected again in 1.6" in told["deepspeed-8298"][1]
    page.locator("a.id").last.click()
    assert page.locator("aside h2").inner_text() == "deepspeed-8298 on deepspeed 1.2"
    assert len(ask(page, "deepspeed==1.2 jax==1.1")) == 2


def test_what_was_never_run_or_decided_does_not_look_clean(visit, given):
    page = visit(given)
    assert ask(page, "jax 1.1") == ["clear jax 1.1: 1 clear"]
    assert "clear of the known cases" in page.locator("#answers").inner_text()
    for text, expected in {
        "jax 1.2": "not tested jax 1.2 was never run",
        "deepspeed 1.4": "affected deepspeed 1.4: 1 affected, 1 not tested, 1 clear",
        "trl 2.0.1": "not tested trl 2.0.1: 1 not tested, 1 clear",
        "jax 0.5": "not tested jax 0.5 was never run",
        "7.7": "not looked up 7.7",
        "numpy 1.1": "not looked up numpy 1.1",
        "numpy==1.1": "not looked up numpy 1.1",
        "@abcdef0123": "not looked up @abcdef0123",
        "jax==1.1+4f2a": "not looked up jax 1.1+4f2a",
        "jax>=1.1": "not looked up jax>=1.1",
    }.items():
        assert ask(page, text) == [expected]
        assert page.locator("output").inner_text() != "No case matches"
    ask(page, "")
    assert ask(page, "numpy 1.1", "Filter") == ["not looked up numpy 1.1"]
    ask(page, "", "Filter")
    ask(page, "deepspeed 7.7")
    assert "7.7 was never run" in page.locator("#answers").inner_text()
    ask(page, "1.3")
    assert "Never run on 1.3, and so not tested: jax, trl." in page.locator("#answers").inner_text()
    page.get_by_label("Kind").select_option("hang")  # it hides every row, and the heading still counts them
    assert page.locator("#answers h2").inner_text().endswith("1 affected, 1 may be affected, 1 clear")


def test_a_series_lists_its_releases_and_each_leads_to_its_answer(visit, given):
    page = visit(given)
    assert ask(page, "2.0") == ask(page, "trl==2.0.*") == ask(page, "2.0.x") == ["trl 2.0.x"]
    assert page.locator(".release:visible").all_inner_texts() == ["2.0.0", "2.0.1"]
    page.get_by_role("link", name="2.0.1", exact=True).click()
    assert page.locator("#answers h2").inner_text() == "not tested trl 2.0.1: 1 not tested, 1 clear"
    page.go_back()
    page.get_by_text("trl 2.0.x").wait_for()
    assert page.get_by_label("Release", exact=True).input_value() == "2.0.x"


@pytest.fixture
def torch_results(history, add_case):
    for number, features in enumerate([["fsdp2", "resume"], ["ddp", "fsdp2"], ["ddp"], ["fsdp2"]]):
        add_case(f"torch-{number}", package="torch", features=features)
    letters = ["NAA", "AAA", "AAA", "AAN"]
    return [each for at in range(4) for each in history(letters[at], case=f"torch-{at}", package="torch")]


def test_a_feature_finds_bugs_whose_words_lack_it_and_narrows_a_releases_list(visit, torch_results):
    page = visit(torch_results)
    ask(page, "torch 1.1")
    page.get_by_label("Open bugs only").check()
    assert ask(page, "FSDP2", "Filter") == ["affected torch 1.1: 4 affected"]
    assert list(page.evaluate(TOLD)) == ["torch-0", "torch-1"]
    assert "leave 2 of its bugs, and hide 2" in page.locator("#answers").inner_text()
    ask(page, "", "Filter")
    page.get_by_label("Feature").select_option("ddp")
    assert list(page.evaluate(TOLD)) == ["torch-1", "torch-2"]
    assert page.locator("output").inner_text() == "2 of 4 cases"


def test_other_names_filler_words_and_a_cases_id_get_no_false_statement(visit, torch_results):
    page = visit(torch_results)
    for text in ("pytorch 1.1", "PyTorch==1.1", "torch version 1.1", "torch: 1.1", "I use torch on 1.1 "):
        assert ask(page, text) == ["affected torch 1.1: 4 affected"], text
    assert (ask(page, "torch-2 1.1"), list(page.evaluate(TOLD))) == (
        ["affected torch 1.1: 4 affected"],
        ["torch-2"],
    )
    assert ask(page, "torch-2") == []
    assert "Which release?" in page.locator("#answers").inner_text()
    assert page.locator("output").inner_text() == "1 of 4 cases"
    ask(page, "troch 1.1")
    assert "Did you mean one of these? " in page.locator("#answers").inner_text()


def test_a_release_that_was_never_run_points_to_its_neighbours(visit, torch_results):
    page = visit(torch_results)
    for text, expected in {
        "1.1.5": ["1.1", "1.2"],
        "1.1rc1": ["1.0", "1.1"],
        "1.10": ["1.2"],
        "0.9": ["1.0"],
    }.items():
        assert ask(page, f"torch=={text}") == [f"not tested torch {text} was never run"]
        assert page.locator("#answers a.ask").all_inner_texts() == expected
    page.locator("#answers a.ask").click()
    assert page.locator("#answers h2").inner_text() == "affected torch 1.0: 3 affected, 1 clear"


def test_the_page_says_what_it_is_and_lists_its_packages_and_words(visit, given):
    page = visit(given)
    about = page.locator("#about").inner_text()
    assert re.match(r"Made on \d{4}-\d\d-\d\d\. .* All runs were on the CPU", about)
    page.get_by_text("What the words mean").click()
    assert {"silent", "absent", "open", "our patch"} <= set(page.locator("dt").all_inner_texts())
    assert page.locator("nav a").all_inner_texts() == ["deepspeed", "jax", "trl"]
    page.locator("nav").get_by_text("trl").click()
    assert page.locator(".package:visible h2").all_inner_texts() == ["trl"]


@pytest.mark.releases
def test_a_command_that_is_copied_from_the_page_repeats_its_result(visit):
    recorded = storage.load_recorded(Path(storage.__file__).with_name("recorded"))
    [shown] = [each for each in recorded if (each.case, each.version) == ("webdataset-502", "1.0.2")]
    page = visit([shown], permissions=["clipboard-read", "clipboard-write"])
    page.locator("a.cell").click()
    page.locator(".runs .copy").click()
    page.get_by_text("Copied").wait_for()
    copied = page.evaluate("navigator.clipboard.readText()")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    # The command pins a numpy that the suite's date may exclude. A reader of the page has no such date.
    variables = {name: value for name, value in os.environ.items() if name != "UV_EXCLUDE_NEWER"}
    done = subprocess.run(copied, shell=True, env={**variables, "PATH": path}, capture_output=True, text=True)
    assert re.search(r"webdataset-502 +webdataset 1\.0\.2 +affected", done.stdout), done.stderr

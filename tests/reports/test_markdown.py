import shlex

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from distrepro.reports import grid, markdown

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
HOSTILE = "<img src=x> | **b** _i_ [l](x) `c` `` ~~s~~ &amp; \\| $(x) 'q\n# h"


def inline(text):
    return [(part.type, part.content) for token in PARSER.parse(text) for part in token.children or ()]


def test_the_report_gives_ranges_evidence_and_commands(report, history):
    lines = report(history("AAaAN", fix="holds"), "markdown").read_text().splitlines()
    assert "4 runs of 1 case: 3 affected, 1 not affected. 1 more inferred, not run." in lines
    assert (
        "| deepspeed-8298 | It cannot start | affected 1.0 to 1.3 (1 inferred, not run), fixed in 1.4 "
        "| the fix holds |"
    ) in lines
    start = lines.index("- **affected**: 1.0 to 1.1")
    assert lines[start + 1 : start + 4] == [
        "  - On 1.1: `boom`",
        "  - Repeat: `distrepro matrix deepspeed --versions 1.1 --case deepspeed-8298 --nproc 2`",
        "- **affected (inferred, not run)**: 1.2",
    ]


def test_a_range_does_not_cover_a_release_that_only_other_cases_ran(report, history):
    text = report(history("A.A") + history("NNN", case="other"), "markdown").read_text()
    assert "affected 1.0, not run 1.1, affected 1.2" in text
    assert "**affected**: 1.0 to" not in text


def test_a_bisect_names_its_commit(report, result):
    text = report([result(commit="a" * 40)], "markdown", first_changed=["a" * 40]).read_text()
    assert f"The verdict first changes at `{'a' * 40}`." in text


def test_names_and_errors_stay_text(report, result):
    fields = dict.fromkeys(("case", "package", "detail", "fix_detail"), HOSTILE)
    text = report([result(HOSTILE, fix="broken", **fields)], "markdown", first_changed=[HOSTILE]).read_text()
    tokens = PARSER.parse(text)
    assert [token.tag for token in tokens if token.type == "heading_open"] == ["h1", "h2", "h3"]
    assert {kind for kind, _ in inline(text)} == {"text", "code_inline", "strong_open", "strong_close"}
    cells = [tokens[place + 1] for place, token in enumerate(tokens) if token.type == "td_open"]
    assert cells[0].children[0].content == HOSTILE.replace("\n", " ")
    assert cells[3].content.startswith("the fix is broken on")


@settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.text("a_*`\\|<>[]()!&#;~:/. ", min_size=1).map(lambda text: " ".join(text.split())).filter(bool))
def test_any_text_reads_back_as_itself(words):
    assert inline(f"x {markdown.text(words)}") == [("text", f"x {words}")]
    assert inline(f"x {markdown.code(words)}")[1:] == [("code_inline", words)]


def test_a_command_keeps_names_as_single_words(result):
    assert shlex.split(grid.repeat_command(result(case=HOSTILE)))[6] == HOSTILE
    assert grid.repeat_command(result(command="its own")) == "its own"
    assert grid.repeat_command(result(commit="abc")) == ""  # the release's command would run other code

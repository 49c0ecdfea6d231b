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
    assert "4 runs of 1 case: 3 affected, 1 not-affected, 1 inferred, not run." in lines
    assert (
        "| deepspeed-8298 | It cannot start | affected 1.0 to 1.3 (1 inferred, not run), fixed in 1.4 "
        "| our patch holds |"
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


def test_a_bug_is_not_called_open_where_later_releases_are_on_record(report, history, record):
    given = history("AA", fix="holds")
    assert (
        "| affected 1.0 to 1.1, open as of 1.1 | our patch holds |" in report(given, "markdown").read_text()
    )
    record(history("AAN"))
    assert (
        "| affected 1.0 to 1.1, later releases not run | our patch" in report(given, "markdown").read_text()
    )


def test_a_workaround_is_shown_with_its_outcome(report, result, add_case):
    add_case("deepspeed-1", workaround="Use *less*.")
    given = [
        result(case="deepspeed-1", workaround="holds"),
        result("1.1", case="deepspeed-1", workaround="broken", workaround_detail="still wrong"),
    ]
    text = report(given, "markdown").read_text()
    assert "| the workaround is broken on 1.1 |" in text
    assert {
        "2 runs of 1 case: 2 affected, 1 with a broken workaround.",
        "**Upstream:** no report found",
        "**Workaround:** Use \\*less\\*.",
        "- **affected, workaround broken**: 1.1",
        "  - With the workaround: `still wrong`",
    } <= set(text.splitlines())


def test_a_bisect_names_its_commit(report, result):
    text = report([result(commit="a" * 40)], "markdown", first_changed=["a" * 40]).read_text()
    assert f"The verdict first changes at `{'a' * 40}`." in text


def test_names_and_errors_stay_text(report, result):
    fields = dict.fromkeys(("case", "package", "detail", "fix_detail", "workaround_detail"), HOSTILE)
    fields["workaround"] = "broken"
    text = report([result(HOSTILE, fix="broken", **fields)], "markdown", first_changed=[HOSTILE]).read_text()
    tokens = PARSER.parse(text)
    assert [token.tag for token in tokens if token.type == "heading_open"] == ["h1", "h2", "h3"]
    assert {kind for kind, _ in inline(text)} == {"text", "code_inline", "strong_open", "strong_close"}
    cells = [tokens[place + 1] for place, token in enumerate(tokens) if token.type == "td_open"]
    assert cells[0].children[0].content == HOSTILE.replace("\n", " ")
    assert cells[3].content.startswith("our patch is broken on")


@settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.text("a_*`\\|<>[]()!&#;~:/. ", min_size=1).map(lambda text: " ".join(text.split())).filter(bool))
def test_any_text_reads_back_as_itself(words):
    assert inline(f"x {markdown.text(words)}") == [("text", f"x {words}")]
    assert inline(f"x {markdown.code(words)}")[1:] == [("code_inline", words)]


def test_a_command_keeps_names_as_single_words(result):
    assert shlex.split(grid.repeat_command(result(case=HOSTILE)))[6] == HOSTILE
    assert grid.repeat_command(result(command="its own")) == "its own"
    assert grid.repeat_command(result(commit="abc")) == ""  # the release's command would run other code

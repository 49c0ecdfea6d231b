from packaging.version import Version

from distrepro.reports.terminal import print_ranges, results_table


def test_the_table_has_a_row_a_result_and_totals(result):
    given = [result(fix="holds"), result("1.1", "not-affected", detail="", inferred=True)]
    assert results_table(given, 140, colour=False).splitlines() == [
        "case            package        verdict                  patch  evidence",
        "deepspeed-8298  deepspeed 1.0  affected                 holds  boom",
        "deepspeed-8298  deepspeed 1.1  not-affected (inferred)  none",
        "1 affected, 1 inferred, not run",
    ]


def test_a_narrow_terminal_keeps_what_to_do_about_an_inconclusive_case(result):
    detail = "something is missing " * 6 + "so run pip install x"
    lines = results_table([result(verdict="inconclusive", detail=detail)], 60, colour=False).splitlines()
    assert max(map(len, lines)) <= 60
    assert " ".join(line.strip() for line in lines[2:-1]) == detail


def test_a_broken_fix_says_why(result):
    table = results_table([result(fix="broken", fix_detail="still wrong")], 140, colour=False)
    assert table.endswith("    with our patch: still wrong\n1 affected, 1 with a broken patch")


def test_a_fix_that_could_not_be_run_says_why(result):
    assert "it could not be run" in results_table(
        [result(fix_detail="it could not be run")], 140, colour=False
    )


def test_error_text_stays_text(result):
    table = results_table([result(case="[red]a[/]", detail=":smile: \x1b[2J\x1b]0;x\x07")], 140, colour=False)
    assert "[red]a[/]" in table
    assert r":smile: \x1b[2J\x1b]0;x\x07" in table


def test_ranges_count_only_what_was_run(history, capsys):
    print_ranges(history("AaAN", fix="holds"))
    assert capsys.readouterr().out.splitlines() == [
        "deepspeed-8298  affected 1.0 to 1.2 (1 inferred, not run), fixed in 1.3",
        "                3 releases of deepspeed run; our patch holds",
    ]


def test_ranges_call_a_bug_open_only_on_the_newest_published_release(history, capsys):
    for newest in ("1.1", "1.2"):
        print_ranges(history("AA", fix="holds", workaround="holds"), [Version(newest)])
    assert capsys.readouterr().out.splitlines()[:3] == [
        "deepspeed-8298  affected 1.0 to 1.1, open as of 1.1",
        "                2 releases of deepspeed run; our patch holds; the workaround holds",
        "deepspeed-8298  affected 1.0 to 1.1, later releases not run",
    ]


def test_a_workaround_has_a_column_and_a_broken_one_says_why(result):
    given = [
        result(workaround="holds"),
        result("1.1", workaround="broken", workaround_detail="still wrong\nmore"),
        result("1.2", "not-affected", detail=""),
    ]
    assert results_table(given, 140, colour=False).splitlines() == [
        "case            package        verdict       patch  workaround  evidence",
        "deepspeed-8298  deepspeed 1.0  affected      none   holds       boom",
        "deepspeed-8298  deepspeed 1.1  affected      none   broken      boom",
        "    with the workaround: still wrong",
        "deepspeed-8298  deepspeed 1.2  not-affected  none   none",
        "2 affected, 1 not-affected, 1 with a broken workaround",
    ]

"""The HTML report, in a real browser."""

import re
from urllib.parse import urlencode

import pytest

from distrepro.reports import answers, grid, html
from distrepro.results import storage

HOSTILE = "</noscript></pre></script><img src=x onerror=alert(1)>\"' {{ 7 * 7 }} &amp;"
COLOURS = """node => {
    let ground = node;
    while (getComputedStyle(ground).backgroundColor === "rgba(0, 0, 0, 0)") ground = ground.parentElement;
    return [getComputedStyle(node).color, getComputedStyle(ground).backgroundColor];
}"""
# Nothing covers it, and it is inside the window.
IN_VIEW = """node => {
    const box = node.getBoundingClientRect();
    const corners = [[box.left + 3, box.top + 3], [box.right - 3, box.bottom - 3]];
    return corners.every(([x, y]) => node.contains(document.elementFromPoint(x, y)));
}"""
LINED_UP = """() => {
    const middle = (node) => node.getBoundingClientRect().left + node.getBoundingClientRect().width / 2;
    const [headings, ...rows] = [...document.querySelector("table").rows].map((row) => [...row.cells]);
    return rows.at(-1).every((cell, place) => Math.abs(middle(cell) - middle(headings[place])) < 1);
}"""


def texts(page, selector):
    return page.locator(f"{selector}:visible").all_inner_texts()


def cases_shown(page):
    return texts(page, "tbody th > :first-child")


def luminance(colour):
    parts = [int(part) / 255 for part in re.findall(r"\d+", colour)]
    red, green, blue = (c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in parts)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


@pytest.mark.parametrize("scripts", [True, False])
def test_a_cell_opens_the_bug_its_evidence_and_the_patch(visit, history, result, scripts):
    run = result("1.2", evidence="the whole story", command="distrepro again", environment={"torch": "2.13"})
    given = [
        *history("NA", fix="broken", detail="elsewhere"),
        run,
        result("1.2", "not-affected", world_size=4),
    ]
    page = visit(given, java_script_enabled=scripts)
    assert texts(page, "aside") == []
    page.get_by_role("link", name="deepspeed-8298 on 1.2: affected").click()
    [panel] = texts(page, "aside")
    for expected in (
        "It cannot start",
        "What goes wrong.",
        "Trigger: An empty parameter.",
        "pip install .",
        'distrepro_fixes.apply("deepspeed-8298")',
        "affected on 2 ranks; our patch was not run",
        "the whole story",
        "distrepro again",
        "torch 2.13",
        "not affected on 4 ranks",
    ):
        assert expected in panel
    assert "elsewhere" not in panel
    assert page.get_by_role("link", name="upstream report").get_attribute("href") == "https://example.org/1"
    page.reload()  # the address is a link to the cell
    assert texts(page, "aside") == [panel]
    page.get_by_role("link", name="Close").click()
    assert texts(page, "aside") == []
    page.get_by_role("link", name="on 1.1: affected, our patch broken").click()
    assert "distrepro_fixes" not in texts(page, "aside")[0]


def test_the_panel_gives_the_workaround_and_how_it_did(visit, result, add_case):
    add_case("deepspeed-1", workaround="Use `less`.")
    given = [
        result(case="deepspeed-1", workaround="holds"),
        result("1.1", case="deepspeed-1", workaround="broken", workaround_detail="still wrong"),
    ]
    page = visit(given)
    for label, expected in {
        "1.0: affected": [
            "Workaround: Use less.",
            "the workaround holds",
            "no report found",
            "there is none",
        ],
        "1.1: affected, workaround broken": ["the workaround is broken", "With the workaround\nstill wrong"],
    }.items():
        page.get_by_role("link", name=label).click()
        assert [words for words in expected if words not in texts(page, "aside")[0]] == []


def test_an_open_bug_is_called_open_and_filters_find_it_and_its_kind(visit, history, add_case, record):
    add_case("deepspeed-1")
    add_case("deepspeed-2")
    given = history("AA", fix="holds") + history("AA", case="deepspeed-1") + history("AN", case="deepspeed-2")
    page = visit(given)
    assert texts(page, "tbody th")[-1].splitlines() == [
        "deepspeed-8298 open crash",
        "It cannot start",
        "affected 1.0 to 1.1, open as of 1.1",
        "our patch holds",
    ]
    page.get_by_label("Open bugs only").check()
    assert cases_shown(page) == ["deepspeed-1", "deepspeed-8298"]
    page.get_by_label("Kind").select_option("silent")
    assert cases_shown(page) == ["deepspeed-1"]
    page.get_by_label("Open bugs only").uncheck()
    assert cases_shown(page) == ["deepspeed-1", "deepspeed-2"]
    record(history("AAN"))
    page = visit(given, "?open=1&release=1.1")
    assert cases_shown(page) == []
    assert "open" not in texts(page, "#answers")[0]


def test_the_address_holds_the_filters_and_back_restores_them(visit, history):
    def state():
        return page.get_by_label("Filter").input_value(), cases_shown(page), texts(page, "aside h2")

    page = visit(history("AA") + history("NN", case="other"), "?token=kept&kind=unheard-of")
    page.get_by_label("Filter").fill("other")
    page.get_by_label("With a cell").select_option("not-affected")
    page.get_by_role("link", name="other on 1.1").click()
    assert "?token=kept&words=other&verdict=not-affected#e" in page.url
    with_panel = ("other", ["other"], ["other on deepspeed 1.1"])
    page.reload()
    assert state() == with_panel
    page.goto("about:blank")
    page.go_back()
    assert state() == with_panel
    page.get_by_label("With a cell").select_option("")
    page.get_by_label("Filter").fill("8298")
    assert cases_shown(page) == ["deepspeed-8298"]
    page.go_back()
    page.locator("aside").wait_for(state="detached")
    assert state() == ("other", ["other"], [])


def test_the_filters_narrow_rows_and_columns(visit, history):
    page = visit(
        history("NAAAAAAAAAAI") + history("NNN", case="other") + history("A", package="jax", case="j")
    )
    page.get_by_label("Filter").fill("EMPTY deepspeed")
    assert (texts(page, "h2"), texts(page, "output")) == (["deepspeed"], ["1 of 3 cases"])
    page.get_by_label("Filter").fill("")
    page.get_by_label("Release", exact=True).fill("1.1")
    assert (texts(page, ".release"), texts(page, "td")) == (["1.1"], ["\u2715", "\u2713"])
    page.get_by_label("With a cell").select_option("not-affected")
    assert texts(page, "th b") == ["other"]
    page.get_by_label("With a cell").select_option("inconclusive")
    assert texts(page, "output") == ["No case matches"]


def test_a_case_that_serves_two_packages_is_counted_once(visit, history):
    page = visit(history("A") + history("A", package="other-name"))
    assert texts(page, "output") == ["1 of 1 cases"]
    assert " 2 runs of 1 case:" in texts(page, "#about")[0]


def test_the_keyboard_reaches_a_cell_and_copies_its_command(visit, history):
    given = history("AAN") + history("NNN", case="other")
    page = visit(given, permissions=["clipboard-read", "clipboard-write"])
    page.clock.install(time=0)
    page.clock.pause_at(3600)
    page.get_by_role("link", name="deepspeed-8298", exact=True).focus()
    for key in ("Tab", "ArrowLeft", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    page.get_by_role("button", name="Copy").click()
    page.get_by_role("button", name="Copied").wait_for()
    page.clock.run_for(5000)
    assert texts(page, "button") == ["Copy"]
    copied = page.evaluate("navigator.clipboard.readText()")
    assert copied == "distrepro matrix deepspeed --versions 1.1 --case other --nproc 2"
    page.keyboard.press("Escape")
    assert texts(page, "aside") == []
    assert page.locator(":focus").get_attribute("aria-label") == "other on 1.1: not affected"


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_state_has_its_own_sign_and_enough_contrast(visit, history, result, scheme):
    given = [*history("ANBIan"), result("1.6", fix="broken"), result("1.7", case="other")]
    page = visit(given, color_scheme=scheme)
    assert len(set(texts(page, "tbody tr:first-child td"))) == 8
    page.get_by_label("Release", exact=True).fill("1.0 1.1 1.4 1.7")
    page.locator("a.cell").first.click()
    assert (luminance(page.locator("body").evaluate(COLOURS)[1]) > 0.5) == (scheme == "light")
    pairs = page.evaluate(
        f"[...document.querySelectorAll('.cell, th *, aside *, #answers *, h1')].map({COLOURS})"
    )
    for pair in pairs:
        darker, lighter = sorted(map(luminance, pair))
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, pair  # WCAG's level AA


@pytest.mark.parametrize("width", [390, 1280])
def test_ninety_releases_scroll_beside_the_case_and_start_at_the_newest(visit, history, width):
    page = visit(history("A" * 90), viewport={"width": width, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == width
    case, newest = (page.locator(name).last.bounding_box() for name in ("th.case", "a.cell"))
    assert 0 < case["x"] < case["x"] + case["width"] <= newest["x"] < width - newest["width"]
    assert page.get_by_text("scroll for older releases").is_visible()
    page.get_by_role("link", name="on 1.0: affected").click()
    assert texts(page, "aside h2") == ["deepspeed-8298 on deepspeed 1.0"]


@pytest.mark.parametrize(("width", "is_large"), [(390, False), (1280, False), (390, True)])
def test_the_headings_and_the_focused_cell_stay_in_view(visit, history, monkeypatch, width, is_large):
    if is_large:
        monkeypatch.setattr(html, "MANY_CELLS", 0)
    given = [run for n in range(14) for run in history("A" * 40, case=f"{n:02}-".ljust(45, "x"))]
    page = visit(given, viewport={"width": width, "height": 400})
    newest = page.get_by_role("link", name="on 1.39: affected").last
    assert newest.evaluate("node => node.checkVisibility({contentVisibilityAuto: true})") != is_large
    newest.focus()
    for key, presses in (("ArrowLeft", 35), ("ArrowUp", 9), ("ArrowRight", 3), ("ArrowDown", 6)):
        for _ in range(presses):
            page.keyboard.press(key)
        assert page.locator(":focus").evaluate(IN_VIEW), key
    assert page.locator(":focus").get_attribute("aria-label").startswith("10-")
    assert page.locator("h2").bounding_box()["y"] < -100
    page.wait_for_function(LINED_UP)
    assert page.get_by_role("columnheader", name="1.7", exact=True).evaluate(IN_VIEW)
    page.keyboard.press("Enter")
    page.locator("aside").wait_for()
    page.wait_for_function(IN_VIEW, arg=page.locator(".chosen").element_handle())
    link = page.url
    page.goto("about:blank")
    page.goto(link)
    page.wait_for_function(IN_VIEW, arg=page.locator(".chosen").element_handle())
    assert page.evaluate("document.documentElement.scrollWidth") == width


def test_the_page_builds_two_elements_a_cell_and_describes_a_case_once(visit, report, history, add_case):
    add_case("deepspeed-1", "A long story.")
    small, large = (history("A" * count, case="deepspeed-1", evidence="why") for count in (10, 110))
    counts = [visit(given).evaluate("document.querySelectorAll('*').length") for given in (small, large)]
    assert counts[1] - counts[0] == 100 * (2 + 2)  # and two for each release's heading
    assert report(large, "html").read_text().count("A long story.") == 1


def test_names_and_errors_stay_text(visit, result):
    names = ("case", "package", "detail", "fix_detail", "workaround_detail", "command", "date")
    fields = dict.fromkeys(names, HOSTILE) | {
        "environment": {HOSTILE: HOSTILE},
        "evidence": "\x1b[31m<b>\ud800",
    }
    page = visit([result(HOSTILE, **fields)])
    page.locator("a.cell").click()
    assert texts(page, "pre") == [HOSTILE, r"<b>\ud800", HOSTILE, HOSTILE]
    assert texts(page, "code") == texts(page, "th b") == [HOSTILE]
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)


def test_a_cases_words_and_the_address_stay_text(visit, result, add_case):
    add_case("deepspeed-1", HOSTILE, **dict.fromkeys(("title", "when", "harm", "workaround"), HOSTILE))
    page = visit([result(case="deepspeed-1")], "?" + urlencode({"release": "<img src=x>"}))
    assert (texts(page, "#answers")[0].startswith("Which release?"), page.locator("img").count()) == (True, 0)
    page.get_by_label("Release", exact=True).fill("1.0")
    page.locator("a.id").click()
    page.locator("aside").wait_for()
    assert (texts(page, "#answers")[0].count(HOSTILE), texts(page, "aside")[0].count(HOSTILE)) == (2, 5)
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)


def test_a_page_past_the_limit_of_releases_is_refused(command, history, tmp_path):
    storage.save(tmp_path / "in.json", history("A" * (answers.MAX_RELEASES + 1)))
    assert f"limit of {answers.MAX_RELEASES} releases" in command("in.json", "--format", "html").stderr


def test_a_grid_past_the_limit_is_refused(command, result, tmp_path):
    side = int(grid.MAX_CELLS**0.5) + 1
    storage.save(tmp_path / "in.json", [result(f"1.{n}", case=str(n)) for n in range(side)])
    assert f"limit of {grid.MAX_CELLS} cells" in command("in.json", "--format", "html").stderr

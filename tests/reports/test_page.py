"""The HTML report, in a real browser."""

import os
import re
import shutil

import pytest

from distrepro.reports import grid
from distrepro.results import storage

HOSTILE = "</pre></script><img src=x onerror=alert(1)>\"' {{ 7 * 7 }} &amp;"
# Without these, Chromium calls its maker's services.
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
COLOURS = """node => {
    let ground = node;
    while (getComputedStyle(ground).backgroundColor === "rgba(0, 0, 0, 0)") ground = ground.parentElement;
    return [getComputedStyle(node).color, getComputedStyle(ground).backgroundColor];
}"""


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    names = (os.environ.get("DISTREPRO_CHROMIUM", ""), "chromium", "google-chrome", "chromium-browser")
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("no browser: install Chromium, or set DISTREPRO_CHROMIUM to its path")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture
def visit(browser, report):
    """Opens a report, and afterwards checks that it raised no error and asked for no other file."""
    pages, trouble = [], []

    def visit(given, **options):
        address = report(given, "html").as_uri()
        page = browser.new_page(offline=True, **options)
        pages.append(page)
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("request", lambda request: request.url == address or trouble.append(request.url))
        page.goto(address)
        return page

    yield visit
    for page in pages:
        page.close()
    assert trouble == []


def texts(page, selector):
    return page.locator(f"{selector}:visible").all_inner_texts()


def luminance(colour):
    parts = [int(part) / 255 for part in re.findall(r"\d+", colour)]
    red, green, blue = (c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in parts)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


@pytest.mark.parametrize("scripts", [True, False])
def test_a_cell_opens_its_evidence_and_its_command(visit, history, result, scripts):
    run = result("1.2", evidence="the whole story", command="distrepro again", environment={"torch": "2.13"})
    page = visit(
        [*history("NA"), run, result("1.2", "not-affected", world_size=4)], java_script_enabled=scripts
    )
    assert texts(page, "aside") == []
    page.get_by_role("link", name="deepspeed-8298 on 1.2: affected").click()
    [panel] = texts(page, "aside")
    for expected in (
        "the whole story",
        "distrepro again",
        "torch 2.13",
        "not affected on 4 ranks",
        "Trigger",
    ):
        assert expected in panel
    page.get_by_role("link", name="Close").click()
    assert texts(page, "aside") == []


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


def test_the_keyboard_reaches_a_cell_and_copies_its_command(visit, history):
    given = history("AAN") + history("NNN", case="other")
    page = visit(given, permissions=["clipboard-read", "clipboard-write"])
    page.get_by_role("link", name="deepspeed-8298", exact=True).focus()
    for key in ("Tab", "ArrowLeft", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    page.get_by_role("button", name="Copy").click()
    page.get_by_role("button", name="Copied").wait_for()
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
    assert (luminance(page.locator("body").evaluate(COLOURS)[1]) > 0.5) == (scheme == "light")
    pairs = page.evaluate(f"[...document.querySelectorAll('.cell, th *, aside *, h1')].map({COLOURS})")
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


def test_names_and_errors_stay_text(visit, result):
    names = ("case", "package", "detail", "fix_detail", "command", "date")
    fields = dict.fromkeys(names, HOSTILE) | {
        "environment": {HOSTILE: HOSTILE},
        "evidence": "\x1b[31m<b>\ud800",
    }
    page = visit([result(HOSTILE, **fields)])
    page.locator("a.cell").click()
    assert texts(page, "pre") == [HOSTILE, r"<b>\ud800", HOSTILE]
    assert texts(page, "code") == texts(page, "th b") == [HOSTILE]
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)


def test_a_grid_past_the_limit_is_refused(command, result, tmp_path):
    side = int(grid.MAX_CELLS**0.5) + 1
    storage.save(tmp_path / "in.json", [result(f"1.{n}", case=str(n)) for n in range(side)])
    assert f"limit of {grid.MAX_CELLS} cells" in command("in.json", "--format", "html").stderr

import os
import shutil

import pytest

from distrepro.cases import catalog, reading
from distrepro.results import storage

# Without these, Chromium calls its maker's services.
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@pytest.fixture(autouse=True)
def _away_from_the_bundled_cases(own_catalog):
    pass


@pytest.fixture
def add_case(own_catalog, tmp_path, monkeypatch):
    """Puts another made-up case beside the first, with no link unless one is given. All count as bundled."""
    for module in (catalog, reading):
        monkeypatch.setattr(module, "BUNDLED", tmp_path.resolve())

    def add_case(case_id, description="What goes wrong.", **fields):
        usual = {"package": "deepspeed", "title": "It goes wrong", "kind": "silent", "symptom": "boom"}
        given = {"id": case_id, "when": "Always.", "harm": "Much.", **usual, **fields}
        declared = ", ".join(f"{name}={value!r}" for name, value in given.items())
        steps = "".join(f"def {step}(): run()\n" for step in ("control", "trigger", "workaround"))
        path = tmp_path / f"{case_id.replace('-', '_')}.py"
        path.write_text(
            f"{description!r}\nfrom distrepro.cases import Case\nCASE = Case({declared})\n{steps}"
        )

    return add_case


@pytest.fixture
def record(own_catalog):
    def record(given):
        storage.RECORDED.mkdir(exist_ok=True)
        storage.save(storage.RECORDED / "deepspeed.json", given)

    return record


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

    def visit(given, suffix="", **options):
        address = report(given, "html").as_uri()
        page = browser.new_page(offline=True, **options)
        pages.append(page)
        page.set_default_timeout(60_000)
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("request", lambda request: request.url.startswith(address) or trouble.append(request.url))
        page.goto(address + suffix)
        return page

    yield visit
    for page in pages:
        page.close()
    assert trouble == []

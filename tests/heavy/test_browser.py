"""`tilefuzz report`, in headless Chromium. Screenshots go to the folder that SCREENSHOTS names, if any."""

import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from helpers import KERNELS

FROZEN = Path(__file__).parents[1] / "corpus" / "frozen"
HOSTILE = "</dd><img src=x onerror=document.title='run'><script>document.title='run'</script>{{ 7 * 7 }}"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert chromium, "these tests need Chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])


@pytest.fixture
def opened(browser, project, request):
    """Writes the report and opens it offline. It must ask for nothing, and log no error."""
    context, trouble = browser.new_context(offline=True, viewport={"width": 1200, "height": 900}), []
    page = context.new_page()
    page.on("request", lambda each: each.url.startswith("file:") or trouble.append(each.url))
    page.on("console", lambda each: trouble.append(each.text))

    def open_report(*arguments, status=0):
        result = project.cli("report", *arguments)
        assert result.status == status, result.err
        page.goto((project.folder / "tilefuzz-report.html").as_uri())
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{request.node.name}.png"))
        return page

    yield open_report
    context.close()
    assert not trouble


def test_findings_come_first_with_their_pictures_and_then_the_targets(project, opened):
    project.softmax("if cols > 32: y[:, 32:] *= 2")
    paged = [f"{KERNELS}/{each}" for each in ("faulty.py::tail_v_times_zero", "sound.py::paged_online")]
    project.run(*paged, "--where", "block_size=16", "--where", "seq_len=17..99", cases=30)
    page = opened()
    assert page.locator("h2").all_inner_texts() == ["Findings", "Targets"]
    rows, leak = page.locator("article.finding").all()
    assert "cols > 32" in rows.inner_text() and "col 0–32" in rows.locator(".heat").inner_text()
    whole, wrong = (rows.locator(each).bounding_box() for each in (".heat svg", ".heat path.c6, .heat path.c5"))
    assert wrong["x"] - whole["x"] == pytest.approx(whole["width"] * 32 / 33, abs=1)
    # Of the second page, one slot is live and the rest leak.
    slots = leak.locator(".table svg").nth(1)
    assert [slots.locator(each).bounding_box()["width"] for each in (".ca", ".ck")] == [8, 15 * 8]
    assert "seq 0, length 17" in leak.inner_text()
    sound = page.locator("article.target", has_text="paged_online")
    sound.scroll_into_view_if_needed()
    text = sound.inner_text()
    assert text.startswith("ok paged_online") and "cpu, numpy" in text and "Never reached" in text
    assert sound.locator(".timeline polyline").count() == 1 and sound.locator(".coverage li").count() > 3
    assert 25 <= sum(int(each.split()[0]) for each in sound.locator(".margins title").all_text_contents()) <= 30
    page.set_viewport_size({"width": 600, "height": 900})
    assert page.evaluate("document.documentElement.scrollWidth") <= 600


def test_names_and_stderr_stay_text(project, opened):
    body = f"if rows > 1: raise tilefuzz.Unsupported({HOSTILE!r})\nprint({HOSTILE!r}, file=sys.stderr); os.abort()"
    project.softmax(body, f"name={HOSTILE!r}, runs_as={HOSTILE!r}")
    project.cli("known", project.run(cases=3).finding["id"], HOSTILE)
    page = opened()
    assert page.locator("img, script").count() == 0 and page.title().startswith("tilefuzz")
    assert page.locator("article.finding").inner_text().count(HOSTILE) >= 4
    assert page.locator("article.target").inner_text().count(HOSTILE) == 3


def test_a_thousand_findings_make_a_light_page(project, opened):
    finding = project.run(target=f"{KERNELS}/faulty.py::tail_v_times_zero", cases=10).finding
    first = project.folder / finding["path"]
    record = json.loads((first / "case.json").read_text())
    for number in range(999):
        copy = shutil.copytree(first, first.with_name(f"{number:08x}"))
        (copy / "case.json").write_text(json.dumps(record | {"id": copy.name}))
    page = opened()
    assert page.locator("article.finding").count() == 1000
    assert (project.folder / "tilefuzz-report.html").stat().st_size < 4 * 2**20
    page.get_by_role("link", name="000003e0").click()
    box = page.locator("article:target").bounding_box()
    assert "000003e0" in page.locator("article:target h3").inner_text() and abs(box["y"]) < 50


def test_released_formats_one_campaign_and_damage(project, opened):
    corpus = shutil.copytree(FROZEN / "corpus", project.folder / "tilefuzz-corpus")
    (corpus / ".campaigns").mkdir()
    with closing(sqlite3.connect(corpus / ".campaigns/state.sqlite")) as state:
        state.executescript((FROZEN / "state.sql").read_text())
    assert [opened().locator(each).count() for each in ("article.finding", "article.target")] == [3, 1]
    assert opened("--campaign", 1).locator("article.finding").count() == 0
    project.cli("report", "--campaign", 7).assert_refused("unknown campaign 7")
    (project.folder / "k.py").write_text("import this")
    project.cli("report", "--out", "k.py").assert_refused("not HTML")
    next(corpus.glob("kernel/*/case.json")).write_text("{")
    page = opened(status=2)
    assert page.locator("article.finding").count() == 2 and "is damaged" in page.locator("p.bad").inner_text()

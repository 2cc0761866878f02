"""The page in headless Chromium, served by the `serve` command."""

import json
import re
import shutil
import subprocess
import sys
from queue import Queue

import pytest
from playwright.sync_api import expect, sync_playwright

import person_search
from person_search.web.app import _open_browser

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="it needs Chromium")


@pytest.fixture
def page(index_directory, blocks_model, tmp_path, monkeypatch):
    footage = index_directory.with_name("footage")
    video = (footage / "yard.mkv").rename(footage / "<img src=x>.mkv")
    (footage / "empty.mp4").touch()
    person_search.index([video, footage / "empty.mp4"], index_directory, blocks_model)
    (footage / "still.png").unlink()
    command = [sys.executable, "-m", "person_search", "serve", index_directory]
    command += ["--port", "0", "--no-browser"]
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server,
        sync_playwright() as driver,
    ):
        try:
            url = re.search(r"(http://127\.0\.0\.1:\d+/)\?token=(\S+)", server.stderr.readline())
            page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            requested_urls, errors = [], []
            page.on("request", lambda request: requested_urls.append(request.url))
            page.on("pageerror", lambda error: errors.append(error))
            assert page.request.get(f"{url[1]}api/sources").status == 401
            browser_arguments = Queue()
            monkeypatch.setattr("webbrowser.open", browser_arguments.put)
            _open_browser(url[0], tmp_path)
            page.goto(redirect_url := browser_arguments.get(timeout=10), wait_until="commit")
            page.wait_for_url(f"{url[1]}{url[2]}/")
            assert url[2] not in redirect_url
            yield page
            prefixes = url[1], redirect_url, "data:", "blob:"
            assert all(other.startswith(prefixes) for other in requested_urls)
            assert errors == []
            assert page.context.cookies() == []
        finally:
            server.terminate()


def test_page_searches_by_click_drag_and_upload_and_exports(page, footage):
    cards, summary = page.locator("#matches li"), page.locator("#summary")
    page.get_by_label("Search for this person").click()  # the yard's blue block
    expect(cards).to_have_count(6)
    expect(cards.first).to_contain_text("1. 1.00<img src=x>.mkv0:00.0 – 0:03.5")  # noqa: RUF001
    expect(cards.filter(has_text="still.png")).to_contain_text("missing")
    expect(page.locator("#problems summary")).to_have_text("1 file is not searched in full")
    expect(page.locator("#problems li")).to_contain_text("empty.mp4")
    expect(page.locator(".timeline")).to_have_count(2)

    page.get_by_label("Match").and_(page.get_by_title(re.compile("0:08.0"))).click()
    expect(page.locator("#clock")).to_have_text(re.compile("0:0[89]"))
    page.locator(".box.selected").click()  # the hall's red block
    expect(cards.first).to_contain_text("hall.mp40:08.0")
    expect(cards.filter(has_text="0:10.5")).to_contain_text(re.compile(r"^[56]\. "))

    cards.nth(1).get_by_label("Correct").click()
    expect(summary).to_have_text("6 matches, from 2 boxes. The search is incomplete.")
    expect(page.locator("#matches input:checked")).to_have_count(1)

    page.locator("#file").set_input_files(footage / "still.png")
    expect(page.locator("#image")).to_have_attribute("src", re.compile("upload"))
    page.locator("#image").evaluate("image => image.decode()")
    area = page.locator("#image").bounding_box()
    page.mouse.move(area["x"] + 10, area["y"] + 20)
    page.mouse.down()
    page.mouse.move(area["x"] + 30, area["y"] + 70, steps=4)
    page.mouse.up()
    expect(summary).to_have_text("6 matches, from 1 box. The search is incomplete.")
    expect(cards.filter(has_text="still.png")).to_contain_text(re.compile(r"^[12]\. 1\.00"))

    with page.expect_download() as download:
        page.get_by_role("button", name="JSON").click()
    best = json.loads(download.value.path().read_text())["matches"][0]
    assert best["box"] == [10, 20, 30, 70]

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def visit():
    names = (os.environ.get("PHASETRACE_CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)), None)
    if program is None and not os.environ.get("CI"):
        pytest.skip("needs Chromium on PATH, or named in PHASETRACE_CHROMIUM")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-background-networking"])

        @contextmanager
        def opened(path, unfolded=True, width=1000):
            """Any error, warning, dialog or request for another file fails the test."""
            page, troubles = browser.new_context(offline=True, viewport={"width": width, "height": 800}).new_page(), []
            page.on("console", lambda message: troubles.append(message.text))
            page.on("pageerror", lambda error: troubles.append(str(error)))
            page.on("dialog", lambda dialog: troubles.append(dialog.message) or dialog.dismiss())
            page.on(
                "request", lambda request: request.url.startswith(("file:", "blob:")) or troubles.append(request.url)
            )
            page.goto(path.as_uri())
            page.wait_for_selector("body[data-drawn]")
            page.evaluate("open => document.querySelectorAll('details').forEach(part => part.open ||= open)", unfolded)
            yield page
            assert troubles == []

        yield opened
        browser.close()

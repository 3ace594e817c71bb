"""The installed Chromium, driven by Playwright and restricted to loopback addresses."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from requirement_markers import record_requirement

_TIMEOUT_MS = 30_000
_LOOPBACK_ONLY_FLAGS = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]


def find_chromium():
    record_requirement("browser")
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    return path or pytest.skip("needs Chromium on PATH")


@contextmanager
def launch_chromium():
    path = find_chromium()
    expect.set_options(timeout=_TIMEOUT_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_LOOPBACK_ONLY_FLAGS)
        try:
            yield browser
        finally:
            browser.close()


def track_page_events(page):
    """Record the errors, warnings and dialogs of `page` in `errors`, and its requests in `request_urls`."""
    page.errors, page.request_urls = [], []
    page.on(
        "console", lambda message: message.type in ("error", "warning") and page.errors.append(message.text)
    )
    page.on("pageerror", lambda error: page.errors.append(str(error)))
    page.on("dialog", lambda dialog: page.errors.append(f"a dialog: {dialog.message}"))
    page.on("request", lambda request: page.request_urls.append(request.url))
    return page


def wait_until_loaded(page):
    """Wait until `page` is connected and no part of its view is loading."""
    expect(page.locator(".connection")).to_have_attribute("data-state", "live")
    expect(page.locator(".loading")).to_have_count(0)

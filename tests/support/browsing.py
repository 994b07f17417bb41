"""The system's Chromium, driven by Playwright."""

import contextlib
import shutil

from playwright.sync_api import expect, sync_playwright

PATIENCE = 120_000
"""Milliseconds. It only keeps a broken test from hanging."""


@contextlib.contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "the browser tests need chromium on PATH: apt-get install chromium"
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]
        yield playwright.chromium.launch(executable_path=program, args=flags)


def watched_page(context, origin):
    """A page, and a list of what should never happen in it: errors, refusals by its policy, and foreign requests."""
    page, complaints = context.new_page(), []
    page.set_default_timeout(PATIENCE)

    def on_request(request):
        if not request.url.startswith((origin, "file:", "data:", "blob:")):
            complaints.append(f"a request for {request.url}")

    page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(str(error)))
    page.on("request", on_request)
    return page, complaints

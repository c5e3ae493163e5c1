import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    from tests.api.docs.browser import expect, playwright

    expect.set_options(timeout=30_000)
    with playwright.sync_playwright() as driver:
        flags = ["--disable-background-networking", "--disable-gpu"]
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture
def page(browser, server):
    from tests.api.docs.browser import visiting

    server.http.delete("/v1/plans/example")
    with visiting(browser, server) as opened:
        yield opened

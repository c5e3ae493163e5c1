"""Drives the docs page in Chromium."""

import json
import shutil
from contextlib import contextmanager

import pytest

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")

FORM, JSON = "multipart/form-data", "application/json"
RUN_ONCE, CONFIGURE = "post_v1_operators_batch_normalization_run", "post_v1_operators_batch_normalization_configure"
RUN_PLAN, FOLD, INSPECT = "post_v1_plans_id_run", "post_v1_models_fold", "post_v1_models_inspect"


class Route:
    """One route's part of the page."""

    def __init__(self, page, operation):
        self.page, self.block = page, page.locator(f".opblock[id$='-{operation}']")
        self.editor = self.block.locator("textarea.body-param__text")
        self.answer = self.block.locator(".live-responses-table tbody")
        self.report = self.answer.frame_locator("iframe").locator("body")
        self.block.locator(".opblock-summary-control").click()
        self.button("Execute").wait_for()

    def reopen(self):
        self.block.locator(".opblock-summary-control").click()
        self.button("Execute").wait_for(state="detached")
        self.block.locator(".opblock-summary-control").click()
        self.button("Execute").wait_for()

    def button(self, name):
        return self.block.get_by_role("button", name=name, exact=True)

    def send_as(self, content_type):
        self.block.locator(".body-param-content-type select").select_option(content_type)

    def accept(self, content_type):
        self.block.locator(".response-control-media-type--accept-controller select").select_option(content_type)

    def field(self, name):
        return self.block.locator(f"tr[data-property-name='{name}']")

    def fill(self, name, text):
        self.field(name).locator("input, textarea").last.fill(text)

    def choose(self, path, name=None):
        (self.field(name) if name else self.block).locator("input[type=file]").last.set_input_files(path)

    def execute(self, status=200):
        """The request that was sent."""
        path = self.block.locator("[data-path]").get_attribute("data-path")
        if self.button("Clear").count():
            self.button("Clear").click()
        with self.page.expect_request(lambda request: path.rpartition("}")[2] in request.url) as sent:
            self.button("Execute").click()
        self.answer.wait_for()
        assert sent.value.response().status == status, self.answer.inner_text()
        return sent.value

    def reply(self):
        return json.loads(self.answer.locator(".highlight-code pre").inner_text())

    def download(self, folder, name="file"):
        with self.page.expect_download() as download:
            self.answer.get_by_role("link", name=f"Download {name}").click()
        download.value.save_as(path := folder / download.value.suggested_filename)
        return path


@contextmanager
def visiting(browser, server, path="/"):
    """A first visit, in which no script may fail and no request may leave the server's origin."""
    foreign, errors = [], []
    with browser.new_context() as context:
        page = context.new_page()
        page.set_default_timeout(30_000)
        page.on("pageerror", lambda error: errors.append(error))
        page.route(
            lambda url: not url.removeprefix("blob:").startswith(server.url),
            lambda route: (foreign.append(route.request.url), route.abort()),
        )
        page.goto(server.url + path)
        yield page
    assert (foreign, errors) == ([], [])


def onnx_file(path, graph):
    onnx = pytest.importorskip("onnx")
    onnx.save(onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]>' + graph), path)
    return path


def rms_file(folder):
    graph = """rms (float[2, 64] x) => (float[2, 64] y) <float e = {1e-6}> {
        s = Mul(x, x)  m = ReduceMean<axes = [-1]>(s)  a = Add(m, e)  r = Sqrt(a)  y = Div(x, r) }"""
    return onnx_file(folder / "rms.onnx", graph)

"""The docs page in Chromium, used as a newcomer would use it."""

import io
import json
import shutil
import zipfile
from contextlib import contextmanager

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.api.bodies import BN, NPY, SAFETENSORS, batch_norm, configure, npy
from tests.models.fold.checkpoint.states import resnet
from tests.servers import Server

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")]

FORM, JSON = "multipart/form-data", "application/json"
RUN_ONCE, CONFIGURE = "post_v1_operators_batch_normalization_run", "post_v1_operators_batch_normalization_configure"
RUN_PLAN, FOLD = "post_v1_plans_id_run", "post_v1_models_fold"
X = np.random.default_rng(0).normal(4, 3, (60_000, 2, 3)).astype(np.float32)
"""A tensor of 1.4 MB, which would freeze the browser's tab if it were shown as JSON."""
Y = np.maximum(0, (X - [[2], [6]]) / np.sqrt(np.array([[1], [4]]) + 1e-5) * [[1], [2]] + [[0], [0.5]])
"""The expected output of the page's batch_normalization example for that tensor."""


class Route:
    """One route's part of the page."""

    def __init__(self, page, operation):
        self.page, self.block = page, page.locator(f".opblock[id$='-{operation}']")
        self.editor = self.block.locator("textarea.body-param__text")
        self.answer = self.block.locator(".live-responses-table tbody")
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

    def download(self, folder):
        with self.page.expect_download() as download:
            self.answer.get_by_role("link", name="Download file").click()
        download.value.save_as(path := folder / download.value.suggested_filename)
        return path


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with playwright.sync_playwright() as driver:
        flags = ["--disable-background-networking", "--disable-gpu"]
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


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


@pytest.fixture
def page(browser, server):
    server.http.delete("/v1/plans/example")
    with visiting(browser, server) as opened:
        yield opened


@pytest.fixture
def x_npy(tmp_path):
    np.save(path := tmp_path / "x.npy", X)
    return path


def test_a_browser_executes_examples_with_a_key_and_no_internet(browser):
    with Server(env={"NORMSERVE_API_KEYS": "sesame"}) as server, visiting(browser, server, "/docs/") as page:
        page.get_by_role("button", name="Authorize").click()
        page.locator(".modal-ux input").fill("sesame")
        page.locator(".modal-ux button.authorize").click()
        page.locator(".modal-ux button.btn-done").click()

        # The plan's example comes first: it must not need another to have been executed.
        for operation in (RUN_PLAN, RUN_ONCE):
            route = Route(page, operation)
            route.execute()
            assert route.answer.locator(".response-col_status").inner_text() == "200"
            assert "2.49999" in route.answer.inner_text()


def test_the_introduction_links_to_a_formula_and_a_working_example(page):
    page.get_by_role("link", name="Run batch_normalization").click()
    block = page.locator(f".opblock[id$='-{RUN_ONCE}']")
    expect(block.get_by_text("sqrt(var[c] + epsilon)")).to_be_in_viewport()
    expect(block.get_by_role("row", name="epsilon A number, 0 or more Required")).to_be_visible()
    assert '"mean": [2, 6]' in block.locator("textarea").input_value()
    block.get_by_role("button", name="Execute").click()
    expect(block.locator(".live-responses-table")).to_contain_text("[0, 0.5, 2.49999")


def test_an_uploaded_npy_comes_back_as_a_file_that_numpy_loads(page, x_npy, tmp_path):
    plan, once = Route(page, RUN_PLAN), Route(page, RUN_ONCE)
    plan.send_as(NPY)
    plan.choose(x_npy)
    once.send_as(FORM)
    once.choose(x_npy, "input")
    for route in (plan, once):
        route.execute()
        path = route.download(tmp_path)
        assert path.name == "output.npy"
        np.testing.assert_allclose(np.load(path), Y, atol=1e-5)


def test_an_uploaded_safetensors_file_comes_back_as_one(page, tmp_path):
    save_file({"input": X}, sent := tmp_path / "x.safetensors")
    route = Route(page, RUN_PLAN)
    route.send_as(SAFETENSORS)
    route.choose(sent)
    route.execute()
    path = route.download(tmp_path)
    assert path.name == "outputs.safetensors"
    np.testing.assert_allclose(load_file(path)["output"], Y, atol=1e-5)


def test_a_reply_too_long_to_show_is_a_download(page, x_npy, tmp_path):
    route = Route(page, RUN_PLAN)
    route.send_as(NPY)
    route.choose(x_npy)
    route.accept(JSON)
    route.execute()
    assert len(route.answer.inner_text()) < 2000
    np.testing.assert_allclose(
        json.loads(route.download(tmp_path).read_text())["outputs"]["output"]["data"], Y, atol=1e-5
    )


@pytest.mark.parametrize("deleted", ["on the page", "elsewhere"])
def test_a_deleted_example_plan_comes_back_only_when_asked(page, server, deleted):
    configure(server.http, batch_norm(name="example"))
    route = Route(page, RUN_PLAN)
    if deleted == "on the page":
        Route(page, "delete_v1_plans_id").execute(204)
    else:
        route.execute()
        server.http.delete("/v1/plans/example")
    route.execute(404)
    assert server.http.get("/v1/plans/example").status_code == 404
    page.get_by_role("button", name="Configure the example plan").click()
    expect(page.get_by_role("status")).to_contain_text("configured")
    route.execute()


def test_the_page_overwrites_no_plan(page, server):
    digest = server.http.post(f"{BN}/configure", json=batch_norm(name="example")).json()["digest"]
    Route(page, RUN_PLAN).execute()
    Route(page, CONFIGURE).execute(409)
    assert server.http.get("/v1/plans/example").json()["digest"] == digest


def test_after_reset_a_form_sends_its_example_and_no_file(page, x_npy):
    route = Route(page, RUN_ONCE)
    route.send_as(FORM)
    example = route.field("request").locator("textarea").input_value()
    assert json.loads(example)["mean"] == [2, 6]
    route.choose(x_npy, "gamma")
    route.fill("request", "{}")
    route.button("Reset").click()
    expect(route.field("request").locator("textarea")).to_have_value(example)
    expect(route.field("gamma").locator("input")).to_have_value("")
    route.execute(422)
    assert [(problem["code"], problem["field"]) for problem in route.reply()["problems"]] == [
        ("missing_field", "input")
    ]
    route.choose(x_npy, "input")
    route.execute()


@pytest.mark.parametrize(("operation", "other", "field"), [(RUN_PLAN, NPY, None), (RUN_ONCE, FORM, "input")])
def test_after_switching_from_a_file_to_json_the_body_that_is_shown_is_sent(page, x_npy, operation, other, field):
    route = Route(page, operation)
    for edited in (False, True):
        if edited:
            route.editor.fill(json.dumps(json.loads(route.editor.input_value()) | {"input": [[[9] * 3] * 2]}))
        before = route.editor.input_value()
        route.send_as(other)
        expect((route.field(field) if field else route.block).locator("input[type=file]")).to_have_value("")
        route.choose(x_npy, field)
        route.send_as(JSON)
        expect(route.editor).to_have_value(before)
        assert route.execute().post_data == before


def test_a_file_is_not_sent_once_its_input_shows_none(page, x_npy):
    route = Route(page, RUN_PLAN)
    route.send_as(NPY)
    route.choose(x_npy)
    for _ in range(2):
        route.block.locator(".opblock-summary-control").click()
    route.send_as(NPY)
    route.button("Execute").click()
    expect(page.get_by_role("status")).to_contain_text("Nothing was sent: choose a file")


def test_fold_says_that_it_needs_a_model_and_then_folds_one(page, tmp_path):
    route = Route(page, FOLD)
    route.button("Execute").click()
    expect(page.get_by_role("status")).to_contain_text("Nothing was sent: model is required")
    save_file(resnet(), sent := tmp_path / "resnet.safetensors")
    route.choose(sent, "model")
    route.fill("epsilon", "1e-5")
    route.field("exclude").get_by_role("button").click()
    route.fill("exclude", "bn1")
    route.field("batch_norm").locator("select").select_option("remove")
    route.execute()
    assert {key.partition(".")[0] for key in load_file(route.download(tmp_path)) if "running_var" in key} == {"bn1"}


def onnx_file(path, graph):
    onnx = pytest.importorskip("onnx")
    onnx.save(onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]>' + graph), path)
    return path


def test_fold_bakes_in_the_normalization_of_a_chosen_config(page, tmp_path):
    graph = "net (float[1, 3, 4, 4] x) => (float[1, 1, 4, 4] y) <float[1, 3, 1, 1] w = {1, 2, 3}> { y = Conv(x, w) }"
    settings = {"do_normalize": True, "image_mean": [0.5] * 3, "image_std": [0.25] * 3, "rescale_factor": 1 / 255}
    (config := tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    route = Route(page, FOLD)
    route.choose(onnx_file(tmp_path / "net.onnx", graph), "model")
    route.choose(config, "preprocessor_config")
    route.field("input_dtype").locator("select").select_option("uint8")
    route.field("reverse_channels").locator("select").select_option("true")
    route.accept(JSON)
    route.execute()
    baked = route.reply()["input_normalization"]
    assert (baked["dtype"], baked["std"], baked["reverse_channels"]) == ("uint8", [0.25] * 3, True)


def test_a_model_is_inspected_on_a_sample_and_then_repaired(page, tmp_path):
    graph = """rms (float[2, 64] x) => (float[2, 64] y) <float e = {1e-6}> {
        s = Mul(x, x)  m = ReduceMean<axes = [-1]>(s)  a = Add(m, e)  r = Sqrt(a)  y = Div(x, r) }"""
    model = onnx_file(tmp_path / "rms.onnx", graph)
    np.save(sample := tmp_path / "loud.npy", np.full((2, 64), 900, np.float32))
    inspect, repair = Route(page, "post_v1_models_inspect"), Route(page, "post_v1_models_repair")
    inspect.choose(model, "model")
    inspect.execute()
    # A file input that is left empty must not be sent as a sample, so nothing is measured.
    assert [norm["float16"] for norm in inspect.reply()["norms"]] == ["unknown"]
    inspect.choose(sample, "sample")
    inspect.execute()
    assert [(norm["peak"], norm["float16"]) for norm in inspect.reply()["norms"]] == [(900, "overflows")]
    repair.choose(model, "model")
    repair.choose(sample, "sample")
    repair.execute()
    inspect.choose(repair.download(tmp_path), "model")
    inspect.execute()
    assert [norm["float16"] for norm in inspect.reply()["norms"]] == ["safe"]


def test_cases_are_downloaded_and_their_results_checked(page, tmp_path):
    cases = Route(page, "get_v1_operators_activation_cases")
    cases.block.locator("tr[data-param-name='max_elements'] input").fill("100")
    cases.execute()
    with zipfile.ZipFile(path := cases.download(tmp_path), "a") as archive:
        for case in json.loads(archive.read("cases.json"))["cases"]:
            x = np.load(io.BytesIO(archive.read(case["tensors"]["input"])))
            archive.writestr(case["outputs"]["output"], npy(np.clip(x, 0, 6)))
    check = Route(page, "post_v1_operators_activation_check")
    check.choose(path)
    check.execute()
    assert (check.reply()["verdict"], check.reply()["skipped"]) == ("right", 0)


def test_a_form_takes_pixels_and_a_residual(page, x_npy, tmp_path):
    image, added = Route(page, "post_v1_operators_image_normalization_run"), Route(page, RUN_ONCE)
    np.save(pixels := tmp_path / "pixels.npy", np.full((1, 4, 5, 3), 255, np.uint8))
    image.send_as(FORM)
    image.choose(pixels, "input")
    image.execute()
    example = json.loads(image.field("request").locator("textarea").input_value())
    white = (1 - np.array(example["mean"])) / example["std"]
    np.testing.assert_allclose(np.load(image.download(tmp_path))[0, :, 0, 0], white, atol=1e-5)
    added.send_as(FORM)
    added.choose(x_npy, "input")
    added.choose(x_npy, "residual")
    added.execute()
    np.testing.assert_array_equal(load_file(added.download(tmp_path))["sum"], X + X)

"""The docs page in Chromium, used as a newcomer would use it."""

import io
import json
import zipfile

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.api.bodies import BN, NPY, SAFETENSORS, batch_norm, configure, npy
from tests.api.docs.browser import (
    CONFIGURE,
    FOLD,
    FORM,
    INSPECT,
    JSON,
    RUN_ONCE,
    RUN_PLAN,
    Route,
    expect,
    needs_chromium,
    onnx_file,
    rms_file,
    visiting,
)
from tests.models.fold.checkpoint.states import resnet
from tests.pipeline.pages import MARKUP
from tests.servers import Server

pytestmark = [pytest.mark.slow, needs_chromium]

X = np.random.default_rng(0).normal(4, 3, (60_000, 2, 3)).astype(np.float32)
"""A tensor of 1.4 MB, which would freeze the browser's tab if it were shown as JSON."""
Y = np.maximum(0, (X - [[2], [6]]) / np.sqrt(np.array([[1], [4]]) + 1e-5) * [[1], [2]] + [[0], [0.5]])
"""The expected output of the page's batch_normalization example for that tensor."""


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


@pytest.mark.parametrize("operation", ["get_v1_plans_id", "get_v1_plans_id_graph", "get_v2_models_id"])
def test_showing_the_example_plan_in_a_new_browser_does_not_store_it(page, server, operation):
    Route(page, operation).execute(404)
    expect(page.get_by_role("button", name="Configure the example plan")).to_be_visible()
    assert server.http.get("/v1/plans/example").status_code == 404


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
        route.choose(x_npy, field)
        route.send_as(JSON)
        expect(route.editor).to_have_value(before)
        assert route.execute().post_data == before


def test_fold_says_that_it_needs_a_model_and_then_folds_one(page, tmp_path):
    route = Route(page, FOLD)
    route.button("Execute").click()
    expect(page.get_by_role("status")).to_contain_text("Nothing was sent: model is required")
    save_file(resnet(), sent := tmp_path / "resnet.safetensors")
    route.choose(sent, "model")
    route.fill("epsilon", "1e-5")
    route.fill("exclude", "bn1")
    route.field("batch_norm").locator("select").select_option("remove")
    route.execute()
    assert {key.partition(".")[0] for key in load_file(route.download(tmp_path, "model")) if "running_var" in key} == {
        "bn1"
    }
    expect(route.report).to_contain_text("Batch norms that were kept")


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


def test_a_model_is_inspected_and_repaired_with_one_request_each(page, tmp_path):
    model = rms_file(tmp_path)
    np.save(sample := tmp_path / "loud.npy", np.full((2, 64), 900, np.float32))
    inspect, repair, posts = Route(page, INSPECT), Route(page, "post_v1_models_repair"), []
    page.on("request", lambda request: request.method == "POST" and posts.append(request.url.rpartition("/")[2]))
    inspect.choose(model, "model")
    inspect.execute()
    # A file input that is left empty must not be sent as a sample, so nothing is measured.
    expect(inspect.report.locator("h1")).to_contain_text("Incomplete")
    inspect.choose(sample, "sample")
    inspect.execute()
    expect(inspect.report.get_by_role("row", name="overflows")).to_be_in_viewport()
    assert json.loads(inspect.download(tmp_path, "report.json").read_text())["norms"][0]["peak"] == 900
    repair.choose(model, "model")
    repair.choose(sample, "sample")
    repair.execute()
    expect(repair.report).to_contain_text("1 of 1 norm was repaired")
    inspect.choose(repair.download(tmp_path, "model.onnx"), "model")
    inspect.execute()
    expect(inspect.report.locator("h1")).to_contain_text("Passed")
    assert posts == ["inspect", "inspect", "repair", "inspect"]


@pytest.mark.parametrize("accept", [FORM, "text/html"])
def test_a_name_in_a_model_stays_text(page, tmp_path, accept):
    onnx = pytest.importorskip("onnx")
    model = onnx.load(path := rms_file(tmp_path))
    for node in model.graph.node:
        node.name = f"/a{MARKUP}/{node.op_type}"
    onnx.save(model, path)
    route = Route(page, INSPECT)
    route.choose(path, "model")
    route.accept(accept)
    route.execute()
    expect(route.report).to_contain_text(MARKUP)
    assert route.report.locator("script, img").count() == 0
    assert "scripts" not in route.answer.locator("iframe").get_attribute("sandbox")
    assert "Incomplete" in route.download(tmp_path, "report.html").read_text()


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
    expect(check.report.locator("h1")).to_contain_text("Right")
    assert json.loads(check.download(tmp_path, "report.json").read_text())["skipped"] == 0


def test_a_form_takes_tensors_from_a_checkpoint_by_key(page, x_npy, tmp_path):
    statistics = {"bn.mean": np.float32([1, 2]), "bn.var": np.float32([4, 4])}
    save_file(statistics, checkpoint := tmp_path / "net.safetensors")
    route = Route(page, RUN_ONCE)
    route.send_as(FORM)
    tensors = {key.removeprefix("bn."): {"file": checkpoint.name, "key": key} for key in statistics}
    route.fill("request", json.dumps(tensors | {"epsilon": 0}))
    route.choose(x_npy, "input")
    route.choose(checkpoint, "other files")
    route.execute()
    np.testing.assert_allclose(np.load(route.download(tmp_path)), (X - [[1], [2]]) / 2, atol=1e-5)


def test_a_models_norm_is_stored_and_then_run_on_bare_bytes(page, server, tmp_path):
    store, run = Route(page, "post_v1_models_configure"), Route(page, RUN_PLAN)
    store.choose(rms_file(tmp_path), "model")
    store.fill("prefix", "page")
    store.execute(201)
    [plan] = store.reply()["plans"]
    np.full((2, 64), -3, np.float32).tofile(bare := tmp_path / "x.bin")
    run.block.locator("tr[data-param-name='id'] input").fill(plan["id"])
    run.send_as("application/octet-stream")
    run.choose(bare)
    run.execute()
    server.http.delete(f"/v1/plans/{plan['id']}")
    np.testing.assert_allclose(np.fromfile(run.download(tmp_path), np.float32), [-1] * 128, atol=1e-5)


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

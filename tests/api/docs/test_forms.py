"""The forms of the docs page send what they show."""

import json
import os
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pytest

from tests.api.bodies import NPY, X
from tests.api.docs.browser import (
    FOLD,
    FORM,
    INSPECT,
    JSON,
    RUN_ONCE,
    RUN_PLAN,
    Route,
    expect,
    needs_chromium,
    rms_file,
)

pytestmark = [pytest.mark.slow, needs_chromium]


def shown_files(part):
    return part.locator("input[type=file]").evaluate_all("inputs => inputs.map(input => input.files[0]?.name)")


@pytest.mark.parametrize("detour", ["close and reopen", "switch to JSON and back", "close and reopen in JSON"])
def test_a_form_keeps_what_was_typed_and_chosen(page, tmp_path, detour):
    np.save(path := tmp_path / "x.npy", np.ones((1, 2, 3), np.float32))
    typed = '{"mean": [0, 0], "var": [4, 16], "epsilon": 0}'
    route = Route(page, RUN_ONCE)
    route.send_as(FORM)
    route.fill("request", typed)
    route.choose(path, "input")
    if "JSON" in detour:
        route.send_as(JSON)
    if "reopen" in detour:
        route.reopen()
    if "JSON" in detour:
        assert json.loads(route.editor.input_value())["mean"] == [2, 6]
        route.send_as(FORM)
    expect(route.field("request").locator("textarea")).to_have_value(typed)
    assert shown_files(route.field("input")) == ["x.npy"]
    route.execute()
    np.testing.assert_allclose(np.load(route.download(tmp_path))[0, :, 0], [0.5, 0.25])


def test_a_reopened_route_keeps_its_json(page):
    route = Route(page, RUN_PLAN)
    route.editor.fill(typed := '{"input": [[[9, 9, 9], [9, 9, 9]]]}')
    route.reopen()
    expect(route.editor).to_have_value(typed)
    assert route.execute().post_data == typed


def test_after_the_first_of_two_samples_is_removed_the_one_that_is_shown_is_sent(page, tmp_path):
    route = Route(page, INSPECT)
    route.choose(rms_file(tmp_path), "model")
    route.accept(JSON)
    for peak in (900, 3):
        np.save(sample := tmp_path / f"{peak}.npy", np.full((2, 64), peak, np.float32))
        route.choose(sample, "sample")
        route.field("sample").get_by_role("button", name="Add").click()
    route.execute()
    assert route.reply()["norms"][0]["peak"] == 900
    route.field("sample").get_by_role("button", name="Remove").first.click()
    assert shown_files(route.field("sample")) == ["3.npy", None]
    route.execute()
    assert route.reply()["norms"][0]["peak"] == 3


def test_a_file_that_was_removed_is_not_sent(page, tmp_path):
    np.save(path := tmp_path / "x.npy", X)
    route = Route(page, RUN_PLAN)
    route.send_as(NPY)
    route.choose(path)
    route.execute()
    route.button("Remove").click()
    route.button("Execute").click()
    expect(page.get_by_role("status")).to_contain_text("Nothing was sent: the body is required, so choose a file")
    expect(route.answer).to_have_count(0)


@pytest.mark.parametrize(("operation", "kind", "field"), [(RUN_PLAN, NPY, None), (RUN_ONCE, FORM, "input")])
def test_a_file_that_was_rewritten_is_asked_for_again_and_then_sent(page, tmp_path, operation, kind, field):
    path, route = tmp_path / "x.npy", Route(page, operation)

    def write(items):
        np.save(path, np.ones((items, 2, 3), np.float32))
        os.utime(path, (items * 1000, items * 1000))

    def choose_and_count_items():
        # The browser's own way to choose a file, which sends no event if the path is the same as before.
        (route.field(field) if field else route.block).locator("input[type=file]").evaluate("it => window.chosen = it")
        session = page.context.new_cdp_session(page)
        chosen = session.send("Runtime.evaluate", {"expression": "window.chosen"})["result"]["objectId"]
        session.send("DOM.setFileInputFiles", {"files": [str(path)], "objectId": chosen})
        route.execute()
        return len(np.load(route.download(tmp_path)))

    route.send_as(kind)
    for items in (1, 2):
        write(items)
        assert choose_and_count_items() == items
    write(3)
    route.button("Execute").click()
    expect(page.get_by_role("status")).to_contain_text("x.npy has changed on disk since you chose it. Choose it again")
    assert choose_and_count_items() == 3


def test_add_under_set_gives_an_empty_item(page):
    route = Route(page, "get_v1_operators_rms_normalization_cases")
    route.block.locator("tr[data-param-name='max_elements'] input").fill("64")
    row = route.block.locator("tr[data-param-name='set']")
    row.get_by_role("button", name="Add").click()
    expect(row.locator("input")).to_have_value("")
    assert "set" not in parse_qs(urlsplit(route.execute().url).query)
    row.locator("input").fill("epsilon=1e-6")
    row.get_by_role("button", name="Add").click()
    assert parse_qs(urlsplit(route.execute().url).query)["set"] == ["epsilon=1e-6"]


def test_text_is_sent_as_it_was_typed(page, tmp_path):
    route = Route(page, FOLD)
    route.choose(rms_file(tmp_path), "model")
    route.fill("exclude", typed := "a/b, c%20é&d=[e]")
    route.field("exclude").get_by_role("button", name="Add").click()
    route.execute(422)
    assert typed in route.reply()["detail"]

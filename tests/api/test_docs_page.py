import shutil

import pytest

from tests.servers import Server


def test_every_json_example_succeeds_in_the_order_of_the_page():
    with Server() as server:
        tried = 0
        paths = server.http.get("/openapi.json").json()["paths"]
        operations = [(method, path, about) for path, methods in paths.items() for method, about in methods.items()]
        for method, path, about in sorted(operations, key=lambda operation: operation[0] == "delete"):
            content = about.get("requestBody", {}).get("content", {"application/json": {"example": None}})
            if "application/json" in content and "sharedmemory" not in path:
                named = {p["name"]: p["example"] for p in about.get("parameters", ()) if p["in"] == "path"}
                query = {
                    p["name"]: p["example"]
                    for p in about.get("parameters", ())
                    if p["name"] == "set" and "example" in p
                }
                body = content["application/json"]["example"]
                reply = server.http.request(method, path.format(**named), params=query, json=body)
                assert str(reply.status_code) in about["responses"], (path, reply.text)
                assert reply.is_success
                assert not path.endswith("validate") or reply.json()["valid"]
                assert not path.endswith("compare") or reply.json()["passed"]
                tried += 1
        assert tried > 50


def test_a_browser_executes_examples_with_a_key_and_no_internet(tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with Server(env={"NORMSERVE_API_KEYS": "sesame"}) as server, playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
        page, foreign, errors = browser.new_page(), [], []
        page.set_default_timeout(120_000)
        page.on("pageerror", lambda error: errors.append(error))
        page.route(
            lambda url: not url.startswith(server.url),
            lambda route: (foreign.append(route.request.url), route.abort()),
        )
        page.goto(server.url)
        page.get_by_role("button", name="Authorize").click()
        page.locator(".modal-ux input").fill("sesame")
        page.locator(".modal-ux button.authorize").click()
        page.locator(".modal-ux button.btn-done").click()

        # The plan's example comes first: it must not need another to have been executed.
        for operation in ("post_v1_plans_id_run", "post_v1_operators_batch_normalization_run"):
            block = page.locator(f"[id$='-{operation}']")
            block.locator(".opblock-summary-control").click()
            block.get_by_role("button", name="Execute").click()
            answer = block.locator(".live-responses-table tbody")
            assert answer.locator(".response-col_status").inner_text() == "200"
            assert "2.49999" in answer.inner_text()
        block.screenshot(path=tmp_path / "docs.png")
        browser.close()
    assert (foreign, errors) == ([], [])

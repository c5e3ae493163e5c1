"""The page's example requests succeed, and its example replies are what a server answers to them."""

import io
import json
import re
import zipfile

import numpy as np
import pytest
from pydantic import TypeAdapter

from normserve.api.http.routing import MODELS
from normserve.operators import OPERATORS
from tests.api.bodies import BN, NPY, SAFETENSORS, X, batch_norm, configure, npy
from tests.apps import App

JSON = "application/json"
OF_THIS_SERVER = ("/v1/devices", "/v1/info", "/metrics")
"""The routes whose replies differ from one machine to the next."""


@pytest.fixture(scope="module")
def paths(http):
    return http.get("/openapi.json").json()["paths"]


def operations(paths):
    """The routes in the page's order, except that delete comes last."""
    found = [(method, path, about) for path, methods in paths.items() for method, about in methods.items()]
    return sorted(found, key=lambda operation: operation[0] == "delete")


def assert_alike(shown, actual, where):
    """The page's results come from the float64 references, so numbers may differ by rounding."""
    if isinstance(shown, dict):
        assert shown.keys() == actual.keys(), where
        for key in shown:
            assert_alike(shown[key], actual[key], f"{where} {key}")
    elif isinstance(shown, list):
        for pair in zip(shown, actual, strict=True):
            assert_alike(*pair, where)
    else:
        assert shown == pytest.approx(actual, abs=1e-5), where


def test_every_json_example_succeeds_in_the_order_of_the_page_and_gives_the_reply_shown(paths):
    tried = 0
    with App() as app:
        for method, path, about in operations(paths):
            content = about.get("requestBody", {}).get("content", {JSON: {"example": None}})
            if JSON not in content or "sharedmemory" in path:
                continue
            given = [parameter for parameter in about.get("parameters", ()) if "example" in parameter]
            named, query = ({p["name"]: p["example"] for p in given if p["in"] == place} for place in ("path", "query"))
            reply = app.http.request(method, path.format(**named), params=query, json=content[JSON]["example"])
            assert str(reply.status_code) in about["responses"], (path, reply.text)
            assert reply.is_success
            assert not path.endswith("validate") or reply.json()["valid"]
            assert not path.endswith("compare") or reply.json()["passed"]
            tried += 1
            if reply.headers.get("content-type") != JSON:
                continue
            shown, actual = about["responses"][str(reply.status_code)]["content"][JSON]["example"], reply.json()
            if path in OF_THIS_SERVER:
                assert shown.keys() == actual.keys(), path
                continue
            if path == "/v1/plans":  # the page lists only the first
                del actual["items"][1:]
            elif path == "/v2/repository/index":
                del actual[1:]
            elif path.endswith("infer"):
                actual["id"] = shown["id"]
            assert_alike(shown, actual, path)
    assert tried > 50


def test_a_forms_example_needs_only_the_files_that_it_leaves_out(http, paths):
    def as_file(tensor):
        tensor = tensor if isinstance(tensor, dict) else {"data": tensor}
        return npy(np.array(tensor["data"], tensor.get("dtype", "float32")))

    for path in [path for path in paths if re.fullmatch(r"/v1/(operators/\w+|graphs)/(run|compare)", path)]:
        content = paths[path]["post"]["requestBody"]["content"]
        fields, whole = content["multipart/form-data"]["schema"]["properties"], content[JSON]["example"]
        [request] = fields["request"]["examples"]
        tensors, kept = whole | whole.get("inputs", {}), json.loads(request)
        files = {name: as_file(tensors[name]) for name in fields if tensors.get(name) != kept.get(name)}
        reply = http.post(path, data={"request": request}, files=files, headers={"accept": JSON})
        assert_alike(http.post(path, json=whole).json(), reply.json(), path)


@pytest.mark.parametrize("name", OPERATORS)
def test_the_example_cases_can_be_checked_and_zeros_are_wrong(http, paths, name):
    base = f"/v1/operators/{name}"
    query = {p["name"]: p["example"] for p in paths[f"{base}/cases"]["get"]["parameters"] if "example" in p}
    body = io.BytesIO(http.get(f"{base}/cases", params=query | {"max_elements": 64}).raise_for_status().content)
    with zipfile.ZipFile(body, "a") as archive:
        for case in json.loads(archive.read("cases.json"))["cases"][:5]:
            for slot, file in case["outputs"].items():
                archive.writestr(file, npy(np.zeros(case["shapes"][slot], case["dtypes"][slot])))
    report = http.post(f"{base}/check", content=body.getvalue(), headers={"content-type": "application/zip"})
    assert report.json()["verdict"] == "wrong"


def test_every_reply_has_an_example(paths):
    """Without an example, Swagger UI fills the schema with "string" and 0."""
    for _, path, about in operations(paths):
        for status, reply in about["responses"].items():
            for media_type, content in reply.get("content", {}).items():
                assert "example" in content or not media_type.endswith("json"), (path, status)


def test_the_example_reports_have_the_fields_of_real_ones(http, paths):
    schemas = http.get("/openapi.json").json()["components"]["schemas"]
    for path in [path for path in paths if path.startswith("/v1/models/")] + [f"{BN}/check"]:
        content = paths[path]["post"]["responses"]["200"]["content"][JSON]
        name = content["schema"]["$ref"].rpartition("/")[2]
        TypeAdapter(MODELS[name]).validate_python(content["example"])
        assert content["example"].keys() <= schemas[name]["properties"].keys(), path


def test_every_reference_leads_to_a_schema(http):
    """pydantic renames two classes of one name, and the routes would still refer to that name."""
    reply = http.get("/openapi.json")
    assert set(re.findall(r"#/components/schemas/([^\"]+)", reply.text)) <= reply.json()["components"]["schemas"].keys()


def test_a_routes_example_error_is_one_that_it_gives(http, paths):
    for method, path, about in operations(paths):
        [content] = about["responses"]["default"]["content"].values()
        request = {"headers": {"origin": "https://example.com"}}
        if path.endswith("/cases"):
            request = {"params": {"dtype": "float8"}}
        elif path.endswith("/check"):
            zipfile.ZipFile(empty := io.BytesIO(), "w").close()
            request = {"content": empty.getvalue()}
        elif kind := OPERATORS.get(about["tags"][0]):
            example = about["requestBody"]["content"][JSON]["example"]
            request = {"json": {name: value for name, value in example.items() if name != kind.slots[0].name}}
        elif path.startswith("/v1/graphs/"):
            request = {"json": {"nodes": []}}
        elif path.startswith("/v1/models/"):
            request = {"files": {"sample": b""}}
        elif "{id}" in path:
            request = {"json": {"inputs": []}} if method == "post" else {}
        url = path.format(id="other", version=1, region="other")
        assert http.request(method, url, **request).json() == content["example"], path


def test_no_schema_has_a_default_that_would_make_its_field_required(http):
    schemas = http.get("/openapi.json").json()["components"]["schemas"]
    assert '"default":' not in json.dumps(schemas)
    assert schemas["GraphRequest"]["properties"]["device"]["description"].endswith('The default is `"auto"`.')


def test_the_page_defines_the_words_that_it_uses(paths):
    assert "coeff  = alpha" in paths["/v1/operators/local_response_normalization/run"]["post"]["description"]
    assert "`fragile`: The kernel is right on ordinary values" in paths[f"{BN}/check"]["post"]["description"]


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operators_routes_show_its_formula_and_every_field(paths, name):
    text = paths[f"/v1/operators/{name}/run"]["post"]["description"]
    assert "=" in text.split("```")[1]
    for field in [*(slot.name for slot in OPERATORS[name].slots), *OPERATORS[name].model_fields]:
        assert f"\n| `{field}` |" in text


@pytest.mark.parametrize(("accept", "name"), [(NPY, "output.npy"), (SAFETENSORS, "outputs.safetensors")])
def test_a_binary_reply_is_an_attachment(http, accept, name):
    reply = http.post(configure(http, batch_norm()), content=npy(X), headers={"content-type": NPY, "accept": accept})
    assert reply.headers["content-disposition"] == f'attachment; filename="{name}"'

import gzip
import json
import zlib

import numpy as np
import pytest

from tests.api.v2 import models
from tests.api.v2.models import (
    HEADER,
    NUMPY,
    as_binary,
    as_json,
    assert_equal,
    assert_refused,
    message,
    normalized,
    outputs_of,
    sample,
)
from tests.apps import App
from tests.servers import metric

INFER = "/v2/models/v2-FP32/infer"
X = sample()


@pytest.mark.parametrize("batch", [0, 2, 20_001])
@pytest.mark.parametrize("binary_out", [False, True])
@pytest.mark.parametrize("binary_in", [False, True])
@pytest.mark.parametrize("datatype", NUMPY)
def test_every_datatype_works_as_json_and_as_binary(v2, datatype, binary_in, binary_out, batch):
    x = sample(datatype, batch if binary_in else min(batch, 500))
    request = {"inputs": [(as_binary if binary_in else as_json)("input", x)]}
    request["parameters"] = {"binary_data_output": binary_out}
    reply = v2.post(f"/v2/models/v2-{datatype}/infer", **message(request, *[x] * binary_in))
    assert_equal(outputs_of(reply)["output"], normalized(x))
    assert reply.headers["content-type"] == ("application/octet-stream" if binary_out else "application/json")
    assert (HEADER in reply.headers) == binary_out


@pytest.mark.parametrize("content_type", [None, "application/json", "application/octet-stream", "text/plain"])
def test_content_type_and_unknown_fields_are_ignored(v2, content_type):
    tensor = as_json("input", X) | {"data": X.tolist(), "parameters": {"content_type": "np"}, "contents": None}
    request = {"id": "é\n1", "model_name": "other", "parameters": {"priority": 3}, "inputs": [tensor], "outputs": None}
    headers = {"content-type": content_type} if content_type else {}
    reply = v2.post(INFER, content=b"\xef\xbb\xbf" + json.dumps(request).encode(), headers=headers)
    output = {"name": "output", "datatype": "FP32", "shape": [2, 3, 5], "data": normalized(X).ravel().tolist()}
    assert reply.json() == {"model_name": "v2-FP32", "model_version": "1", "id": "é\n1", "outputs": [output]}


def test_a_reply_has_an_id_and_the_headers_of_a_run(v2):
    one, other = (v2.post(f"{INFER}?verify=true&device=cpu", json={"inputs": [as_json("input", X)]}) for _ in "12")
    assert one.json()["id"] != other.json()["id"]
    assert one.headers["normserve-device"] == "cpu:0"
    assert one.headers["normserve-plan-digest"] == v2.get("/v1/plans/v2-FP32").json()["digest"]
    assert one.headers["normserve-within-tolerance"] == "true"
    assert "kernel;dur=" in one.headers["server-timing"]


def test_non_finite_numbers_are_read_in_any_spelling_and_written_as_strings(v2):
    data = '[NaN, null, "NaN", Infinity, "Infinity", -Infinity]'
    body = f'{{"inputs": [{{"name": "input", "shape": [2, 3], "datatype": "fp32", "data": {data}}}]}}'
    reply = v2.post("/v2/models/v2-copy/infer", content=body)
    assert reply.json()["outputs"][0]["data"] == ["NaN", "NaN", "NaN", "Infinity", "Infinity", "-Infinity"]


def test_outputs_come_as_named_and_each_in_its_own_form(v2):
    def infer(outputs):
        request = {"inputs": [as_json("x", X)], "outputs": outputs, "parameters": {"binary_data_output": True}}
        return v2.post("/v2/models/v2-graph/infer", json=request)

    reply = infer([{"name": "act", "parameters": {"binary_data": False}}, {"name": "bn"}])
    outputs = outputs_of(reply)
    assert list(outputs) == ["act", "bn"]
    assert len(reply.content) == int(reply.headers[HEADER]) + X.nbytes
    assert_equal(outputs["bn"], normalized(X))
    assert_equal(outputs["act"], np.maximum(normalized(X), 0))
    assert list(outputs_of(infer([{"name": "act"}]))) == ["act"]
    assert list(outputs_of(infer([]))) == ["bn", "act"]


@pytest.mark.parametrize("count", [3, 300_001])
def test_unaligned_tensors(v2, count):
    half, wide = (np.random.default_rng(1).normal(size=count).astype(dtype) for dtype in (np.float16, np.float64))
    request = {"inputs": [as_binary("half", half), as_binary("wide", wide)], "parameters": {"binary_data_output": True}}
    outputs = outputs_of(v2.post("/v2/models/v2-mixed/infer", **message(request, half, wide)))
    assert_equal(outputs["half/relu"], np.maximum(half, 0))
    assert_equal(outputs["wide/relu"], np.maximum(wide, 0))


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(
    ("encoding", "pack"), [("gzip", gzip.compress), ("deflate", zlib.compress), ("identity", bytes)]
)
def test_compressed_and_chunked_bodies(v2, encoding, pack, chunked):
    sent = message({"inputs": [as_binary("input", X)]}, X)
    body, headers = pack(sent["content"]), sent["headers"] | {"content-encoding": encoding, "accept-encoding": "gzip"}
    reply = v2.post(INFER, content=iter([body[:9], body[9:]]) if chunked else body, headers=headers)
    assert_equal(outputs_of(reply)["output"], normalized(X))
    assert "content-encoding" not in reply.headers


def test_a_raw_body_is_the_only_input(v2):
    def infer(name, body):
        return v2.post(f"/v2/models/{name}/infer", content=body, headers={HEADER: "0"})

    reply = infer("v2-FP32", X.tobytes())
    assert reply.content.endswith(normalized(X).tobytes())
    assert_equal(outputs_of(reply)["output"], normalized(X))
    assert outputs_of(infer("v2-FP32", b""))["output"].shape == (0, 3, 5)
    assert_refused(infer("v2-FP32", X.tobytes()[:-4]), 400, "116 bytes", "a multiple of 60")
    assert_refused(infer("v2-copy", X.tobytes()), 422, "[-1, -1]")
    assert_refused(infer("v2-mixed", X.tobytes()), 422, "2 open")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"name": "imput"}, ["did you mean 'input'"]),
        ({"name": "mean"}, ["mean was bound"]),
        ({"datatype": "INT32"}, ["inputs[0].datatype", "FP32"]),
        ({"datatype": "FP64"}, ["float64", "float32"]),
        ({"shape": [2, 5, 3]}, ["[2, 5, 3]", "[-1, 3, 5]"]),
        ({"shape": [-1, 3, 5]}, ["inputs[0].shape[0]"]),
        ({"shape": [3, 3, 5]}, ["30 elements", "45"]),
        ({"shape": [1] * 7, "data": [0]}, ["rank 7"]),
        ({"data": [True] * 30}, ["boolean"]),
        ({"data": [1e39] * 30}, ["too large"]),
        ({"data": None}, ["needs one of data", "has 0"]),
        ({"parameters": {"binary_data_size": 120}}, ["needs one of data", "has 2"]),
        ({"parameters": {"binary_data_size": "120"}}, ["binary_data_size", "integer"]),
    ],
)
def test_wrong_inputs(v2, change, words):
    assert_refused(v2.post(INFER, json={"inputs": [as_json("input", X) | change]}), 422, *words)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"inputs": []}, "input is required"),
        ({"inputs": [as_json("input", X)] * 2}, "twice"),
        ({"inputs": [{}] * 100_000}, "inputs"),
        ({"outputs": [{"name": "outptu"}]}, "did you mean 'output'"),
        ({"outputs": [{"name": "output"}] * 2}, "twice"),
    ],
)
def test_wrong_requests(v2, change, words):
    assert_refused(v2.post(INFER, json={"inputs": [as_json("input", X)]} | change), 422, words)


def test_bodies_that_differ_from_their_own_sizes(v2):
    request = {"inputs": [as_binary("input", X)]}
    assert_refused(v2.post(INFER, **message(request, X[:1])), 400, "add up to 120", "60 bytes follow")
    assert_refused(v2.post(INFER, **message(request, X, X)), 400, "add up to 120", "240 bytes follow")
    assert_refused(v2.post(INFER, json=request), 400, HEADER)
    assert_refused(v2.post(INFER, content=message(request, X)["content"]), 400, "not valid JSON")
    request["inputs"][0]["shape"][0] = 1
    assert_refused(v2.post(INFER, **message(request, X)), 400, "binary_data_size 120", "needs 60")


@pytest.mark.parametrize("length", ["", "-1", "1.5", "two", "3", "999999999999", "9" * 5000])
def test_wrong_header_lengths(v2, length):
    assert_refused(v2.post(INFER, content=b"{}", headers={HEADER: length}), 400, HEADER)


def test_limits_and_keys():
    with App(max_body_bytes="8MiB", max_json_bytes="64KiB", memory_budget="10MiB", api_keys="secret") as app:
        http = app.http
        assert http.get("/v2/health/ready").status_code == 200
        assert_refused(http.get("/v2"), 401, "Bearer")
        assert_refused(http.post(INFER), 401, "Bearer")
        http.headers["authorization"] = "Bearer secret"
        models.configure(http)

        def infer(name, binary_out=True, **arrays):
            inputs = [as_binary(*item) for item in arrays.items()]
            request = {"inputs": inputs, "parameters": {"binary_data_output": binary_out}}
            return http.post(f"/v2/models/{name}/infer", **message(request, *arrays.values()))

        bomb = {"content": gzip.compress(bytes(2**26)), "headers": {"content-encoding": "gzip", HEADER: "0"}}
        assert_refused(http.post(INFER, **bomb), 413)
        assert_refused(http.post(INFER, **message({"inputs": [], "id": "x" * 2**16})), 413, "JSON")
        assert_refused(infer("v2-FP32", input=sample(batch=150_000)), 413, "8.0 MiB")
        assert_refused(infer("v2-FP32", False, input=sample(batch=2000)), 413, "binary")
        # The budget has room for these 7 MiB once: for a run in place, but not for a copy.
        wide = np.ones(7 * 2**17)
        assert_refused(infer("v2-mixed", half=np.ones(1, np.float16), wide=wide), 413, "memory budget")
        assert_equal(outputs_of(infer("v2-mixed", half=np.ones(4, np.float16), wide=wide))["wide/relu"], wide)
        assert metric(http, "normserve_memory_reserved_bytes") == 0


def test_a_repeated_json_is_matched_with_each_request_s_own_bytes(v2):
    request = {"inputs": [as_binary("input", X)], "parameters": {"binary_data_output": True}}
    for x in (X, X + 1, X):
        assert_equal(outputs_of(v2.post(INFER, **message(request, x)))["output"], normalized(x))
    assert v2.post(INFER, **message(request, X[:1])).status_code == 400
    assert v2.post("/v2/models/v2-graph/infer", **message(request, X)).status_code == 422


def test_the_same_json_again_is_read_with_its_own_bytes_and_plan(v2):
    def configure(outputs):
        nodes = [{"name": f"{name}2", "operator": "activation", "input": name, "activation": "relu"} for name in "ab"]
        graph = {"inputs": {name: {"shape": [-1]} for name in "ab"}, "nodes": nodes, "outputs": outputs}
        assert v2.post("/v1/graphs/configure", json=graph | {"name": "v2-again", "replace": True}).is_success

    def infer(inputs, *binary):
        return v2.post("/v2/models/v2-again/infer", **message({"inputs": inputs}, *binary))

    a, b = np.float32([1, 2]), np.float32([3, 4, 5])
    both, mixed = [as_binary("b", b), as_binary("a", a)], [as_json("b", b), as_binary("a", a)]
    configure(["a2", "b2"])
    for scale in (1, 2):
        found = outputs_of(infer(both, b * scale, a * scale))
        assert (found["a2"].tolist(), found["b2"].tolist()) == ((a * scale).tolist(), (b * scale).tolist())
        assert outputs_of(infer(mixed, a * scale))["b2"].tolist() == b.tolist()
    assert infer(both, b, a, a).status_code == 400
    configure(["b2"])
    assert list(outputs_of(infer(both, b, a))) == ["b2"]


def test_integers_are_held_to_the_plans_datatype_and_its_range(v2):
    route, x = "/v2/models/v2-requantize/infer", np.uint8([0, 255])
    assert_equal(outputs_of(v2.post(route, json={"inputs": [as_json("input", x)]}))["output"], np.int8([-128, 127]))
    for element in (256, 0.5, None):
        reply = v2.post(route, json={"inputs": [as_json("input", x) | {"data": [0, element]}]})
        assert_refused(reply, 422, "from 0 to 255")
    reply = v2.post("/v2/models/v2-copy/infer", json={"inputs": [as_json("input", x[None])]})
    assert_refused(reply, 422, "uint8", "configure")

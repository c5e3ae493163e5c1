"""Invalid requests get a clear error, and never a 500."""

import json
import re

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from normserve.api import examples
from normserve.operators import OPERATORS
from tests.api.bodies import BN, NPY, SAFETENSORS, X, batch_norm, configure, npy, problems

RUN = batch_norm(input=X.tolist())


@pytest.mark.parametrize("step", ["validate", "configure", "run", "compare"])
@pytest.mark.parametrize(
    ("change", "code", "field", "says"),
    [
        ({"epsilon": None}, "missing_field", "epsilon", "1e-5 in PyTorch.*1e-3 in Keras"),
        ({"epsilon": "1e-5"}, "wrong_type", "epsilon", "number, not text in quotes"),
        ({"epsilon": True}, "wrong_type", "epsilon", "number"),
        ({"gama": [1, 1]}, "unknown_field", "gama", "did you mean 'gamma'"),
        ({"weight": [1, 1]}, "unknown_field", "weight", "did you mean 'gamma'"),
        ({"mean": 0.5}, "wrong_type", "mean", "must be a tensor"),
        ({"mean": {}}, "missing_field", "mean", "shape, or data"),
        ({"mean": {"shape": [2], "dtpye": "f16"}}, "unknown_field", "mean.dtpye", "did you mean 'dtype'"),
        ({"mean": {"shape": [2.5]}}, "wrong_type", "mean.shape[0]", "integer"),
        ({"mean": {"shape": [2], "dtype": "int4"}}, "unknown_value", "mean.dtype", "float32.*not 'int4'"),
        ({"mean": [0, None]}, "not_a_number", "mean", r"mean\[1\]"),
        ({"mean": [0, True]}, "not_a_number", "mean", r"mean\[1\]"),
        ({"mean": [0, 1e39]}, "number_out_of_range", "mean", "float32"),
        ({"input": [[1, 2], [3]]}, "ragged_data", "input", r"input\[1\]"),
        ({"activation": "clipped_relu"}, "unknown_value", "activation.function", "bounded_relu"),
        ({"activation": "leaky_relu"}, "missing_field", "activation.slope", "leaky_relu"),
        ({"activation": {"function": "relu", "upper": 6}}, "unknown_field", "activation.upper", "takes none"),
        ({"layout": "NHWC"}, "unknown_field", "layout", "inside a tensor"),
        ({"moving_mean": [0, 0]}, "unknown_field", "moving_mean", "did you mean 'mean'"),
        ({"mean": {"shape": [2**60]}}, "out_of_range", "mean.shape[0]", "less than"),
        ({"device": "cuda"}, "unknown_value", "device", "opencl:0"),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_a_schema_error_is_422_on_every_route(http, step, change, code, field, says):
    reply = http.post(f"{BN}/{step}", json=RUN | change)
    assert problems(reply) == {(code, field)}
    assert re.search(says, reply.json()["detail"])


@pytest.mark.parametrize(
    ("change", "code", "field"),
    [
        ({"name": "../x"}, "bad_name", "name"),
        ({"name": "a\n"}, "bad_name", "name"),
        ({"name": "a" * 129}, "bad_name", "name"),
        ({"name": "stats"}, "reserved_name", "name"),
        ({"name": "sha256-0"}, "reserved_name", "name"),
        ({"input": {"shape": [-2, 2]}}, "negative_extent", "input.shape"),
        ({"input": {"shape": [1, 2, 1, 1, 1, 1, 1]}}, "rank_too_high", "input"),
        ({"input": {"shape": [10**15, 2, 0]}}, "too_many_elements", "input"),
        ({"input": {"shape": [-1, 2], "data": [1, 2]}}, "open_extent_with_data", "input"),
        ({"input": {"shape": [2, 2], "data": [1, 2]}}, "data_shape_mismatch", "input"),
        ({"output": [[1, 2]]}, "unexpected_data", "output"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_rule_gets_200_from_validate_and_422_from_other_routes(http, change, code, field):
    assert problems(http.post(f"{BN}/validate", json=RUN | change), 200) == {(code, field)}
    for step in ("configure", "run"):
        assert problems(http.post(f"{BN}/{step}", json=RUN | change)) == {(code, field)}


def test_a_reply_echoes_no_data_and_lists_a_hundred_problems_at_most(http):
    assert len(http.post(f"{BN}/run", json=RUN | {"mean": ["secret" * 9] * 50_000}).content) < 1000
    assert len(http.post(f"{BN}/run", json=RUN | {f"k{n}": 1 for n in range(50_000)}).content) < 1000
    assert len(problems(http.post("/v1/graphs/run", json={"nodes": [1] * 500, "outputs": []}))) == 100


@pytest.mark.parametrize(
    ("content", "headers", "status", "says"),
    [
        (b'{"input": [', {}, 400, "not valid JSON"),
        (npy(X), {}, 400, NPY),
        (npy(X)[:-4], {"content-type": NPY}, 400, "24"),
        (npy(X) + b"more", {"content-type": NPY}, 400, "24"),
        (b"[]", {}, 422, "object of tensors"),
        (b"{}", {}, 422, "input is required"),
        (b'{"input": {"shape": [1, 2, 3]}}', {}, 422, "input.data is required"),
        (json.dumps({"input": X.tolist(), "mean": [0, 0]}), {}, 422, "mean was bound"),
        (json.dumps({"input": {"data": X.tolist(), "layout": "NHWC"}}), {}, 422, "NHWC.*NCHW"),
        (json.dumps({"input": X.tolist(), "device": "cpu"}), {}, 422, r"\?device="),
        (b'{"input": []}', {}, 422, 'needs a "shape"'),
        (safetensors.numpy.save({"inptu": X}), {"content-type": SAFETENSORS}, 422, "did you mean 'input'"),
        (npy(X.astype(np.float64)), {"content-type": NPY}, 422, "float64.*float32"),
        (npy(X.astype(np.int32)), {"content-type": NPY}, 422, "i4|int32"),
        (npy(X.transpose(0, 2, 1)), {"content-type": NPY}, 422, r"\[1, 3, 2\].*\[-1, 2, 3\].*looks like NHWC"),
        (npy(X[0]), {"content-type": NPY}, 422, "add the batch axis"),
        (npy(X), {"content-type": "text/csv"}, 415, NPY),
        (npy(X), {"content-type": NPY, "accept": "image/png"}, 406, SAFETENSORS),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_a_bad_run_is_told_what_to_change(http, content, headers, status, says):
    reply = http.post(configure(http, batch_norm()), content=content, headers=headers)
    problems(reply, status)
    assert re.search(says, reply.json()["detail"])


@pytest.mark.parametrize(
    ("query", "field"), [("devise=cpu", "devise"), ("device=tpu", "device"), ("verify=2", "verify")]
)
def test_a_bad_query_is_not_ignored(http, query, field):
    assert {name for _, name in problems(http.post(f"{BN}/run?{query}", json=RUN))} == {field}


def test_npy_holds_neither_two_outputs_nor_bfloat16(http):
    route = "/v1/operators/fuse_batch_normalization/run"
    problems(http.post(route, json=OPERATORS["fuse_batch_normalization"].example, headers={"accept": NPY}), 406)
    body = RUN | {"input": {"data": X.tolist(), "dtype": "bf16"}}
    problems(http.post(f"{BN}/run", json=body, headers={"accept": NPY}), 406)


@pytest.mark.parametrize("device", ["opencl", "gles:0", "cpu:1"])
def test_a_named_device_is_never_replaced_by_another(http, device):
    assert http.post(f"{BN}/validate", json=RUN | {"device": device}).json()["valid"]
    for reply in (
        http.post(f"{BN}/run", json=RUN | {"device": device}),
        http.post(f"{BN}/configure", json=RUN | {"device": device}),
        http.post(configure(http, batch_norm()), params={"device": device}, json={"input": X.tolist()}),
    ):
        assert problems(reply, 503) == {("device_absent", "device")}


def test_a_file_must_agree_with_the_request(http):
    def post(request, **files):
        return http.post(f"{BN}/run", data={"request": json.dumps(request)}, files=files)

    assert problems(post(RUN, input=npy(X))) == {("doubled_data", "input")}
    assert problems(post(RUN, gama=npy(X))) == {("unknown_field", "gama")}
    assert problems(post(batch_norm(input={"dtype": "f16"}), input=npy(X))) == {("data_shape_mismatch", "input")}
    assert problems(post(batch_norm(input={"shape": []}), input=npy(X))) == {("data_shape_mismatch", "input")}
    assert problems(post(batch_norm(), input=b"1,2,3"), 400) == {("malformed_npy", "input")}
    assert problems(http.post(f"{BN}/run", files={"input": npy(X)})) == {("missing_field", "request")}
    assert problems(http.post(f"{BN}/run", json=batch_norm())) == {("missing_data", "input")}


def test_an_empty_tensor_of_a_billion_rows_is_refused_as_json_and_served_as_npy(http):
    body = RUN | {"input": {"shape": [10**9, 2, 0], "data": []}}
    problems(http.post(f"{BN}/run", json=body), 413)
    assert http.post(f"{BN}/run?verify=true", json=body, headers={"accept": NPY}).status_code == 200


def test_empty_weights_may_have_any_number_of_groups(http):
    body = {"weights": {"shape": [0, 0, 2**20], "data": []}, "mean": [], "var": [], "epsilon": 0}
    body |= {"weights_format": "IOHW", "groups": 2**52}
    for step in ("validate", "run?verify=true"):
        assert http.post(f"/v1/operators/fuse_batch_normalization/{step}", json=body).status_code == 200


def test_compare_blames_only_the_input_that_has_no_data(http):
    assert problems(http.post(f"{BN}/compare", json=batch_norm(output=X.tolist()))) == {("missing_data", "input")}


def test_an_output_has_no_negative_extent_either(http):
    reply = http.post(f"{BN}/validate", json=batch_norm(output={"shape": [-5, 2, 3]}))
    assert problems(reply, 200) == {("negative_extent", "output.shape")}


def test_the_bias_of_tensorflows_lrn_is_kappa(http):
    body = OPERATORS["local_response_normalization"].example | {"bias": 2}
    assert "'kappa'" in http.post("/v1/operators/local_response_normalization/run", json=body).json()["detail"]


def test_a_404_names_what_is_missing(http):
    assert "did you mean 'batch_normalization'" in http.post("/v1/operators/batchnorm/run").json()["detail"]
    problems(http.get("/v1/plans/..%2F..%2Fetc"), 404)
    problems(http.get("/v1/plans/a%00b"), 404)
    problems(http.get(f"{BN}/run"), 405)


ODD = st.recursive(
    st.sampled_from([None, True, "", "x", "bn", "NaN", "NHWC", "f64", "bf16", "gelu", "IOHW", "in_map_2d", {}, []])
    | st.sampled_from([-2, -1, 0, 1, 2, 3, 2**31, 2**64, 1e-320, 1e308, 0.5, float("nan"), float("inf")]),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.dictionaries(st.sampled_from(["shape", "data", "dtype", "layout", "function"]), inner, max_size=3)
    ),
    max_leaves=6,
)
REQUESTS = [(f"/v1/operators/{name}", examples.comparison(kind)) for name, kind in OPERATORS.items()]


def spoiled(draw, value):
    if isinstance(value, dict | list) and value and draw(st.integers(0, 5)):
        key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
        value = value.copy()
        value[key] = spoiled(draw, value[key])
        return value
    return draw(ODD)


@pytest.mark.slow
@settings(max_examples=400, suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(st.sampled_from([*REQUESTS, *[("/v1/graphs", examples.GRAPH_RUN)] * 4]), st.data())
def test_no_request_gives_a_500_and_validate_agrees_with_configure(http, target, data):
    route, body = target
    body = spoiled(data.draw, body)
    if route != "/v1/graphs":
        assert http.post(f"{route}/compare", content=json.dumps(body)).status_code in (200, 413, 422)
        if isinstance(body, dict):
            body = {
                name: value for name, value in body.items() if name not in ("output", "fused_weights", "fused_bias")
            }
    verdict, configured, ran = (
        http.post(f"{route}/{step}", content=json.dumps(body)) for step in ("validate", "configure", "run?verify=true")
    )
    assert {verdict.status_code, configured.status_code, ran.status_code} <= {200, 201, 413, 422}
    assert (configured.status_code == 422) == (verdict.json().get("valid") is not True)

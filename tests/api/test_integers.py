"""Integer tensors, images and residuals in each of /v1's formats."""

import json

import numpy as np
import pytest
from safetensors.numpy import save

from tests.api.bodies import NPY, SAFETENSORS, configure, npy, outputs, problems

ACTIVATION, RMS = "/v1/operators/activation", "/v1/operators/rms_normalization"
STEPS = {"scale": 0.5, "zero_point": 3}
ABS = {"activation": "abs", "output_quantization": {"scale": 0.25, "zero_point": 100}}
BODIES = {
    "json": lambda x: {"json": {"input": x.tolist()}},
    "whole floats": lambda x: {"json": {"input": x.astype(float).tolist()}},
    "npy": lambda x: {"content": npy(np.asfortranarray(x)), "headers": {"content-type": NPY}},
    "safetensors": lambda x: {
        "content": save({"input": x}),
        "headers": {"content-type": SAFETENSORS},
    },
    "multipart": lambda x: {"files": {"input": npy(x)}},
}


def absolute(http, dtype):
    return configure(http, ABS | {"input": {"shape": [-1, 2], "dtype": dtype, "quantization": STEPS}}, ACTIVATION)


@pytest.mark.parametrize("rows", [1, 5000])
@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
@pytest.mark.parametrize(("dtype", "highest"), [("uint8", 255), ("int8", 127)])
def test_integers_go_and_come_back_in_every_format(http, dtype, highest, body, rows):
    x = np.tile(np.array([[0, 3], [10, 127]], dtype), (rows, 1))
    reply = http.post(absolute(http, dtype), params={"verify": True}, **body(x))
    result = outputs(reply)["output"]
    assert result.dtype == dtype
    assert result.tolist() == [[106, 100], [114, highest]] * rows
    assert reply.headers["normserve-within-tolerance"] == "true"


def test_a_json_reply_has_integers_and_their_quantization(http):
    reply = http.post(absolute(http, "uint8"), json={"input": [[0, 3]]})
    assert b'"data":[[106,100]]' in reply.content
    assert reply.json()["outputs"]["output"]["quantization"] == ABS["output_quantization"]


@pytest.mark.parametrize("rows", [0, 5000])
@pytest.mark.parametrize("element", ["256", "-1", "1.5", "1e300", "NaN", '"Infinity"', "true", "null"])
def test_an_element_that_the_dtype_cannot_hold_is_named_with_the_range(http, element, rows):
    reply = http.post(absolute(http, "uint8"), content=f'{{"input": [{"[1, 2], " * rows}[7, {element}]]}}')
    assert reply.status_code == 422
    assert f"input[{rows}][1] must be a whole number from 0 to 255" in reply.json()["detail"]


def test_a_plan_takes_only_its_own_dtype_and_quantization(http):
    floats = configure(http, {"input": {"shape": [-1, 2]}, "activation": "abs"}, ACTIVATION)
    reply = http.post(floats, **BODIES["npy"](np.ones((1, 2), np.uint8)))
    assert problems(reply) == {("dtype_mismatch", "input")}
    assert 'configure a plan that gives input "dtype": "uint8"' in reply.json()["detail"]
    plan = absolute(http, "uint8")
    assert problems(http.post(plan, **BODIES["npy"](np.ones((1, 2), np.int8)))) == {("dtype_mismatch", "input")}
    assert http.post(plan, json={"input": {"data": [[0, 3]], "quantization": STEPS}}).is_success
    other = {"input": {"data": [[0, 3]], "quantization": {"scale": 1}}}
    assert problems(http.post(plan, json=other)) == {("quantization_mismatch", "input.quantization")}


def test_an_image_file_becomes_a_networks_input_in_one_call(http):
    frames = np.random.default_rng(0).integers(256, size=(2, 5, 7, 3), dtype=np.uint8)
    request = {"input": {"layout": "NHWC"}, "mean": [1, 2, 3], "std": [1, 2, 4], "rescale": 0.5}
    request |= {"reverse_channels": True, "output_layout": "NCHW", "output_dtype": "float16"}
    files = {"request": (None, json.dumps(request)), "input": npy(frames)}
    result = outputs(http.post("/v1/operators/image_normalization/run", files=files))["output"]
    expected = (frames[..., ::-1] * 0.5 - [1, 2, 3]) / [1, 2, 4]
    np.testing.assert_array_equal(result, expected.transpose(0, 3, 1, 2).astype(np.float16), strict=True)


def test_a_residual_is_an_input_or_a_constant_and_must_match_at_each_run(http):
    rows, expected = {"shape": [-1, 2]}, {"output": [[1, -1]], "sum": [[3, -3]]}
    both = configure(http, {"input": rows, "residual": rows, "epsilon": 0}, RMS)
    bound = configure(http, {"input": rows, "residual": [[2, 2]], "epsilon": 0}, RMS)
    x = {"input": [[1, -5]]}
    for plan, body in (both, x | {"residual": [[2, 2]]}), (bound, x), (bound, x):
        assert {name: array.tolist() for name, array in outputs(http.post(plan, json=body)).items()} == expected
    assert problems(http.post(both, json=x | {"residual": [[2, 2]] * 2})) == {("shape_mismatch", "residual")}
    assert problems(http.post(bound, json={"input": [[1, -5]] * 2})) == {("shape_mismatch", "residual")}
    assert http.post(bound, json=x, headers={"accept": NPY}).status_code == 406


@pytest.mark.parametrize(("dtype", "size"), [("float32", 1e30), ("float32", 1e-30), ("float64", 1e200)])
def test_a_row_whose_squares_leave_the_range_is_right_and_zeros_are_not(http, dtype, size):
    route, request = "/v1/operators/l2_normalization", {"input": {"data": [size, -size], "dtype": dtype}, "epsilon": 0}
    reply = http.post(f"{route}/run?verify=true", json=request)
    np.testing.assert_allclose(outputs(reply)["output"], [0.5**0.5, -(0.5**0.5)], rtol=1e-6)
    assert reply.headers["normserve-within-tolerance"] == "true"
    assert not http.post(f"{route}/compare", json=request | {"output": [0, 0]}).json()["passed"]

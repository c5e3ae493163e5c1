"""The plans that the /v2 tests use, their expected outputs, and an independent encoder of the binary format."""

import json

import ml_dtypes
import numpy as np

HEADER = "Inference-Header-Content-Length"
NUMPY = {"FP32": np.float32, "FP16": np.float16, "BF16": ml_dtypes.bfloat16, "FP64": np.float64}
INTEGERS = {"UINT8": np.uint8, "INT8": np.int8}
_STATISTICS = {"mean": [1, -2, 0.5], "var": [4, 0.25, 1], "epsilon": 0}


def configure(http):
    """`v2-FP32` and so on, `v2-graph` with two outputs, `v2-mixed` with two inputs, `v2-copy` and `v2-requantize`."""
    plans = {
        f"v2-{datatype}": ("operators/batch_normalization", {"input": {"shape": [-1, 3, 5], "dtype": datatype}})
        for datatype in NUMPY
    }
    plans = {name: (route, body | _STATISTICS) for name, (route, body) in plans.items()}
    plans["v2-copy"] = "operators/activation", {"input": {"shape": [-1, -1]}, "activation": "identity"}
    requantize = {
        "activation": "identity",
        "output_dtype": "int8",
        "output_quantization": {"scale": 1, "zero_point": -128},
    }
    plans["v2-requantize"] = "operators/activation", {"input": {"shape": [-1], "dtype": "uint8"}, **requantize}
    nodes = [
        {"name": "bn", "operator": "batch_normalization", "input": "x", **_STATISTICS},
        {"name": "act", "operator": "activation", "input": "bn", "activation": "relu"},
    ]
    plans["v2-graph"] = "graphs", {"inputs": {"x": {"shape": [-1, 3, 5]}}, "nodes": nodes, "outputs": ["bn", "act"]}
    inputs = {"half": {"shape": [-1], "dtype": "float16"}, "wide": {"shape": [-1], "dtype": "float64"}}
    nodes = [{"name": f"{name}/relu", "operator": "activation", "input": name, "activation": "relu"} for name in inputs]
    plans["v2-mixed"] = "graphs", {"inputs": inputs, "nodes": nodes, "outputs": ["half/relu", "wide/relu"]}
    for name, (route, body) in plans.items():
        reply = http.post(f"/v1/{route}/configure", json=body | {"name": name})
        assert reply.is_success, reply.text


def sample(datatype="FP32", batch=2, seed=0):
    """Multiples of 0.25, for which `normalized` is exact in every dtype."""
    return (np.random.default_rng(seed).integers(-16, 16, (batch, 3, 5)) / 4).astype(NUMPY[datatype])


def normalized(x):
    return ((x.astype(float) - [[1], [-2], [0.5]]) / [[2], [0.5], [1]]).astype(x.dtype)


def describe(name, array, **parameters):
    datatype = next(datatype for datatype, kind in (NUMPY | INTEGERS).items() if kind == array.dtype)
    return {"name": name, "shape": list(array.shape), "datatype": datatype, "parameters": parameters}


def as_json(name, array):
    return describe(name, array) | {"data": array.astype(float).ravel().tolist()}


def as_binary(name, array):
    return describe(name, array, binary_data_size=array.nbytes)


def message(request, *arrays):
    """The arguments of a POST in which `arrays` follow the JSON."""
    head = json.dumps(request).encode()
    return {"content": head + b"".join(array.tobytes() for array in arrays), "headers": {HEADER: str(len(head))}}


def outputs_of(reply):
    assert reply.status_code == 200, reply.text
    position = int(reply.headers.get(HEADER, len(reply.content)))
    outputs = {}
    for tensor in json.loads(reply.content[:position])["outputs"]:
        dtype = (NUMPY | INTEGERS)[tensor["datatype"]]
        if "data" in tensor:
            values = np.array([float(value) for value in tensor["data"]]).astype(dtype)
        else:
            size = tensor["parameters"]["binary_data_size"]
            values, position = np.frombuffer(reply.content[position : position + size], dtype), position + size
        outputs[tensor["name"]] = values.reshape(tensor["shape"])
    assert position == len(reply.content)
    return outputs


def assert_equal(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(actual.astype(float), expected.astype(float))


def assert_refused(reply, status, *words):
    assert reply.status_code == status, reply.text
    assert reply.headers["content-type"] == "application/json"
    assert list(reply.json()) == ["error"]
    for word in words:
        assert word in reply.json()["error"]

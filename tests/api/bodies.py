"""Request and reply bodies, written and read with libraries that we did not write."""

import io
import json

import ml_dtypes
import numpy as np
import safetensors

NPY, SAFETENSORS = "application/x-npy", "application/x-safetensors"
BN = "/v1/operators/batch_normalization"
_DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16, "F64": np.float64}
_DTYPES |= {"U8": np.uint8, "I8": np.int8}


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def outputs(reply):
    """A run's arrays by name; an npy reply's is called output."""
    assert reply.status_code == 200, reply.text
    if reply.headers["content-type"] == NPY:
        return {"output": np.load(io.BytesIO(reply.content))}
    if reply.headers["content-type"] == SAFETENSORS:
        return {
            name: np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
            for name, tensor in safetensors.deserialize(reply.content)
        }
    return {
        name: np.array(tensor["data"], np.float64).astype(tensor["dtype"]).reshape(tensor["shape"])
        for name, tensor in json.loads(reply.content, parse_constant=_not_json)["outputs"].items()
    }


def _not_json(word):
    raise AssertionError(f"a bare {word} is not JSON")


def problems(reply, status=422):
    assert reply.status_code == status, reply.text
    if status != 200:
        assert reply.headers["content-type"] == "application/problem+json"
        assert reply.json()["detail"]
    return {(problem["code"], problem["field"]) for problem in reply.json().get("problems", ())}


def batch_norm(**changes):
    """(x − [2, 6]) / [1, 2] on [-1, 2, 3]."""
    return {"input": {"shape": [-1, 2, 3]}, "mean": [2, 6], "var": [1, 4], "epsilon": 0} | changes


X = np.array([[[1, 2, 3], [4, 6, 8]]], np.float32)
Y = np.array([[[-1, 0, 1], [-1, 0, 1]]], np.float32)


def configure(http, body, route=BN):
    """The path at which the plan runs."""
    reply = http.post(f"{route}/configure", json=body)
    assert reply.status_code in (200, 201), reply.text
    return f"/v1/plans/{reply.json()['id']}/run"

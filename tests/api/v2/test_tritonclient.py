import asyncio
import re
from pathlib import Path

import numpy as np
import pytest

from tests.api.v2.models import NUMPY, assert_equal, normalized, sample

triton = pytest.importorskip("tritonclient.http")
aio = pytest.importorskip("tritonclient.http.aio")
utils = pytest.importorskip("tritonclient.utils")
shared_memory = pytest.importorskip("tritonclient.utils.shared_memory")


@pytest.fixture(params=["sync", "async"])
def call(request, v2_server):
    """Calls a method of either client."""
    address = f"127.0.0.1:{v2_server.port}"
    if request.param == "sync":
        with triton.InferenceServerClient(address) as client:
            yield lambda method, *arguments, **options: getattr(client, method)(*arguments, **options)
        return

    async def connect():
        return aio.InferenceServerClient(address)

    with asyncio.Runner() as runner:
        client = runner.run(connect())
        yield lambda method, *arguments, **options: runner.run(getattr(client, method)(*arguments, **options))
        runner.run(client.close())


def tensor(name, array, datatype="FP32", binary=True):
    # Older releases take BF16 as float32.
    values = array.astype(utils.triton_to_np_dtype(datatype))
    return triton.InferInput(name, list(array.shape), datatype).set_data_from_numpy(values, binary)


def test_metadata(call):
    assert call("is_server_live")
    assert call("is_server_ready")
    assert call("is_model_ready", "v2-graph", "1")
    assert not call("is_model_ready", "absent")
    assert "binary_tensor_data" in call("get_server_metadata")["extensions"]
    assert call("get_model_metadata", "v2-graph")["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 3, 5]}]
    assert call("get_model_config", "v2-BF16")["input"][0]["data_type"] == "TYPE_BF16"
    assert "v2-graph" in [model["name"] for model in call("get_model_repository_index")]


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize(
    ("datatype", "binary"), [(name, binary) for name in NUMPY for binary in (True, False) if binary or name != "BF16"]
)
def test_plans(call, datatype, binary, compression):
    x = sample(datatype, 400)
    result = call(
        "infer",
        f"v2-{datatype}",
        [tensor("input", x, datatype, binary)],
        outputs=[triton.InferRequestedOutput("output", binary)],
        request_id="seven",
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    assert result.get_response()["id"] == "seven"
    assert_equal(result.as_numpy("output"), normalized(x).astype(utils.triton_to_np_dtype(datatype)))


def test_graphs(call):
    x = sample(batch=50_000)
    result = call("infer", "v2-graph", [tensor("x", x)], model_version="1")
    assert_equal(result.as_numpy("bn"), normalized(x))
    assert_equal(result.as_numpy("act"), np.maximum(normalized(x), 0))


def test_non_finite_numbers_in_json(call):
    x = np.array([[np.nan, np.inf, -np.inf, 0.1]], np.float32)
    outputs = [triton.InferRequestedOutput("output", binary_data=False)]
    assert_equal(call("infer", "v2-copy", [tensor("input", x, binary=False)], outputs=outputs).as_numpy("output"), x)


def test_errors_keep_their_text(call):
    with pytest.raises(utils.InferenceServerException, match=r"422.*input is float16, but the plan takes float32"):
        call("infer", "v2-FP32", [tensor("input", sample(), "FP16")])


def test_shared_memory(call, shared_object):
    x, key = sample(batch=1000), f"/{shared_object.name}"
    handle = shared_memory.create_shared_memory_region("r", key, 2 * x.nbytes)
    try:
        shared_memory.set_shared_memory_region(handle, [x])
        call("register_system_shared_memory", "r", key, 2 * x.nbytes)
        assert [region["key"] for region in call("get_system_shared_memory_status")] == [key]
        given, wanted = triton.InferInput("x", list(x.shape), "FP32"), triton.InferRequestedOutput("act")
        given.set_shared_memory("r", x.nbytes)
        wanted.set_shared_memory("r", x.nbytes, offset=x.nbytes)
        result = call("infer", "v2-graph", [given], outputs=[wanted, triton.InferRequestedOutput("bn")])
        shape = result.get_output("act")["shape"]
        written = shared_memory.get_contents_as_numpy(handle, np.float32, shape, x.nbytes).copy()
        assert_equal(written, np.maximum(normalized(x), 0))
        assert_equal(result.as_numpy("bn"), normalized(x))
        call("unregister_system_shared_memory", "r")
        assert call("get_system_shared_memory_status") == []
    finally:
        shared_memory.destroy_shared_memory_region(handle)


def test_the_manuals_example(v2_server, capsys):
    page = Path(__file__).parents[3].joinpath("docs/protocol.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(example.replace(":8000", f":{v2_server.port}"), {})
    assert [capsys.readouterr().out] == re.findall(r"```text\n(.*?)```", page, re.DOTALL)
    (request,) = re.findall(r"```json\n(.*?)```", page, re.DOTALL)
    assert v2_server.http.post("/v2/models/unit/infer", content=request).json()["outputs"][0]["data"] == [0.6, 0.8]


def test_query_parameters_of_the_callers_own_are_ignored(call):
    x, query = sample(), {"test_1": 1, "device": "cpu"}
    assert_equal(call("infer", "v2-FP32", [tensor("input", x)], query_params=query).as_numpy("output"), normalized(x))
    with pytest.raises(utils.InferenceServerException, match="gles is absent"):
        call("infer", "v2-FP32", [tensor("input", x)], query_params=query | {"device": "gles"})


@pytest.mark.parametrize("binary", [True, False])
def test_integers(call, binary):
    assert call("get_model_config", "v2-requantize")["input"][0]["data_type"] == "TYPE_UINT8"
    assert call("get_model_metadata", "v2-requantize")["outputs"][0]["datatype"] == "INT8"
    inputs = [tensor("input", np.arange(256), "UINT8", binary)]
    result = call("infer", "v2-requantize", inputs, outputs=[triton.InferRequestedOutput("output", binary)])
    assert_equal(result.as_numpy("output"), np.arange(-128, 128, dtype=np.int8))

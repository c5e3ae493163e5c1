import gzip
import inspect
import re
import socket
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save, save_file

from normserve import errors
from normserve.client import Client, _bodies, _fields, _retries
from normserve.codecs import multipart
from normserve.codecs.limits import TensorLimits
from tests.codecs.strategies import LIMITS, assert_same, body
from tests.models.fold.checkpoint.states import resnet, unit
from tests.servers import Server, wait_for

PAGE = Path(__file__).parent.parent.joinpath("docs/client.md").read_text()
DTYPES = [np.float32, np.float16, ml_dtypes.bfloat16, np.float64]
RELU = {"activation": "relu"}


@pytest.fixture(scope="module", params=["http", "in_process"])
def client(request):
    is_remote = request.param == "http"
    with Client(request.getfixturevalue("server").url) if is_remote else Client.in_process(backends="cpu") as opened:
        yield opened


def noise(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def relu(x):
    return np.where(x > 0, x, np.zeros((), x.dtype))


def test_importing_it_loads_no_server():
    script = "import sys, normserve.client; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "httptools" in loaded
    assert not {"numba", "llvmlite", "fastapi", "starlette", "uvicorn", "pyopencl"}.intersection(loaded)


def test_the_manuals_examples_run(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file(resnet(), "resnet18.safetensors")
    names = {}
    for example in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(example.replace("http://127.0.0.1:8000", server.url), names)
    assert names["report"]["folded"] == 10
    assert Path("folded.safetensors").exists()


def test_the_manual_names_all_that_is_public():
    methods = [f"{name}(" for name in vars(Client) if not name.startswith("_")]
    classes = [name for name, kind in vars(errors).items() if inspect.isclass(kind) and issubclass(kind, Exception)]
    assert [name for name in methods + classes if f"`{name}" not in PAGE] == []


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int64])
def test_a_bare_integer_array_means_floats_unless_the_plan_takes_integers(client, dtype):
    x = np.array([[0, 3, 100]], dtype)
    floats = client.configure("activation", input={"shape": [-1, 3]}, **RELU)
    for outputs in (
        client.run(floats, x),
        client.run(floats["id"], {"input": x}),
        client.run_once("activation", input=x, **RELU),
    ):
        assert_same(outputs["output"], x.astype(np.float32))
    assert client.configure("activation", input=x, **RELU)["constants"]["input"]["dtype"] == "float32"
    assert client.compare("activation", input=x, output=x, **RELU)["passed"]

    steps = {"scale": 0.5, "zero_point": 3}
    own, other = (np.int8, np.uint8) if dtype is np.int8 else (np.uint8, np.int8)
    tensor = {"shape": [-1, 3], "dtype": own, "quantization": steps}
    integers = client.configure("activation", input=tensor, output_quantization=steps, **RELU)
    for outputs in client.run(integers, x), client.run(integers["id"], x), client.run(integers, {"input": x}):
        assert_same(outputs["output"], own([[3, 3, 100]]))
    with pytest.raises(errors.Invalid, match=r"input\[0\]\[0\] must be a whole number from"):
        client.run(integers, np.int64([[256, 0, 0]]))
    with pytest.raises(errors.Invalid, match=f'configure a plan that gives input "dtype": "{other.__name__}"'):
        client.run(integers, x.astype(other))
    with pytest.raises(errors.Invalid, match="configure a plan"):
        client.run(floats, {"input": {"data": x, "dtype": "uint8"}})


def test_stated_integers_and_images_go_as_binary(client):
    """JSON could not carry so many."""
    frames = np.arange(4_200_000).astype(np.uint8).reshape(1, 1000, 1400, 3)
    image = {"mean": [0, 0, 0], "std": [1, 1, 1], "rescale": 1}
    stated, described = {"data": frames, "layout": "NHWC"}, {"shape": frames.shape, "dtype": np.uint8, "layout": "NHWC"}
    node = {"name": "output", "operator": "image_normalization", "input": "x", **image}
    for outputs in (
        client.run_once("image_normalization", input=stated, **image),
        client.run_once("graph", inputs={"x": stated}, nodes=[node], outputs=["output"]),
        client.run(client.configure("image_normalization", input=described, **image), frames),
        client.run_once("activation", input={"data": frames, "dtype": "uint8"}, **RELU),
    ):
        assert_same(outputs["output"], frames.astype(np.float32))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_residual_comes_back_as_the_sum_and_the_callers_arrays_stay(client, dtype):
    x, residual = noise(3, 9, dtype=dtype), noise(9, 3, dtype=dtype).T
    for other in residual, x:
        outputs = client.run_once("layer_normalization", input=x, residual=other, epsilon=1e-5, verify=True)
        assert_same(outputs["sum"], x + other)
        assert outputs.within_tolerance
        assert client.compare("layer_normalization", input=x, residual=other, epsilon=1e-5, **outputs)["passed"]
    assert_same(x, noise(3, 9, dtype=dtype))


@pytest.mark.parametrize("rows", [0, 3, 70_001])
@pytest.mark.parametrize("dtype", DTYPES)
def test_arrays_go_and_come_back_in_their_dtype(client, dtype, rows):
    x = noise(rows, 9, dtype=dtype)
    plan = client.configure("activation", input={"shape": (-1, 9), "dtype": dtype}, **RELU)
    runs = [client.run(plan, x), client.run(plan["id"], x), client.run(plan, {"input": x})]
    for outputs in [*runs, client.run_once("activation", input=x, **RELU)]:
        assert list(outputs) == ["output"]
        assert_same(outputs["output"], relu(x))
        assert outputs["output"].flags.writeable
    assert_same(x, noise(rows, 9, dtype=dtype))


@pytest.mark.parametrize(
    "arrange",
    [np.asfortranarray, lambda x: x.astype(">f4"), lambda x: x.repeat(2, 1)[:, ::2], np.ndarray.tolist, np.int16],
)
def test_any_arrangement_of_the_same_numbers(client, arrange):
    x = np.arange(-6, 6, dtype=np.float32).reshape(3, 4)
    plan = client.configure("activation", input={"shape": x.shape}, **RELU)
    assert_same(client.run(plan, arrange(x))["output"], relu(x))
    assert_same(client.run(plan, {"input": arrange(x)})["output"], relu(x))
    assert_same(client.run_once("activation", input=arrange(x), **RELU)["output"], relu(x))


def test_outputs_tell_of_their_run(client):
    plan = client.configure("l2_normalization", input={"shape": [2, 5]})
    plain, verified = (client.run(plan, noise(2, 5), verify=verify) for verify in (False, True))
    assert (plain.device, plain.digest) == ("cpu:0", plan["digest"])
    assert list(plain.timing) == ["queue", "upload", "kernel", "download"]
    assert (plain.max_error, plain.within_tolerance, verified.within_tolerance) == (None, None, True)
    assert 0 < verified.max_error < 1e-6
    with pytest.raises(errors.Unavailable, match="gles"):
        client.run(plan, noise(2, 5), device="gles")


def test_numpy_scalars_and_non_finite_numbers_keep_their_meaning(client):
    x = [[np.nan, np.inf, -np.inf, np.float16(9)]]
    activation = {"function": "bounded_relu", "upper": np.float32(6)}
    result = client.run_once("activation", input=x, activation=activation)["output"]
    np.testing.assert_array_equal(result, [[np.nan, 6, 0, 6]])
    verdict = client.validate("l2_normalization", input={"shape": [1, 2]}, epsilon=np.nan, axis=np.int64(1))
    assert [problem["field"] for problem in verdict["problems"]] == ["epsilon"]


def test_constants_too_large_for_json_and_several_outputs(client):
    weights, statistics = noise(64, 70_000, 1, 1), {"mean": np.ones(64), "var": np.full(64, 4, np.float16)}
    fields = {"weights": weights, "epsilon": 0, "weights_format": "OIHW", **statistics}
    assert weights.size > TensorLimits().max_json_values
    plan = client.configure("fuse_batch_normalization", **fields | {"mean": {"shape": [64], "dtype": "float64"}})
    for outputs in (client.run(plan, np.ones(64)), client.run_once("fuse_batch_normalization", **fields)):
        assert_same(outputs["fused_weights"], weights / 2)
        assert_same(outputs["fused_bias"], np.full(64, -0.5, np.float32))
    client.delete(plan)


def test_graphs_take_arrays_anywhere(client):
    x, mean, var = noise(2, 5, 3), noise(3, dtype=ml_dtypes.bfloat16), np.full(3, 4.0)
    node = {"name": "block/bn", "operator": "batch_normalization", "input": "request", "epsilon": 0}
    nodes = [
        node | {"mean": mean, "var": var, "gamma": "g"},
        {"name": "act", "operator": "activation", "input": "other", **RELU},
    ]
    graph = {"constants": {"g": np.full(3, 2, np.float32)}, "nodes": nodes, "outputs": ["block/bn", "act"]}
    inputs = {"request": {"data": x, "layout": "NHWC"}, "other": x}
    described = {"request": {"shape": x.shape, "layout": "NHWC"}, "other": {"shape": x.shape}}
    assert client.validate("graph", inputs=described, **graph)["valid"]
    plan = client.configure("graph", inputs=described, **graph)
    for outputs in (client.run_once("graph", inputs=inputs, **graph), client.run(plan, {"request": x, "other": x})):
        np.testing.assert_allclose(outputs["block/bn"], x - mean.astype(float), atol=1e-6)
        assert_same(outputs["act"], relu(x))
    with pytest.raises(errors.Invalid, match="2 open"):
        client.run(plan, x.tolist())
    with pytest.raises(errors.Invalid, match=r"nodes\[0\].name is required"):
        client.validate("graph", nodes=[{"operator": "activation", "input": x, **RELU}], outputs=["act"])
    with pytest.raises(errors.Invalid, match="is not a valid name"):
        client.run_once("graph", inputs={'a"\r\nb': x}, nodes=[], outputs=["a"])


def test_bfloat16_is_not_held_to_the_limits_of_json(client):
    x = noise(2, LIMITS.max_json_values // 2 + 1, dtype=ml_dtypes.bfloat16)
    assert_same(client.run_once("activation", input=x, **RELU)["output"], relu(x))


def test_bfloat16_is_never_converted(client):
    with pytest.raises(errors.Invalid, match="holds bfloat16"):
        client.run_once("activation", input={"data": noise(3, dtype=ml_dtypes.bfloat16), "dtype": "float32"}, **RELU)


def test_files_lie_aligned_in_a_form():
    arrays = {"a": noise(3, dtype=np.float16), "weights": noise(5, dtype=np.float64), "é": noise(2, 2)}
    arrays["b"] = noise(3, dtype=ml_dtypes.bfloat16)
    sent = _bodies.form(_fields.flat_request(arrays))
    buffer = body(b"".join(sent.pieces()))
    parts = list(multipart.read(buffer, sent.media_type).values())[1:]
    for part, array in zip(parts, arrays.values(), strict=True):
        assert_same(found := multipart.read_file(part, LIMITS, "file", lambda _: None), array)
        assert np.shares_memory(found, buffer)


def test_a_run_allocates_little_but_its_result(client):
    x = noise(2**11, 2**12)
    plan = client.configure("activation", input={"shape": x.shape}, **RELU)
    for run in (lambda: client.run(plan, x), lambda: client.run_once("activation", input=x, **RELU)):
        tracemalloc.start()
        run()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 1.2 * x.nbytes


def test_threads_share_a_client(client):
    plan = client.configure("activation", input={"shape": [-1]}, **RELU)
    arrays = [noise(1000 * count) for count in range(1, 41)]
    with ThreadPoolExecutor(4) as pool:
        for x, outputs in zip(arrays, pool.map(lambda x: client.run(plan, x), arrays), strict=True):
            assert_same(outputs["output"], relu(x))


def test_plans_are_listed_shown_and_deleted(client):
    plans = [client.configure("activation", input={"shape": [1]}, name=f"client-{n:03}", **RELU) for n in range(101)]
    assert [plan for plan in client.plans() if plan["id"].startswith("client-")] == plans
    assert client.plan("client-007") == plans[7]
    with pytest.raises(errors.Conflict, match="replace"):
        client.configure("activation", input={"shape": [2]}, name="client-000", **RELU)
    for name in ("client-000/graph", "client-000?x", "..", ""):
        with pytest.raises(errors.NotFound):
            client.plan(name)
    for plan in plans:
        client.delete(plan)
    with pytest.raises(errors.NotFound, match="client-007"):
        client.plan("client-007")
    assert [device["id"] for device in client.devices()] == ["cpu:0"]


def test_errors_carry_their_problems(client):
    with pytest.raises(errors.Invalid) as raised:
        client.configure("batch_normalization", input={"shape": [1, 2]}, mean=np.ones(3), var=np.ones(4), epsilon=0)
    assert [(each.code, each.field) for each in raised.value.problems] == [
        ("channel_mismatch", "mean"),
        ("channel_mismatch", "var"),
    ]
    with pytest.raises(errors.NotFound, match="did you mean 'batch_normalization'"):
        client.validate("batch_normalisation")


def test_fold_of_a_checkpoint(client, tmp_path):
    model, output = tmp_path / "model", tmp_path / "folded"
    save_file(state := unit("conv", "norm", (4, 3, 1, 1)), model)
    with pytest.raises(errors.Invalid, match="epsilon"):
        client.fold(model, output)
    options = {"epsilon": np.float64(0.5), "pairs": [{"layer": "conv", "norm": "norm"}], "max_error": None}
    options |= {"no_verify": True, "batch_norm": "remove"}
    assert client.fold(model, **options)["folded"] == client.fold(model, output, dry_run=True, **options)["folded"] == 1
    assert list(tmp_path.iterdir()) == [model]
    assert client.fold(str(model), str(output), **options)["added_keys"] == ["conv.bias"]
    scale = state["norm.weight"] / np.sqrt(state["norm.running_var"] + 0.5)
    np.testing.assert_allclose(
        load_file(output)["conv.weight"], state["conv.weight"] * scale[:, None, None, None], 1e-6
    )
    assert sorted(tmp_path.iterdir()) == [output, model]


@pytest.mark.slow
def test_inspect_and_repair(client, tmp_path):
    spellings = pytest.importorskip("tests.models.norms.spellings")
    model, output, x = tmp_path / "model.onnx", tmp_path / "repaired.onnx", noise(*spellings.SHAPE) * 700
    model.write_bytes(spellings.model_of("nodes").SerializeToString())
    assert [norm["float16"] for norm in client.inspect(model, sample=x)["norms"]] == ["overflows"]
    assert client.repair(model, sample=x, exclude=["sqrt1"])["still_wrong"] == ["sqrt1"]
    assert client.repair(model, output, sample=[{"x": x}], all=True)["float16_error_after"] < 3e-3
    assert client.inspect(output, sample=x)["passed"]
    with pytest.raises(errors.Invalid, match="the model wants 'x' as float32"):
        client.inspect(model, sample=x[0])


@pytest.mark.slow
def test_fold_of_an_onnx_model(client, tmp_path):
    onnx = pytest.importorskip("onnx")
    text = """<ir_version: 8, opset_import: ["": 17]>
    net (float[n, 1, h, w] x) => (float[n, 1, h, w] y) <float[1, 1, 1, 1] k = {3}, float[1] s = {2}> {
        a = Conv(x, k)
        [first] b = BatchNormalization(a, s, s, s, s)
        c = Conv(b, k)
        [second] y = BatchNormalization(c, s, s, s, s)
    }"""
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "model.onnx")
    report = client.fold(path, path := tmp_path / "folded.onnx", exclude=["second"], input_shape={"x": (1, 1, 2, 3)})
    assert (report["folded"], report["kept"], report["verified"]) == (1, 1, "model")
    assert [node.op_type for node in onnx.load(path).graph.node] == ["Conv", "Conv", "BatchNormalization"]


@pytest.mark.slow
def test_fold_takes_every_option_for_onnx(client, tmp_path):
    onnx = pytest.importorskip("onnx")
    text = """<ir_version: 8, opset_import: ["": 17]>
    net (float[n, 2, h, w] x, float[1] s) => (float[n, 1, h, w] y) <float[1, 2, 1, 1] k = {3, 5}, float[1] s = {2}> {
        a = Conv(x, k)
        y = Mul(a, s)
    }"""
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "model.onnx")
    (tmp_path / "config.json").write_text('{"image_mean": [0.5, 0.25], "image_std": [9, 9]}')
    report = client.fold(
        path,
        path := tmp_path / "folded.onnx",
        preprocessor_config=tmp_path / "config.json",
        input_std=np.array([2, 4]),
        input_rescale=1 / 128,
        input="x",
        input_dtype=np.uint8,
        input_layout="NHWC",
        reverse_channels=True,
        freeze_initializers=True,
        no_chains=True,
        sample=[np.full((1, 4, 4, 2), 7, np.uint8)],
    )
    baked = report["input_normalization"]
    assert (baked["mean"], baked["std"], baked["rescale"]) == ([0.5, 0.25], [2, 4], 1 / 128)
    assert (baked["reverse_channels"], report["frozen_initializers"], report["verified"]) == (True, 1, "model")
    assert [node.op_type for node in onnx.load(path).graph.node] == ["Cast", "Transpose", "Conv", "Mul"]


def test_keys_and_waiting_for_a_full_server(monkeypatch):
    with Server("--memory-budget", "8MiB", "--stall-seconds", 600, env={"NORMSERVE_API_KEYS": "secret"}) as server:
        for key in (None, "wrong"):
            with Client(server.url, api_key=key) as client, pytest.raises(errors.Unauthorized):
                client.info()
        with Client(f"127.0.0.1:{server.port}/", api_key="secret\r\n") as client, server.connect() as hog:
            plan, x = client.configure("activation", input={"shape": [-1]}, name="p", **RELU), noise(2**20)
            head = "POST /v1/plans/p/run HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer secret\r\n"
            hog.sendall(f"{head}Content-Length: 7000000\r\n\r\n".encode())
            wait_for(lambda: server.metric("normserve_memory_reserved_bytes"))
            waits = []

            def make_room(seconds):
                waits.append(seconds)
                hog.close()
                wait_for(lambda: not server.metric("normserve_memory_reserved_bytes"))

            monkeypatch.setattr(_retries, "time", SimpleNamespace(monotonic=lambda: 0, sleep=make_room))
            assert_same(client.run(plan, x)["output"], relu(x))
            assert len(waits) == 1
            with pytest.raises(errors.TooLarge):
                client.run(plan, noise(2**22))


def test_a_key_is_never_repeated():
    with pytest.raises(ValueError, match="one line") as raised:
        Client(api_key="secret\nsecond")
    assert "secret" not in str(raised.value)


@pytest.fixture
def proxy():
    """A server that gives every request its `reply`: a status, headers and a body that ends with the connection."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.server.bodies.append(self.rfile.read(int(self.headers["content-length"])))
            status, headers, content = self.server.reply
            self.send_response_only(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(content)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(("retry_after", "least"), [("2", 2), ("0", 0.1), ("Fri, 1 Jan 2100 00:00:00 GMT", 1)])
def test_retries_are_bounded_and_send_the_same_body(proxy, tmp_path, monkeypatch, retry_after, least):
    proxy.reply, waits = (429, {"Retry-After": retry_after}, b'{"detail": "full"}'), []
    (model := tmp_path / "model").write_bytes(b"weights")
    monkeypatch.setattr(_retries, "time", SimpleNamespace(monotonic=lambda: sum(waits), sleep=waits.append))
    with Client(proxy.url, retry_seconds=5 * least) as client:
        for call in (lambda: client.run("p", noise(2**19)), lambda: client.fold(model)):
            with pytest.raises(errors.Busy, match="full"):
                call()
            assert 3.5 * least <= sum(waits) <= 5 * least
            assert all(least <= wait <= 1.5 * least for wait in waits)
            assert proxy.bodies == proxy.bodies[:1] * (len(waits) + 1)
            waits.clear()
            proxy.bodies.clear()


@pytest.mark.parametrize(
    ("status", "content", "kind", "words"),
    [
        (502, b"<h1>No upstream</h1>", errors.NormserveError, "502 Bad Gateway.*No upstream"),
        (503, b"[]", errors.Unavailable, "503"),
        (301, b"", errors.NormserveError, "301"),
        (
            422,
            b'{"detail": "no float64", "problems": [{"code": "unsupported", "field": "device", "message": ""}]}',
            errors.Unsupported,
            "no float64",
        ),
    ],
)
def test_other_failures_are_typed_and_not_retried(proxy, status, content, kind, words):
    proxy.reply = status, {}, content
    with Client(proxy.url) as client, pytest.raises(errors.NormserveError, match=words) as raised:
        client.run("p", noise(1))
    assert (raised.type, len(proxy.bodies)) == (kind, 1)


def test_a_reply_that_a_proxy_compressed_or_cut_short(proxy):
    x, run = noise(100), {"Normserve-Device": "cpu:0", "Normserve-Plan-Digest": "0", "Server-Timing": "kernel;dur=1"}
    file = save({"output": x})
    with Client(proxy.url) as client:
        proxy.reply = 200, run | {"Content-Encoding": "gzip"}, gzip.compress(file)
        assert_same(client.run("p", x)["output"], x)
        proxy.reply = 200, run | {"Content-Length": len(file)}, file[:-4]
        with pytest.raises(errors.Unavailable):
            client.run("p", x)


def test_no_connection_and_no_answer():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with Client(f"http://127.0.0.1:{silent.getsockname()[1]}", timeout=0.2) as client:
            with pytest.raises(errors.Unavailable, match=r"GET http://127.0.0.1:\d+/v1/info failed"):
                client.info()
            silent.listen()
            with pytest.raises(errors.DeadlinePassed, match="timeout"):
                client.info()

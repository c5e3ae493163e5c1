"""Tensors by file and key, over HTTP and in the client, and bodies of bare bytes."""

import io
import json
import tracemalloc
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from normserve.client import Client
from normserve.codecs import safetensors
from normserve.errors import Invalid
from tests.apps import App

WEIGHTS = {"model.norm.weight": np.array([1, 2], ml_dtypes.bfloat16), "other": np.float32([5, 7])}
RMS = {"input": [[3, 3]], "epsilon": 0}
RUN = "/v1/operators/rms_normalization/run"
BARE = {"content-type": "application/octet-stream"}


def as_safetensors(tensors):
    return b"".join(safetensors.write(tensors))


def saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def post(http, fields, path=RUN, **files):
    return http.post(path, files={"request": json.dumps(fields), **files}, headers={"accept": "application/json"})


@pytest.mark.parametrize(
    ("file", "key"),
    [
        (as_safetensors(WEIGHTS), "model.norm.weight"),
        (saved(np.savez, w=np.float16([1, 2]), steps=np.int64(3)), "w"),
        (saved(np.savez_compressed, w=np.array([1, 2], ">f4")), None),
        (saved(np.save, np.float64([1, 2])), None),
    ],
    ids=["safetensors", "npz", "npz of one", "npy"],
)
def test_a_tensor_comes_from_an_uploaded_part(http, file, key):
    output = post(http, RMS | {"gamma": {"file": "weights", "key": key}}, weights=file).json()["outputs"]["output"]
    assert (output["data"], output["dtype"]) == ([[1, 2]], "float32")


def test_graphs_and_runs_take_them_too(http):
    def named(key):
        return {"file": "w", "key": key}

    file = saved(np.savez, x=np.float32([[3, 3]]), gamma=np.float32([1, 2]), beta=np.float32([5, 7]))
    node = {"name": "n", "operator": "batch_normalization", "input": "x", "mean": [0, 0], "var": [9, 9], "epsilon": 0}
    graph = {
        "constants": {"g": named("gamma")},
        "nodes": [node | {"gamma": "g", "beta": named("beta")}],
        "outputs": ["n"],
    }
    once = post(http, graph | {"inputs": {"x": named("x")}}, "/v1/graphs/run", w=file)
    plan = post(http, graph | {"inputs": {"x": {"shape": [-1, 2]}}}, "/v1/graphs/configure", w=file).json()
    stored = post(http, {"x": named("x")}, f"/v1/plans/{plan['id']}/run", w=file)
    assert once.json()["outputs"]["n"]["data"] == stored.json()["outputs"]["n"]["data"] == [[6, 9]]


def test_a_request_never_reads_a_file_of_the_servers(http, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("gamma.npy", np.float32([1, 2]))
    for name in ("gamma.npy", str(tmp_path / "gamma.npy")):
        fields = RMS | {"gamma": {"file": name}}
        for reply in (http.post(RUN, json=fields), post(http, fields)):
            assert (reply.status_code, reply.json()["problems"][0]["code"]) == (422, "unknown_part")


def bzip2_archive():
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("w.npy", saved(np.save, np.float32([1, 2])))
    return file.getvalue()


@pytest.mark.parametrize(
    ("file", "tensor", "cause"),
    [
        (as_safetensors(WEIGHTS), {"key": "norm.weight"}, "did you mean 'model.norm.weight'?"),
        (as_safetensors(WEIGHTS), {"key": "model.nrom.weight"}, "did you mean 'model.norm.weight'?"),
        (as_safetensors(WEIGHTS), {}, "give the key of one"),
        (as_safetensors(WEIGHTS), {"key": "other", "dtype": "float16"}, "its file holds float32"),
        (as_safetensors(WEIGHTS), {"key": "other", "data": [1, 2]}, "both data and a file"),
        (as_safetensors(WEIGHTS)[:-1], {"key": "other"}, "truncated"),
        (saved(np.savez, w=np.float32([1, 2]))[:-30], {"key": "w"}, "truncated"),
        (saved(np.savez, w=np.array([None])), {"key": "w"}, "npy dtype"),
        (saved(np.save, np.float32([1, 2])), {"key": "w"}, "has no keys"),
        (bzip2_archive(), {}, "not compressed with deflate"),
        (b"1,2", {}, "not a safetensors, npz or npy file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_or_key_is_explained(http, file, tensor, cause):
    reply = post(http, RMS | {"gamma": {"file": "w", **tensor}}, w=file)
    (problem,) = reply.json()["problems"]
    assert (reply.status_code in (400, 422), problem["field"]) == (True, "gamma")
    assert cause in problem["message"]


def test_an_npz_is_held_to_the_limit_on_a_body_as_it_inflates():
    file = saved(np.savez_compressed, large=np.zeros((2**18, 2), np.float32), small=np.float32([[3, 3]]))
    with App(max_body_bytes="1MiB") as app:
        replies = [post(app.http, RMS | {"input": {"file": "w", "key": key}}, w=file) for key in ("large", "small")]
    assert [reply.status_code for reply in replies] == [413, 200]


@pytest.fixture(params=["in process", "server"])
def client(request):
    in_process = request.param == "in process"
    with Client.in_process(backends="cpu") if in_process else Client(request.getfixturevalue("server").url) as client:
        yield client


def test_the_client_reads_only_paths(client, tmp_path):
    (path := tmp_path / "model.safetensors").write_bytes(as_safetensors(WEIGHTS | {"x": np.uint8([[3, 3]])}))
    gamma, x = {"file": path, "key": "model.norm.weight"}, {"file": path, "key": "x"}
    plan = client.configure("rms_normalization", input={"shape": [-1, 2], "dtype": "uint8"}, gamma=gamma, epsilon=0)
    assert plan["constants"]["gamma"]["dtype"] == "bfloat16"
    np.testing.assert_allclose(client.run(plan, {"input": x})["output"], [[1, 2]], rtol=1e-6)
    with pytest.raises(Invalid, match=r"gamma: file must be a pathlib\.Path"):
        client.run_once("rms_normalization", **RMS, gamma=gamma | {"file": str(path)})
    with pytest.raises(Invalid, match=r"input: file must be a pathlib\.Path"):
        client.run(plan, {"input": x | {"file": str(path)}})


def test_a_path_in_place_of_a_tensor_is_explained(client, tmp_path):
    plan = client.configure("activation", input={"shape": [-1]}, activation="relu")
    with pytest.raises(Invalid, match="A path is not a tensor"):
        client.run(plan, {"file": tmp_path / "x.npy"})
    with pytest.raises(Invalid, match="A path is not a tensor"):
        client.run_once("activation", input=tmp_path / "x.npy", activation="relu")


def test_one_tensor_of_a_sharded_2_gb_checkpoint_takes_its_own_memory(client, tmp_path):
    tensors = {
        "huge": safetensors.TensorToWrite("F32", (2**29,), 2**31),
        "w": safetensors.TensorToWrite("F32", (2,), 8),
    }
    with (tmp_path / "two.safetensors").open("wb") as file:
        file.write(safetensors.lay_out(tensors, None)[0])
        file.seek(2**31, 1)  # The hole takes no room on disk.
        file.write(np.float32([1, 2]).tobytes())
    index = {"weight_map": {"absent": "one.safetensors", "huge": "two.safetensors", "w": "two.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    client.run_once("rms_normalization", **RMS, gamma=[1, 2])
    tracemalloc.start()
    try:
        for path in (tmp_path, tmp_path / "model.safetensors.index.json", Path(file.name)):
            output = client.run_once("rms_normalization", **RMS, gamma={"file": path, "key": "w"})["output"]
            assert output.tolist() == [[1, 2]]
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def relu_route(http, shape, dtype="float32"):
    fields = {"input": {"shape": shape, "dtype": dtype}, "activation": "relu"}
    return f"/v1/plans/{http.post('/v1/operators/activation/configure', json=fields).json()['id']}/run"


@pytest.mark.parametrize(
    ("shape", "query"),
    [([2, 3], ""), ([-1, 3], ""), ([2, -1], ""), ([-1, -1], "?shape=2,3"), ([-1, -1], "?shape=-1x3")],
)
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_bare_bytes_come_back_as_bare_bytes(http, shape, query, dtype):
    x = np.array([[-1, 2, 3], [4, -5, 6]], dtype)
    reply = http.post(relu_route(http, shape, x.dtype.name) + query, content=x.tobytes(), headers=BARE)
    assert reply.content == np.maximum(x, 0).astype(dtype).tobytes()
    assert (reply.headers["normserve-shape"], reply.headers["normserve-dtype"]) == ("2,3", x.dtype.name)


@pytest.mark.parametrize(
    ("shape", "query", "body", "status", "cause"),
    [
        ([-1, 3], "", bytes(20), 400, "a multiple of 12"),
        ([-1, -1], "", bytes(24), 422, "add ?shape="),
        ([-1, 3], "?shape=3,2", bytes(24), 422, "the plan takes [-1, 3]"),
        ([-1, 3], "?shape=two", bytes(24), 422, "such as 2,3,4"),
        ([-1], "", saved(np.save, np.float32([1])), 415, "application/x-npy"),
        ([-1], "", as_safetensors({"input": np.float32([1])}), 415, "application/x-safetensors"),
        ([-1], "", saved(np.savez, abc=np.float32([1])), 415, "such as .npz"),
        ([-1], "", b'{"input": [1,2]}', 415, "application/json"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bytes_that_do_not_fit_are_refused(http, shape, query, body, status, cause):
    reply = http.post(relu_route(http, shape) + query, content=body, headers=BARE)
    assert (reply.status_code, cause in reply.json()["detail"]) == (status, True)


def test_repeated_bare_bodies_get_their_own_results_and_a_file_is_still_refused(server):
    route, file = relu_route(server.http, [-1]), saved(np.save, np.float32([1]))
    for value in range(3):
        body = np.full(len(file) // 4, value, np.float32).tobytes()
        assert server.http.post(route, content=body, headers=BARE).content == body
    assert server.http.post(route, content=file, headers=BARE).status_code == 415


def test_numbers_that_begin_like_a_safetensors_header_are_numbers(http):
    body = bytes([1, 0, 128, 63, 0, 0, 0, 0, *b'{"', 128, 63])
    assert http.post(relu_route(http, [-1]), content=body, headers=BARE).content == body


@pytest.mark.parametrize(
    ("name", "ours"),
    [
        ("silu", "swish"),
        ("Sigmoid", "logistic"),
        ("relu6", {"function": "bounded_relu", "upper": 6}),
        ({"function": "softplus"}, "soft_relu"),
        ("hardswish", "hard_swish"),
    ],
)
def test_the_usual_activation_names_give_the_same_plans(http, name, ours):
    path, fields = "/v1/operators/activation/configure", {"input": {"shape": [4]}}
    first, second = (http.post(path, json=fields | {"activation": each}).json() for each in (name, ours))
    assert first["digest"] == second["digest"]


def test_relu6_has_no_other_bound(http):
    reply = http.post(
        "/v1/operators/activation/run", json={"input": [9], "activation": {"function": "relu6", "upper": 3}}
    )
    assert (reply.status_code, "use bounded_relu" in reply.json()["detail"]) == (422, True)

import pytest
from pydantic import TypeAdapter

from normserve.api.v2 import messages
from normserve.codecs.limits import TensorLimits
from normserve.engine.requests.build import build_operator
from normserve.operators.batch_normalization import BatchNormalization
from normserve.runtime import document
from normserve.runtime.store.folder import FolderStore
from tests.api.bodies import X, batch_norm, configure
from tests.api.v2.models import assert_refused
from tests.apps import App


def test_server_metadata_lists_shared_memory_only_where_it_is_on(v2, http):
    assert http.get("/v2").json()["extensions"] == ["binary_tensor_data", "model_configuration"]
    about = TypeAdapter(messages.ServerMetadata).validate_python(v2.get("/v2").json())
    assert (about["name"], about["version"]) == ("normserve", v2.get("/v1/info").json()["version"])
    assert "system_shared_memory" in about["extensions"]


@pytest.mark.parametrize("probe", ["live", "ready"])
def test_health(v2, probe):
    assert v2.get(f"/v2/health/{probe}").raise_for_status().json() == {"live": True, "ready": True}


@pytest.mark.parametrize("model", ["/v2/models/v2-mixed", "/v2/models/v2-mixed/versions/1"])
def test_a_plan_is_a_model(v2, model):
    def tensors(suffix, type_key, prefix, shape_key):
        kinds = {"half": "FP16", "wide": "FP64"}
        return [{"name": name + suffix, type_key: prefix + kind, shape_key: [-1]} for name, kind in kinds.items()]

    assert v2.get(model).json() == {
        "name": "v2-mixed",
        "versions": ["1"],
        "platform": "normserve",
        "inputs": tensors("", "datatype", "", "shape"),
        "outputs": tensors("/relu", "datatype", "", "shape"),
    }
    assert v2.get(f"{model}/config").json() == {
        "name": "v2-mixed",
        "max_batch_size": 0,
        "input": tensors("", "data_type", "TYPE_", "dims"),
        "output": tensors("/relu", "data_type", "TYPE_", "dims"),
    }
    assert v2.get(f"{model}/ready").json() == {"name": "v2-mixed", "ready": True}


@pytest.mark.parametrize(("method", "suffix"), [("GET", ""), ("GET", "/ready"), ("GET", "/config"), ("POST", "/infer")])
def test_other_models_and_versions_are_not_found(v2, method, suffix):
    assert_refused(v2.request(method, f"/v2/models/absent{suffix}"), 404, "absent")
    assert_refused(v2.request(method, f"/v2/models/v2-FP32/versions/2{suffix}"), 404, "version '2'")


@pytest.mark.parametrize("body", [b"", b'{"ready": true}'])
def test_repository_index(v2, body):
    entry = {"name": "v2-graph", "version": "1", "state": "READY", "reason": ""}
    assert entry in v2.post("/v2/repository/index", content=body).json()


def test_the_docs_examples_work(v2):
    paths = v2.get("/openapi.json").json()["paths"]

    def example(path):
        return paths[path]["post"]["requestBody"]["content"]["application/json"]["example"]

    configure = "/v1/operators/batch_normalization/configure"
    v2.post(configure, json=example(configure)).raise_for_status()
    expected = v2.post("/v1/plans/example/run", json=example("/v1/plans/{id}/run")).json()["outputs"]["output"]["data"]
    for path in ("/v2/models/{id}/infer", "/v2/models/{id}/versions/{version}/infer"):
        values = {p["name"]: p["example"] for p in paths[path]["post"]["parameters"] if p["in"] == "path"}
        reply = TypeAdapter(messages.InferResponse).validate_python(
            v2.post(path.format(**values), json=example(path)).json()
        )
        assert reply["outputs"][0]["data"] == [value for row in expected[0] for value in row]


def test_a_model_is_not_ready_without_its_device(tmp_path):
    with App(store=str(tmp_path)) as app:
        http = app.http
        configure(http, batch_norm(name="here"))
        # As a replica with a GLES device would have stored it.
        graph = build_operator(BatchNormalization, batch_norm(), TensorLimits()).graph
        FolderStore(tmp_path).create("elsewhere", document.encode(graph, "gles", document.digest_of(graph, "gles")))
        (tmp_path / "damaged.safetensors").write_bytes(b"not a plan")
        assert http.post("/v1/plans/elsewhere/run", json={"input": X.tolist()}).status_code == 503
        reply = http.get("/v2/models/elsewhere/ready")
        assert (reply.status_code, reply.json()) == (503, {"name": "elsewhere", "ready": False})
        index = {entry["name"]: entry for entry in http.post("/v2/repository/index").json()}
        assert [entry["state"] for entry in index.values()] == ["UNAVAILABLE", "UNAVAILABLE", "READY"]
        assert "gles is absent" in index["elsewhere"]["reason"]
        assert http.post("/v2/repository/index", json={"ready": True}).json() == [index["here"]]


def test_an_empty_id_is_echoed(v2):
    message = {"id": "", "inputs": [{"name": "input", "shape": [1, 2, 3], "datatype": "FP32", "data": X.tolist()}]}
    configure(v2, batch_norm(name="v2-echo"))
    assert v2.post("/v2/models/v2-echo/infer", json=message).json()["id"] == ""

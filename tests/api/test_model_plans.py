"""A model's norms as plans: the route, both kinds of client, and the `--plans` folder."""

import json
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from normserve.client import Client
from normserve.errors import Conflict, Forbidden, Invalid, NormserveError, StoreFull, Unavailable
from tests.apps import App
from tests.marks import quick_if
from tests.servers import Server

onnx = pytest.importorskip("onnx")

from tests.models.onnx.models import Net, session  # noqa: E402

CONFIG = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.25, 0.5], "do_normalize": True}
IDS = ["net.bn1", "net.layernormalization1"]


def two_norms(seed=0):
    n = Net(seed=seed)
    return n.model(n.LayerNormalization(n.bn(n.input("batch", 8, name="x"), 8), n.normal(8)))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(two_norms(), "model.onnx")
    Path("config.json").write_text(json.dumps(CONFIG))


@pytest.fixture(params=quick_if(lambda kind: kind == "in process", ["in process", "server"]))
def start(request):
    with ExitStack() as stack:

        def start(**settings):
            if request.param == "in process":
                return stack.enter_context(Client.in_process(backends="cpu", **settings))
            flags = [
                f"--{name.replace('_', '-')}" + f"={value}" * (value is not True) for name, value in settings.items()
            ]
            return stack.enter_context(Client(stack.enter_context(Server(*flags)).url))

        yield start


def digests(client):
    return {plan["id"]: plan["digest"] for plan in client.plans()}


def assert_runs_the_model(client):
    x = np.random.default_rng(0).standard_normal((3, 8), np.float32)
    y = client.run(IDS[1], client.run(IDS[0], x)["output"])["output"]
    np.testing.assert_allclose(y, session(two_norms()).run(None, {"x": x})[0], atol=1e-5)


def assert_normalizes_images(client, plan):
    image = np.random.default_rng(0).integers(0, 256, (2, 5, 7, 3), np.uint8)
    expected = ((image / 255 - CONFIG["image_mean"]) / CONFIG["image_std"]).transpose(0, 3, 1, 2)
    np.testing.assert_allclose(client.run(plan, image)["output"], expected, atol=1e-5)


def test_a_model_is_stored_whole_and_a_conflict_stores_nothing(start):
    client = start()
    reply = client.configure_model("model.onnx", prefix="net", device="cpu")
    assert [(plan["id"], plan["norm"]) for plan in reply["plans"]] == [(name, name[4:]) for name in IDS]
    assert (reply["skipped"], reply["plans"][0]["device"]) == ([], "cpu")
    assert client.plan(IDS[0]).items() < reply["plans"][0].items()
    assert_runs_the_model(client)

    client.delete(IDS[0])
    before = digests(client)
    onnx.save(two_norms(seed=1), "other.onnx")
    with pytest.raises(Conflict, match=IDS[1]):
        client.configure_model("other.onnx", prefix="net")
    assert digests(client) == before
    client.configure_model("other.onnx", prefix="net", replace=True)
    assert (list(digests(client)), digests(client)[IDS[1]] != before[IDS[1]]) == (IDS, True)


def test_the_limit_on_plans_and_read_only_apply(start):
    client = start(max_plans=1)
    with pytest.raises(StoreFull):
        client.configure_model("model.onnx")
    assert client.plans() == []
    with pytest.raises(Forbidden):
        start(read_only=True).configure_model("model.onnx")


def test_a_bad_model_stores_nothing(start):
    client = start()
    Path("cut.onnx").write_bytes(Path("model.onnx").read_bytes()[:200])
    onnx.save(two_norms(), "outer.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    Path("text.json").write_text('{"hidden_size": 384}')
    for name, cause in [("cut.onnx", "truncated"), ("outer.onnx", "refer to no file"), ("text.json", "neither")]:
        with pytest.raises(NormserveError, match=cause):
            client.configure_model(name)
    with pytest.raises(Invalid, match="prefix must"):
        client.configure_model("config.json", prefix="a/b")
    assert client.plans() == []


def test_a_store_that_fails_part_way_is_left_as_it_was(monkeypatch):
    with Client.in_process(backends="cpu") as client:
        client.configure("activation", input={"shape": [1]}, activation="relu", name=IDS[0])
        before, store = digests(client), client._transport._engine.registry._store

        def fail(*_):
            raise Unavailable("The store is away")

        monkeypatch.setattr(store, "create", fail)
        with pytest.raises(Unavailable):
            client.configure_model("model.onnx", prefix="net", replace=True)
        assert digests(client) == before


def test_the_route_answers_201_and_then_200():
    with App() as app:
        replies = [app.http.post("/v1/models/configure", files={"model": json.dumps(CONFIG)}) for _ in range(2)]
    assert [reply.status_code for reply in replies] == [201, 200]
    (plan,) = replies[0].json()["plans"]
    assert plan["inputs"]["input"] == {"shape": [-1, -1, -1, 3], "dtype": "uint8", "layout": "NHWC"}
    assert plan["outputs"]["output"] == {"shape": [-1, 3, -1, -1], "dtype": "float32", "layout": "NCHW"}


@pytest.mark.parametrize("read_only", quick_if(bool, [True, False]))
def test_a_plans_folder_names_models_and_checkpoints(tmp_path, read_only):
    (plans := tmp_path / "plans").mkdir()
    onnx.save(two_norms(), plans / "encoder.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    np.savez(plans / "weights.npz", gamma=np.float32([1, 2]))
    rms = {"input": {"shape": [-1, 2]}, "gamma": {"file": "weights.npz", "key": "gamma"}, "epsilon": 0}
    files = {
        "net": {"model": "encoder.onnx"},
        "vit": {"model": "preprocessor_config.json"},
        "preprocessor_config": CONFIG,
        "rms": rms | {"operator": "rms_normalization"},
        "model.safetensors.index": {"weight_map": {}},
    }
    for name, fields in files.items():
        (plans / f"{name}.json").write_text(json.dumps(fields))
    with Client.in_process(backends="cpu", plans=plans, read_only=read_only) as client:
        assert list(digests(client)) == [*IDS, "rms", "vit.preprocessor"]
        assert_runs_the_model(client)
        assert_normalizes_images(client, "vit.preprocessor")
        assert client.run("rms", np.float32([[3, 3]]))["output"].tolist() == [[1, 2]]


def test_a_declared_model_that_passes_the_limit_on_plans_stores_nothing(tmp_path):
    (plans := tmp_path / "plans").mkdir()
    (plans / "m.json").write_text('{"model": "../model.onnx"}')
    with pytest.raises(Invalid, match="2 more would pass its limit of 1"):
        Client.in_process(backends="cpu", plans=plans, store=tmp_path / "store", max_plans=1)
    with Client.in_process(backends="cpu", store=tmp_path / "store") as client:
        assert client.plans() == []


def test_two_files_that_give_one_id_stop_the_start(tmp_path):
    Path("config.preprocessor.json").write_text(
        json.dumps({"operator": "activation", "input": {"shape": [1]}, "activation": "relu"})
    )
    with pytest.raises(Invalid, match=r"config\.preprocessor\.json: it gives .* and so does config\.json"):
        Client.in_process(backends="cpu", plans=tmp_path)

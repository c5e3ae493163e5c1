import io
import json
import pickle
import zipfile
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import psutil
import pytest
from safetensors.numpy import load, save

from tests.models.fold.checkpoint.states import resnet, unit
from tests.servers import Server, wait_for

ROUTE = "/v1/models/fold"
CHECKPOINT = save(resnet())


@pytest.fixture(scope="module")
def spool(tmp_path_factory):
    return tmp_path_factory.mktemp("spool")


@pytest.fixture(scope="module")
def server(spool):
    with Server("--max-model-bytes", "4MiB", env={"TMPDIR": str(spool)}) as running:
        yield running
        assert "Traceback" not in running.log, running.log


@pytest.fixture
def http(server):
    return server.http


@pytest.fixture(autouse=True)
def nothing_is_left(server, spool):
    yield
    wait_for(lambda: not list(spool.glob("normserve*")) and not children(server), 20, "cleaning up")


@pytest.fixture
def cases():
    pytest.importorskip("onnx")
    return pytest.importorskip("tests.models.fold.onnx.cases")


@pytest.fixture
def endless():
    pytest.importorskip("onnx")
    return pytest.importorskip("tests.models.onnx.parts").endless().SerializeToString()


def children(server):
    return psutil.Process(server.process.pid).children(recursive=True)


def post(http, model=CHECKPOINT, accept="*/*", **fields):
    return http.post(ROUTE, files={"model": model}, data=fields, headers={"accept": accept})


def form(model):
    request = httpx.Request("POST", f"http://localhost{ROUTE}", files={"model": model})
    return request.read(), {"content-type": request.headers["content-type"]}


def begin(server, model, share=1.0):
    """A connection on which this share of an upload has been sent."""
    body, headers = form(model)
    head = f"POST {ROUTE} HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-type: {headers['content-type']}\r\n"
    connection = server.connect()
    connection.sendall(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body[: int(share * len(body))])
    return connection


def test_an_onnx_model_comes_back_folded_and_verified(http, cases):
    from tests.models.onnx.models import assert_equivalent, onnx

    original = cases.CASES["conv_chain"].model()
    reply = post(http, original.SerializeToString(), exclude=["bn3"], input_shape="x1=2,3,6,6")
    assert [reply.headers[f"normserve-{name}"] for name in ("folded", "kept", "verified")] == ["2", "1", "model"]
    assert 0 < float(reply.headers["normserve-max-error"]) < 1e-5
    assert reply.headers["content-type"] == "application/octet-stream"
    assert_equivalent(original, onnx.load_from_string(reply.content), 1e-5)


def test_an_archive_holds_the_model_and_the_report(http):
    state = resnet() | {"large": np.random.default_rng(0).integers(0, 256, 3 * 2**20, np.uint8)}
    archive = zipfile.ZipFile(io.BytesIO(post(http, save(state), "application/zip", epsilon="1e-5").content))
    folded = load(archive.read("model.safetensors"))
    assert sorted(folded.keys() - state.keys()) == sorted(json.loads(archive.read("report.json"))["added_keys"])
    np.testing.assert_array_equal(folded["large"], state["large"])


def test_the_report_comes_as_json(http):
    fields = {"epsilon": "1e-5", "batch-norm": "Neutral", "no_verify": "true", "max_error": "", "exclude": ""}
    reply = post(http, accept="application/json", **fields)
    report = reply.json()
    assert (report["folded"], report["removed_keys"], report["verified"], report["max_error"]) == (10, [], "none", None)
    assert report["batch_norms"][0] == {"name": "bn1", "folded": True, "into": "conv1"}
    assert "normserve-max-error" not in reply.headers


def test_a_dry_run_proposes_pairs_that_can_be_uploaded(http):
    model = save(unit("conv", "bn", (3, 2)))
    proposal = post(http, model, epsilon="1e-3", dry_run="true")
    reply = http.post(ROUTE, files={"model": model, "pairs": proposal.content}, data={"batch_norm": "remove"})
    assert sorted(load(reply.content)) == ["conv.bias", "conv.weight"]


@pytest.mark.parametrize(
    ("model", "fields", "status", "message"),
    [
        (pickle.dumps({}), {}, 415, "pickle"),
        (CHECKPOINT[:-1], {}, 400, "truncated"),
        (CHECKPOINT, {}, 422, "epsilon is required"),
        (CHECKPOINT, {"epsilon": "1e-5", "max_error": "0"}, 422, "not written"),
        (CHECKPOINT, {"epsilon": "small"}, 422, "epsilon: "),
        (CHECKPOINT, {"epsilon": ["1", "2"]}, 422, "two parts"),
        (CHECKPOINT, {"epsilom": "1"}, 422, "'epsilom' is not a known option"),
        (CHECKPOINT, {"accept": "text/csv"}, 406, "application/zip"),
        (CHECKPOINT, {"exclude": "x" * 2**21}, 413, "other than model"),
        (bytes(4 * 2**20 + 1), {}, 413, "4.0 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_say_why(http, model, fields, status, message):
    reply = post(http, model, **fields)
    assert (reply.status_code, reply.headers["content-type"]) == (status, "application/problem+json")
    assert message in reply.json()["detail"]


def test_a_body_that_is_not_a_whole_form_is_refused(http):
    body, headers = form(CHECKPOINT)
    assert http.post(ROUTE, content=CHECKPOINT).status_code == 415
    assert http.post(ROUTE, content=body[:-10], headers=headers).status_code == 400
    assert http.post(ROUTE, content=CHECKPOINT, headers=headers).status_code == 400
    assert http.post(ROUTE, content=body, headers={"content-type": "multipart/form-data"}).status_code == 400
    assert http.post(ROUTE, files={"file": CHECKPOINT}).json()["problems"][0]["field"] == "model"


def test_an_upload_may_refer_to_no_file(http, cases):
    model = cases.CASES["matmul"].model()
    model.graph.initializer[0].data_location = model.graph.initializer[0].EXTERNAL
    model.graph.initializer[0].external_data.add(key="location", value="upload")
    reply = post(http, model.SerializeToString())
    assert (reply.status_code, reply.json()["problems"][0]["code"]) == (422, "external_data")


@pytest.mark.slow
def test_models_are_folded_one_at_a_time(server):
    with ThreadPoolExecutor() as pool:
        replies, most = [pool.submit(post, server.http, epsilon="1e-5") for _ in range(3)], set()
        wait_for(lambda: most.add(len(children(server))) or all(reply.done() for reply in replies))
    assert (max(most), {reply.result().status_code for reply in replies}) == (1, {200})


def test_the_spool_is_bounded(server, spool):
    connections = [begin(server, bytes(4 * 2**20), 0.1) for _ in range(3)]
    wait_for(lambda: len(list(spool.glob("normserve*"))) == 3)
    reply = post(server.http, bytes(2**20))
    assert (reply.status_code, "retry-after" in reply.headers) == (429, True)
    for connection in connections:
        connection.close()


@pytest.mark.slow
def test_a_client_that_leaves_ends_its_fold(server, endless):
    with begin(server, endless):
        wait_for(lambda: len(children(server)) == 2)
        started = children(server)
        assert server.http.get("/healthz").status_code == 200
    gone = psutil.wait_procs(started, timeout=20)[0]
    assert all(process in gone or process.status() == psutil.STATUS_ZOMBIE for process in started)


@pytest.mark.slow
def test_a_crash_of_the_folding_process_is_an_answer(server, endless):
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(post, server.http, endless)
        wait_for(lambda: len(children(server)) == 2)
        children(server)[0].kill()
    assert (reply.result().status_code, "crashed" in reply.result().text) == (422, True)


@pytest.mark.slow
def test_the_upload_of_a_killed_server_is_swept_and_a_live_one_is_not(server, spool):
    with begin(server, CHECKPOINT, 0.5):
        wait_for(lambda: list(spool.glob("normserve*")))
        live = list(spool.glob("normserve*"))
        with Server(env={"TMPDIR": str(spool)}) as doomed, begin(doomed, bytes(2**22), 0.9):
            wait_for(lambda: list(spool.glob("normserve*/upload")))
            assert live[0].exists()
            psutil.Process(doomed.process.pid).kill()
            doomed.process.wait()
        assert len(list(spool.glob("normserve*"))) == 2
        with Server(env={"TMPDIR": str(spool)}):
            assert list(spool.glob("normserve*")) == live


@pytest.mark.slow
def test_keys_and_the_deadline_apply(spool):
    with Server("--fold-seconds", 0.05, env={"TMPDIR": str(spool), "NORMSERVE_API_KEYS": "k" * 20}) as hasty:
        assert post(hasty.http).status_code == 401
        hasty.http.headers["authorization"] = "Bearer " + "k" * 20
        reply = post(hasty.http, epsilon="1e-5")
        assert (reply.status_code, "deadline of 0.05 s" in reply.text) == (504, True)
        wait_for(lambda: not list(spool.glob("normserve*")))

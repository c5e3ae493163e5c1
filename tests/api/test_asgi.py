"""The app under uvicorn's own HTTP protocols, which know nothing of our extension."""

import json
import socket
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import pytest
import uvicorn

from normserve.api.app import create_app
from tests.api.traffic import HALVE, MIB, NPY, RUN, assert_halved, head, npy, read_reply, tensor, trickle
from tests.servers import wait_for


@contextmanager
def stock_server(protocol, folder, **settings):
    (folder / "halve.json").write_text(json.dumps(HALVE | {"operator": "batch_normalization"}))
    with pytest.MonkeyPatch.context() as patch, socket.create_server(("127.0.0.1", 0)) as listener:
        for name, value in {"store": folder / "store", "plans": folder, "backends": "cpu", **settings}.items():
            patch.setenv(f"NORMSERVE_{name.upper()}", str(value))
        server = uvicorn.Server(uvicorn.Config(create_app, factory=True, http=protocol, lifespan="on", log_config=None))
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        address = listener.getsockname()
        try:
            wait_for(lambda: server.started, 180)
            with httpx.Client(base_url=f"http://127.0.0.1:{address[1]}", timeout=60, trust_env=False) as http:
                yield SimpleNamespace(http=http, connect=lambda: socket.create_connection(address, timeout=60))
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module", params=["h11", "httptools"])
def protocol(request):
    return request.param


@pytest.fixture(scope="module")
def server(protocol, tmp_path_factory):
    with stock_server(protocol, tmp_path_factory.mktemp("declared")) as running:
        yield running


@pytest.mark.parametrize("nbytes", [16, 3 * MIB])
def test_a_declared_plan_runs_with_either_framing(server, nbytes):
    body = npy(array := tensor(nbytes))
    for content in (body, iter([body[:100], body[100:]])):
        assert_halved(server.http.post(RUN, content=content, headers=NPY), array)


def test_probes_docs_errors_and_head(server):
    assert server.http.get("/readyz").json() == {"status": "ready"}
    assert "/v1/plans/{id}/run" in server.http.get("/openapi.json").json()["paths"]
    assert server.http.post(RUN, content="{").status_code == 400
    whole, bare = server.http.get("/v1/plans/halve"), server.http.head("/v1/plans/halve")
    assert (bare.content, int(bare.headers["content-length"])) == (b"", len(whole.content))


def test_a_stalled_upload_gets_408(protocol, tmp_path):
    with stock_server(protocol, tmp_path, stall_seconds=0.5) as server, server.connect() as connection:
        connection.sendall(head(100) + b"x")
        assert read_reply(connection).status_code == 408


@pytest.mark.slow
def test_a_trickled_upload_meets_the_deadline(protocol, tmp_path):
    with stock_server(protocol, tmp_path, request_seconds=2) as server, server.connect() as connection:
        connection.sendall(head(MIB))
        assert trickle(connection, b"x").status_code == 504

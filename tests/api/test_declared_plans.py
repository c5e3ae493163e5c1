"""`--plans` and `--read-only`."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import closing

import httpx
import pytest

from normserve.api.app import create_app
from normserve.api.service import Service
from normserve.api.settings import Settings
from tests.apps import App

BATCH_NORM = {"operator": "batch_normalization", "input": {"shape": [1, 1]}, "mean": [1], "var": [3], "epsilon": 1}
GRAPH = {
    "inputs": {"input": {"shape": [1, 1]}},
    "nodes": [{"name": "output", "operator": "activation", "input": "input", "activation": "relu"}],
    "outputs": ["output"],
}


@pytest.fixture
def plans(tmp_path):
    (folder := tmp_path / "declared").mkdir()
    (folder / "bn.json").write_text(json.dumps(BATCH_NORM))
    return folder


def run(server, name):
    return server.http.post(f"/v1/plans/{name}/run", json={"input": [[5]]}).json()["outputs"]["output"]["data"]


def names(server):
    return [plan["id"] for plan in server.http.get("/v1/plans").json()["items"]]


def test_a_config_map_on_a_read_only_server(plans, tmp_path):
    (plans / "..2030_01_01").mkdir()
    (plans / "..2030_01_01/Net.v2.json").write_text(json.dumps(GRAPH))
    (plans / "..data").symlink_to("..2030_01_01")
    (plans / "Net.v2.json").symlink_to("..data/Net.v2.json")
    (plans / "windows.JSON").write_text(json.dumps(BATCH_NORM, indent=1), "utf-8-sig", newline="\r\n")
    for ignored in ("README.md", "._bn.json"):
        (plans / ignored).write_text("not a plan")
    with App(plans=plans, read_only=True, store=str(tmp_path / "store")) as server:
        assert [run(server, name) for name in ("bn", "Net.v2", "windows")] == [[[2]], [[5]], [[2]]]
        for refused in (server.http.post("/v1/graphs/configure", json=GRAPH), server.http.delete("/v1/plans/bn")):
            assert (refused.status_code, "read-only" in refused.json()["detail"]) == (403, True)
        assert server.http.post("/v1/graphs/validate", json=GRAPH).json()["valid"]
        assert names(server) == ["Net.v2", "bn", "windows"]
    assert not (tmp_path / "store").exists()


def test_a_writable_server_stores_them_in_place_of_what_was_there(plans, tmp_path):
    store = str(tmp_path / "store")
    with App(plans=plans, store=store) as old:
        assert run(old, "bn") == [[2]]
        old.http.post("/v1/graphs/configure", json=GRAPH | {"name": "other"}).raise_for_status()
    (plans / "bn.json").write_text(json.dumps(BATCH_NORM | {"mean": [3]}))
    with App(plans=plans, store=store), App(read_only=True, store=store) as reader:
        assert (names(reader), run(reader, "bn")) == (["bn", "other"], [[1]])


def request_during_the_start(settings, method, path, body=None):
    """The reply to a request that arrives before the declared plans are in place."""

    async def exchange():
        transport = httpx.ASGITransport(create_app(service))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
            reply = asyncio.create_task(http.request(method, path, json=body))
            await service.engine.pool.settled("auto")
            await asyncio.wait([reply], timeout=1)  # long enough for a request that does not wait to be answered
            async with service.running() as start:
                await start
                return await reply

    service = Service(Settings(backends="cpu", **settings))
    with closing(service.engine):
        return asyncio.run(exchange())


def test_a_replace_during_the_start_is_not_overwritten(plans, tmp_path):
    store, path = str(tmp_path / "store"), "/v1/operators/batch_normalization/configure"
    body = {"input": {"shape": [1, 1]}, "mean": [3], "var": [3], "epsilon": 1, "name": "bn", "replace": True}
    assert request_during_the_start({"plans": plans, "store": store}, "POST", path, body).is_success
    with App(store=store) as reader:
        assert run(reader, "bn") == [[1]]


def test_a_delete_during_the_start_is_not_undone(plans, tmp_path):
    store = str(tmp_path / "store")
    assert request_during_the_start({"plans": plans, "store": store}, "DELETE", "/v1/plans/bn").status_code == 204
    assert not os.listdir(store)


@pytest.mark.parametrize("read_only", [False, True])
def test_a_run_during_the_start_gets_the_declared_plan_and_not_the_stored_one(plans, tmp_path, read_only):
    settings = {"plans": plans, "store": str(tmp_path / "store")}
    App(**settings).close()
    (plans / "bn.json").write_text(json.dumps(BATCH_NORM | {"mean": [3]}))
    reply = request_during_the_start(settings | {"read_only": read_only}, "POST", "/v1/plans/bn/run", {"input": [[5]]})
    assert reply.json()["outputs"]["output"]["data"] == [[1]]


def failed_start(*flags):
    """Start a server that must fail, and return its one line of error output."""
    command = [sys.executable, "-m", "normserve", "serve", "--port=0", "--backends=cpu", "--log-level=error", *flags]
    variables = {name: value for name, value in os.environ.items() if not name.startswith("NORMSERVE_")}
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, env=variables)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1), done.stderr
    return done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("cut.json", '{"operator": ', "JSON"),
        ("list.json", "[]", "JSON object"),
        ("wrong.json", json.dumps(BATCH_NORM | {"mean": [1, 2]}), "mean has 2 values"),
        ("typo.json", json.dumps(BATCH_NORM | {"operator": "batch_normalisation"}), "batch_normalization"),
        ("named.json", json.dumps(BATCH_NORM | {"name": "other"}), "name differs"),
        ("my plan.json", json.dumps(BATCH_NORM), "letter or digit"),
        ("gpu.json", json.dumps(BATCH_NORM | {"device": "gles"}), "gles is absent"),
    ],
)
def test_a_bad_file_stops_the_start_is_named_and_nothing_is_stored(plans, tmp_path, file, text, cause):
    (plans / file).write_text(text)
    line = failed_start("--plans", plans, "--store", tmp_path / "store")
    assert str(plans / file) in line
    assert cause in line
    assert not any((tmp_path / "store").iterdir())


@pytest.mark.slow
def test_a_missing_folder_stops_the_start(tmp_path):
    assert "absent: No such file" in failed_start("--plans", tmp_path / "absent", "--store", tmp_path)


@pytest.mark.slow
def test_an_unknown_kind_of_store_stops_the_start():
    assert "s3://bucket/prefix" in failed_start("--store", "ftp://127.0.0.1/plans")

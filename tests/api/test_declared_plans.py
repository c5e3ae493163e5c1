"""`--plans` and `--read-only`."""

import json
import os
import subprocess
import sys

import pytest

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


def failed_start(*flags):
    """The one line that it ends with."""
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

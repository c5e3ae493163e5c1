"""The metrics and the request log."""

import json
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.api.traffic import MIB, RUN, assert_serves, head, read_reply, serving
from tests.servers import wait_for


@pytest.fixture(scope="module")
def server():
    with serving("--log-format", "JSON") as running:
        yield running


@pytest.fixture
def http(server):
    return server.http


def samples(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {(s.name, *sorted(s.labels.items())): s.value for family in families for s in family.samples}


def logged(server, request_id):
    def lines():
        return [line for line in map(json.loads, server.log.splitlines()) if line.get("request_id") == request_id]

    (line,) = wait_for(lines, 10)
    return line


def test_a_run_is_counted_and_timed_by_stage(server):
    before = samples(server)
    assert_serves(server, 1024)
    change = {key: value - before.get(key, 0) for key, value in samples(server).items()}
    route, device = ("route", "/v1/plans/{id}/run"), ("device", "cpu:0")
    assert change["normserve_requests_total", ("method", "POST"), route, ("status", "200")] == 1
    assert change["normserve_request_seconds_count", route] == 1
    assert change["normserve_run_bytes_total", device] == 1024
    for stage in ("queue", "upload", "kernel", "download"):
        assert change["normserve_stage_seconds_count", device, ("stage", stage)] == 1


def test_gauges_show_the_device_the_caches_and_the_budget(server):
    found = samples(server)
    assert found["normserve_device_up", ("device", "cpu:0")] == 1
    assert found["normserve_kernel_cache_kernels", ("device", "cpu:0")] > 0
    assert found["normserve_plan_cache_plans",] == 1
    assert found["normserve_memory_budget_bytes",] == server.http.get("/v1/info").json()["limits"]["memory_budget"]


def test_no_text_of_a_request_becomes_a_label(server, http):
    def probe(word, method):
        for path in ("/{}", "/v1/plans/{}", "/v1/operators/{}/run", "/v2/models/{}", "/static-offline-docs/{}"):
            http.get(path.format(word))
            http.request(method, path.format(word))
        http.post(f"/v1/plans/{word}/run")
        http.post(RUN, params={"device": word})
        samples(server)
        return set(samples(server))

    assert probe("marker1", "PUT") == probe("marker2", "PATCH")
    assert "marker" not in http.get("/metrics").text


def test_a_request_is_one_line_with_its_id_and_no_data(server, http):
    reply = http.post(RUN, json={"input": [[1234.5, 2, 3, 4]]})
    line = logged(server, reply.headers["x-request-id"])
    assert line.keys() == {"time", "level", "message", "request_id", "method", "path", "status", "ms", "device"}
    assert (line["method"], line["path"], line["status"], line["device"]) == ("POST", RUN, 200, "cpu:0")
    refused = http.post(RUN, json={"input": [[1234.5, "sensitive", 3, 4]]})
    assert logged(server, refused.headers["x-request-id"])["status"] == 422
    assert not re.search(r"1234\.5|617\.25|sensitive", server.log)


def test_a_callers_request_id_is_kept_if_it_is_plain(server, http):
    assert http.get("/v1/info", headers={"x-request-id": "trace-42"}).headers["x-request-id"] == "trace-42"
    assert logged(server, "trace-42")["path"] == "/v1/info"
    for odd in ("a status=200", "x" * 129):
        assert re.fullmatch("[0-9a-f-]+", http.get("/v1/info", headers={"x-request-id": odd}).headers["x-request-id"])


def test_a_refused_head_and_a_client_that_left_are_logged(server):
    with server.connect() as connection:
        connection.sendall(head(0, {"large": "x" * 2**16}))
        assert logged(server, read_reply(connection).headers["x-request-id"])["status"] == 413
    with server.connect() as connection:
        connection.sendall(head(0, {"x-request-id": "early"}, "/v1/info", "GET") + head(MIB)[:-2])
        read_reply(connection)
    wait_for(lambda: '"status":499' in server.log, 10)


def test_probes_are_not_logged(server, http):
    probe, other = (http.get(path).headers["x-request-id"] for path in ("/healthz", "/v1/info"))
    logged(server, other)
    assert f'"{probe}"' not in server.log


@pytest.mark.slow
def test_a_path_cannot_forge_a_text_line():
    with serving() as server:
        with server.connect() as connection:
            connection.sendall(head(0, {}, "/x%0Aforged%20status=200\x1b[2J", "GET"))
            read_reply(connection)
        server.http.get("/x%0Aforged%20status=200")
        wait_for(lambda: server.log.count("forged") >= 1 and "status=404" in server.log, 10)
        assert all(re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:.]+Z [A-Z]+ [ -~]+", line) for line in server.log.splitlines())
        assert "status=200" not in server.log

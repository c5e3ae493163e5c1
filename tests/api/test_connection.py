"""The server's HTTP/1.1 protocol, tested on raw sockets."""

import http.client
import io
import shutil
import socket
import subprocess
import time

import numpy as np
import pytest

from tests.api.traffic import (
    MIB,
    NPY,
    RUN,
    assert_halved,
    assert_serves,
    chunk,
    head,
    is_closed,
    npy,
    read_reply,
    request,
    serving,
    tensor,
    wait_until_idle,
)

H2C = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAEAAEAAAAIAAAABAAMAAABk"}
HEALTH = b"GET /healthz HTTP/1.1\r\nhost: localhost\r\n\r\n"
SIZES = [16, 20_000, 3 * MIB]


@pytest.fixture(scope="module")
def server():
    with serving("--max-body-bytes", "16MiB") as running:
        yield running
        wait_until_idle(running)


@pytest.fixture
def connection(server):
    with server.connect() as opened:
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield opened


def chunked(array, size, headers=NPY, end=b"0\r\n\r\n"):
    body = npy(array)
    return head(None, headers) + b"".join(chunk(body[at : at + size]) for at in range(0, len(body), size)) + end


def test_a_head_is_reused_only_if_all_of_it_comes_again(connection):
    ids = []
    for seed, headers in enumerate([NPY, NPY, NPY | {"x-request-id": "longer"}, NPY, NPY]):
        body = npy(array := tensor(64, seed))
        connection.sendall(head(len(body), headers) + body)
        assert_halved(reply := read_reply(connection), array)
        ids.append(reply.headers["x-request-id"])
    assert (len(set(ids)), ids[2]) == (5, "longer")
    for _ in range(2):
        connection.sendall(chunked(array, 50))
        assert_halved(read_reply(connection), array)


def test_one_connection_serves_bodies_of_every_size_and_framing(connection):
    for seed, nbytes in enumerate(SIZES * 2):
        array = tensor(nbytes, seed)
        for message in (request(array), chunked(array, 4099)):
            connection.sendall(message)
            assert_halved(reply := read_reply(connection), array)
            assert "connection" not in reply.headers


def test_pipelined_requests_are_answered_in_order(connection):
    arrays = [tensor(16 * rows, rows) for rows in [*range(1, 40), 2000]]
    trailer = b"0\r\nchecksum: none\r\n\r\n"
    forms = [request, lambda array: chunked(array, 7), lambda array: chunked(array, 100, end=trailer)]
    connection.sendall(b"".join(forms[n % 3](array) + HEALTH for n, array in enumerate(arrays)))
    for array in arrays:
        assert_halved(read_reply(connection), array)
        assert read_reply(connection).json() == {"status": "alive"}


def test_a_request_may_come_a_byte_at_a_time(connection):
    array = tensor(16)
    for byte in chunked(array, 100) + request(array):
        connection.send(bytes([byte]))
        time.sleep(0.001)
    assert_halved(read_reply(connection), array)
    assert_halved(read_reply(connection), array)


def test_empty_lines_inside_a_chunk_are_data(connection):
    array = np.frombuffer(b"\r\n\r\n0\r\n\r\n\r\n\r\n\r\n\r" * 500, np.float32).reshape(-1, 4)
    connection.sendall(chunked(array, 1000) + HEALTH)
    assert read_reply(connection).status_code == 200
    assert read_reply(connection).json() == {"status": "alive"}


def test_a_line_break_after_a_body_is_ignored(connection):
    for _ in range(2):
        connection.sendall(request(array := tensor(16)) + b"\r\n")
        assert_halved(read_reply(connection), array)


@pytest.mark.parametrize("path", ["/healthz", "/v1/plans/halve", "/v1/plans/absent", "/docs"])
def test_head_gives_the_headers_of_get_and_no_body(server, connection, path):
    whole = server.http.get(path)
    connection.sendall(head(0, {}, path, "HEAD") + HEALTH)
    reply = read_reply(connection, "HEAD")
    assert (reply.status_code, int(reply.headers["content-length"])) == (whole.status_code, len(whole.content))
    assert read_reply(connection).json() == {"status": "alive"}


@pytest.mark.parametrize("message", [b"GET /healthz HTTP/1.0\r\n\r\n", head(0, {"connection": "close"}, "/", "GET")])
def test_the_connection_ends_when_the_client_asks(connection, message):
    connection.sendall(message)
    assert read_reply(connection).headers["connection"] == "close"
    assert is_closed(connection)


@pytest.mark.parametrize("nbytes", SIZES)
def test_an_upgrade_header_is_ignored(connection, nbytes):
    body = npy(array := tensor(nbytes))
    for message in (head(len(body), NPY | H2C) + body, chunked(array, 2**16, NPY | H2C)):
        connection.sendall(message)
        assert_halved(read_reply(connection), array)


def curl(*arguments):
    if not shutil.which("curl"):
        pytest.skip("needs curl")
    command = ["curl", "-sS", "--noproxy", "*", "-H", "content-type: application/x-npy", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, check=True, timeout=60).stdout


@pytest.mark.parametrize("flags", [[], ["--http2"], ["--http1.0"], ["-H", "transfer-encoding: chunked"]])
def test_curl_runs_a_plan(server, tmp_path, flags):
    np.save(file := tmp_path / "x.npy", array := tensor(2 * MIB))
    output = curl(*flags, "--data-binary", f"@{file}", server.url + RUN)
    np.testing.assert_array_equal(np.load(io.BytesIO(output)), array / 2)


@pytest.mark.parametrize("flags", [[], ["-H", "expect:"], ["-H", "transfer-encoding: chunked"]])
def test_curl_sees_a_refusal_while_it_sends(server, tmp_path, flags):
    (file := tmp_path / "large").write_bytes(bytes(40 * MIB))
    assert b'"status":413' in curl(*flags, "--data-binary", f"@{file}", server.url + RUN)


@pytest.mark.parametrize(("path", "status"), [(RUN, 413), ("/v1/plans/absent/run", 404), ("/nowhere", 404)])
def test_a_client_that_sends_all_before_it_reads_sees_the_refusal(server, path, status):
    client = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    client.request("POST", path, bytes(40 * MIB), NPY)
    reply = client.getresponse()
    assert (reply.status, reply.getheader("connection")) == (status, "close")
    client.close()


@pytest.mark.parametrize("framed", [True, False])
def test_expect_is_answered_before_the_body(connection, framed):
    body = npy(array := tensor(1024))
    connection.sendall(head(len(body) if framed else None, NPY | {"expect": "100-Continue"}))
    assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    connection.sendall(body if framed else chunk(body) + chunk(b""))
    assert_halved(read_reply(connection), array)


def test_a_refusal_takes_the_place_of_100_continue(connection):
    connection.sendall(head(17 * MIB, NPY | {"expect": "100-continue"}))
    assert connection.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 413"
    read_reply(connection)
    assert is_closed(connection)


def test_an_unread_body_is_never_taken_for_a_request(connection):
    connection.sendall(head(len(HEALTH), path="/nowhere") + HEALTH + request(array := tensor(16)))
    assert read_reply(connection).status_code == 404
    assert_halved(read_reply(connection), array)
    connection.sendall(head(len(HEALTH), path="/nowhere"))
    assert read_reply(connection).status_code == 404
    connection.sendall(HEALTH)
    assert is_closed(connection)


@pytest.mark.parametrize(
    "message",
    [
        b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        b"GET /healthz HTTP/1.1\nhost: localhost\n\n",
        b"GET /a b HTTP/1.1\r\n\r\n",
        b"GET /\xff\xfe HTTP/1.1\r\nbad name: 1\r\n\r\n",
        b"CONNECT localhost:80 HTTP/1.1\r\n\r\n",
        b"GET /healthz HTTP/1.1\r\n\r\n",
        b"GET /healthz HTTP/1.1\r\nHost: localhost\r\nhost: localhost\r\n\r\n",
        b"GET /healthz HTTP/1.0\r\nHost: localhost\r\nHost: 127.0.0.1\r\n\r\n",
        head(-1),
        head("1e3"),
        head(2**70),
        head(4, {"Content-Length": 5}),
        head(4, {"transfer-encoding": "chunked"}),
        head(None, {"content-length": 4} | H2C),
        head(None, {"transfer-encoding": "gzip, chunked"}),
        head(None, {"transfer-encoding": "gzip"} | H2C),
        head(None) + b"zz\r\n",
        head(None) + b"2\r\nabc\r\n",
    ],
    ids=lambda message: repr(message[-50:]),
)
def test_what_is_not_http_gets_400_and_the_connection_ends(server, connection, message):
    connection.sendall(message)
    reply = read_reply(connection)
    assert (reply.status_code, reply.headers["content-type"]) == (400, "application/problem+json")
    assert is_closed(connection)
    assert_serves(server)


def test_a_malformed_head_under_v2_gets_the_v2_error_format(connection):
    connection.sendall(head("many", path="/v2/models/halve/infer"))
    assert list(read_reply(connection).json()) == ["error"]


@pytest.mark.parametrize("start", [head(MIB) + bytes(1000), head(None) + chunk(bytes(1000))], ids=["length", "chunks"])
def test_a_body_that_ends_early_gets_400(server, connection, start):
    connection.sendall(start)
    while server.metric("normserve_memory_reserved_bytes") < 1000:
        time.sleep(0.01)
    connection.shutdown(socket.SHUT_WR)
    reply = read_reply(connection)
    assert reply.status_code == 400
    assert "ends before" in reply.json()["detail"]


def test_damaged_requests_harm_nothing(server):
    rng, whole = np.random.default_rng(5), chunked(tensor(64), 50, NPY | H2C) + request(tensor(64)) + HEALTH
    for _ in range(300):
        message = np.frombuffer(whole, np.uint8).copy()
        message[rng.integers(len(whole), size=2)] = rng.choice(list(b"\r\n\0 :;%f9\xff"), 2)
        with server.connect() as connection:
            connection.sendall(message[: rng.integers(len(whole) // 2, len(whole) + 1)].tobytes())
            connection.shutdown(socket.SHUT_WR)
            assert b"HTTP/1.1 500" not in connection.makefile("rb").read()
    assert_serves(server)
    assert "ERROR" not in server.log

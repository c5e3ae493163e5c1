"""The limits on the size of requests and replies, including compressed ones."""

import gzip
import io
import json
import zlib

import numpy as np
import pytest
import safetensors.numpy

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
    serving,
    tensor,
    wait_until_idle,
)

JSON = {"content-type": "application/json"}
HEADERS = 2**16


@pytest.fixture(scope="module")
def running():
    sizes = ["--max-body-bytes", "8MiB", "--max-json-bytes", "1MiB", "--memory-budget", "12MiB"]
    with serving(*sizes, "--max-json-values", 40_000, "--max-json-lists", 5000) as server:
        yield server


@pytest.fixture
def server(running):
    """After each test, all memory must have been released, and the next request must succeed."""
    yield running
    wait_until_idle(running)
    assert_serves(running)


def refusal(server, start):
    """The reply to a request of which only the start is sent."""
    with server.connect() as connection:
        connection.sendall(start)
        reply = read_reply(connection)
        assert is_closed(connection)
    assert reply.status_code == 413, reply.text
    assert "retry-after" not in reply.headers
    return reply.json()["detail"]


def padded_head(size):
    bare = head(0, {"pad": ""}, "/healthz", "GET")
    return head(0, {"pad": "x" * (size - len(bare))}, "/healthz", "GET")


def test_the_head_may_be_as_large_as_its_limit_and_no_larger(server):
    with server.connect() as connection:
        connection.sendall(padded_head(HEADERS) * 2)
        assert [read_reply(connection).status_code for _ in range(2)] == [200, 200]
    assert "65,536" in refusal(server, padded_head(HEADERS + 1))


@pytest.mark.parametrize(
    "start",
    [
        b"GET /" + b"a" * HEADERS,
        b"GET / HTTP/1.1\r\nname: " + b"a" * HEADERS,
        b"GET / HTTP/1.1\r\n" + b"a: b\r\n" * (HEADERS // 5),
        b"GET / HTTP/1.1\r\nname: " + b"a" * 32 * MIB,
        head(None) + b"1;" + b"a" * 2 * HEADERS,
        head(None) + b"0\r\nname: " + b"a" * 2 * HEADERS,
    ],
    ids=["line", "one header", "many headers", "32 MiB", "chunk extension", "trailer"],
)
def test_a_head_that_never_ends_is_refused_at_the_limit(server, start):
    assert "65,536" in refusal(server, start)


@pytest.mark.parametrize(("headers", "limit"), [(NPY, 8), (JSON, 1), ({}, 1)])
def test_a_body_is_refused_by_its_length_or_as_it_arrives(server, headers, limit):
    assert f"{limit}.0 MiB" in refusal(server, head(limit * MIB + 1, headers))
    assert f"{limit}.0 MiB" in refusal(server, head(None, headers) + chunk(bytes(MIB)) * limit + chunk(b"1"))
    assert f"{limit}.0 MiB" in refusal(server, head(None, headers) + b"ffffffffff\r\n" + bytes(limit * MIB + 1))


def test_a_body_may_be_as_large_as_its_limit(server):
    body = npy(array := tensor(8 * MIB - 128))
    assert len(body) == 8 * MIB
    for content in (body, iter([body])):
        assert_halved(server.http.post(RUN, content=content, headers=NPY), array)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (json.dumps({"input": [0] * 40_001}), "40,000"),
        (json.dumps({"input": [[]] * 5001}), "5,000"),
        ("[" * 500_000, "5,000"),
        ('{"a":' * 6000, "5,000"),
    ],
    ids=["values", "lists", "deep lists", "deep objects"],
)
def test_json_is_counted_before_it_is_parsed(server, text, words):
    reply = server.http.post(RUN, content=text)
    assert reply.status_code == 413
    assert words in reply.json()["detail"]


def test_json_nested_deeply_within_the_limits_is_the_clients_fault(server):
    assert server.http.post(RUN, content='{"input":' + "[" * 4000 + "]" * 4000 + "}").status_code in (400, 422)


def test_a_reply_too_large_for_json_is_refused_before_any_work(server):
    before = server.metric("normserve_run_bytes_total")
    reply = server.http.post(RUN, content=npy(tensor(MIB)), headers=NPY | {"accept": "application/json"})
    assert reply.status_code == 413
    assert "binary" in reply.json()["detail"]
    assert server.metric("normserve_run_bytes_total") == before


def test_an_empty_tensor_of_many_rows_is_not_written_as_json(server):
    body = {"input": {"shape": [10**9, 0], "data": []}, "activation": "relu"}
    assert server.http.post("/v1/operators/activation/run", json=body).status_code == 413


def test_what_can_never_fit_the_budget_gets_413(server):
    reply = server.http.post(RUN + "?verify=true", content=npy(tensor(7 * MIB)), headers=NPY)
    assert reply.status_code == 413
    assert "12.0 MiB" in reply.json()["detail"]


def test_a_copy_of_a_file_in_fortran_order_counts_against_the_budget(server):
    array = np.asfortranarray(tensor(7 * MIB))
    assert server.http.post(RUN, content=npy(array), headers=NPY).status_code == 413
    array = np.asfortranarray(tensor(4 * MIB))
    assert_halved(server.http.post(RUN, content=npy(array), headers=NPY), array)


def test_a_short_file_never_shows_an_earlier_requests_bytes(server):
    body = npy(tensor(MIB))
    assert server.http.post(RUN, content=body, headers=NPY).status_code == 200
    assert server.http.post(RUN, content=body[:-16], headers=NPY).status_code == 400


@pytest.mark.parametrize(("encoding", "pack"), [("gzip", gzip.compress), ("Deflate", zlib.compress)])
@pytest.mark.parametrize("nbytes", [16, 2 * MIB])
def test_a_compressed_body_is_inflated(server, encoding, pack, nbytes):
    array = tensor(nbytes).round(1)
    reply = server.http.post(RUN, content=pack(npy(array), 1), headers=NPY | {"content-encoding": encoding})
    assert_halved(reply, array)
    assert "content-encoding" not in reply.headers


@pytest.mark.parametrize("size", [1, 100, 50_000])
def test_gzip_may_have_several_members(server, size):
    body = npy(array := tensor(1024 * size if size < 1000 else MIB))
    members = [gzip.compress(body[at : at + size], 1) for at in range(0, len(body), size)]
    content = b"".join([*members, gzip.compress(b"")])
    assert_halved(server.http.post(RUN, content=content, headers=NPY | {"content-encoding": "gzip"}), array)


@pytest.mark.parametrize("headers", [NPY, JSON])
def test_inflating_stops_at_the_limit(server, headers):
    packer = zlib.compressobj(wbits=31)
    block = packer.compress(bytes(MIB)) + packer.flush(zlib.Z_FULL_FLUSH)
    again = packer.compress(bytes(MIB)) + packer.flush(zlib.Z_FULL_FLUSH)
    reply = server.http.post(RUN, content=block + again * 900, headers=headers | {"content-encoding": "gzip"})
    assert reply.status_code == 413
    assert "inflated" in reply.json()["detail"]


@pytest.mark.parametrize("damage", [lambda b: b[:-5], lambda b: b + b"x", lambda b: b[1:], lambda b: b""])
def test_a_damaged_compressed_body_gets_400(server, damage):
    content = damage(gzip.compress(npy(tensor(1024))))
    assert server.http.post(RUN, content=content, headers=NPY | {"content-encoding": "gzip"}).status_code == 400


def test_another_encoding_gets_415(server):
    assert server.http.post(RUN, content=b"x", headers=NPY | {"content-encoding": "br"}).status_code == 415


def test_a_file_that_claims_more_than_it_holds_allocates_nothing(server):
    np.lib.format.write_array_header_1_0(
        file := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": (2**36, 4)}
    )
    assert server.http.post(RUN, content=file.getvalue(), headers=NPY).status_code == 400


def test_a_safetensors_header_counts_against_the_budget(server):
    file = safetensors.numpy.save({"input": tensor(16)}, {f"{n:08}": "x" * 20 for n in range(30_000)})
    reply = server.http.post(RUN, content=file, headers={"content-type": "application/x-safetensors"})
    assert reply.status_code == 413
    assert "12.0 MiB" in reply.json()["detail"]


@pytest.mark.parametrize(("first", "status"), [("a", 422), ("😀", 413)])
def test_non_ascii_json_reserves_what_it_takes_in_memory(server, first, status):
    assert server.http.post(RUN, content=f'{{"input": "{first}{"a" * (MIB - 20)}"}}').status_code == status


def test_a_chunk_that_is_full_of_empty_lines_is_read_whole(server):
    reply = server.http.post(RUN, content=iter([b'{"input":' + b"\r\n" * 5000 + b"[[2, 4, 6, 8]]}"]))
    assert reply.json()["outputs"]["output"]["data"] == [[1, 2, 3, 4]]


def test_the_lists_of_a_reply_count_against_the_budget():
    with serving("--memory-budget", "12MiB") as small:
        for rows, status in ((1000, 200), (900_000, 413)):
            body = {"input": {"shape": [rows, 0], "data": []}, "activation": "relu"}
            assert small.http.post("/v1/operators/activation/run", json=body).status_code == status

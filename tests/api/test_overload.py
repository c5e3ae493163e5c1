"""How the server behaves when its memory budget or its queues are full."""

import gzip
import http.client
import json
import socket
import struct
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from tests.api.traffic import (
    MIB,
    NPY,
    RUN,
    assert_halved,
    assert_serves,
    chunk,
    head,
    npy,
    read_reply,
    request,
    serving,
    tensor,
    wait_until_idle,
)
from tests.servers import wait_for

QUEUED = 5 * MIB
"""Too large to run on the event loop."""
WORKERS = 2


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return tmp_path_factory.mktemp("overload") / "gate"


@pytest.fixture(scope="module")
def running(gate):
    with serving("--memory-budget", "64MiB", "--max-queue-bytes", "21MiB", "--threads", WORKERS, gate=gate) as server:
        yield server


@pytest.fixture
def server(running, gate):
    yield running
    gate.unlink(missing_ok=True)
    wait_until_idle(running)
    assert_serves(running, QUEUED)


@pytest.fixture
def send(server):
    """Opens a connection, sends on it, and leaves it open."""
    with ExitStack() as stack:

        def send(message):
            connection = stack.enter_context(server.connect())
            connection.sendall(message)
            return connection

        yield send


def wait_for_metric(server, name, value):
    wait_for(lambda: server.metric(f"normserve_{name}") == value, 20, f"{name} == {value}")


def fill_queue(server, gate, send, count):
    gate.touch()
    connections = []
    for seed in range(count):
        connections.append(send(request(tensor(QUEUED, seed))))
        wait_for_metric(server, "queue_jobs", seed + 1)
    wait_for(lambda: gate.stat().st_size == WORKERS)
    return connections


def test_a_full_budget_gives_429_to_large_requests_and_still_serves_small_ones(server, send):
    holder = send(head(60 * MIB))
    wait_for_metric(server, "memory_reserved_bytes", 60 * MIB)
    client = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    for body in (bytes(30 * MIB), iter([bytes(30 * MIB)])):
        client.request("POST", RUN, body, NPY)
        reply = client.getresponse()
        assert (reply.status, reply.getheader("retry-after")) == (429, "1")
        client.close()
    assert read_reply(send(head(65 * MIB))).status_code == 413
    assert_serves(server, MIB // 2)
    holder.close()
    wait_until_idle(server)
    assert_serves(server, 30 * MIB)


def test_a_request_that_waits_for_room_gets_it_when_another_leaves(server, send):
    holder = send(head(60 * MIB))
    wait_for_metric(server, "memory_reserved_bytes", 60 * MIB)
    waiter = send(head(len(body := npy(array := tensor(QUEUED)))))
    wait_for_metric(server, "in_flight_requests", 3)
    holder.close()
    waiter.sendall(body)
    assert_halved(read_reply(waiter), array)


def test_a_full_queue_gives_429_and_small_requests_pass_it(server, gate, send):
    connections = fill_queue(server, gate, send, 4)
    refused = read_reply(send(request(tensor(QUEUED))))
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert_serves(server)
    gate.unlink()
    for seed, connection in enumerate(connections):
        assert_halved(read_reply(connection), tensor(QUEUED, seed))


@pytest.mark.parametrize("reset", [False, True])
def test_queued_work_is_dropped_when_its_client_leaves(server, gate, send, reset):
    for connection in fill_queue(server, gate, send, 4):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))
        connection.close()
    wait_for_metric(server, "queue_jobs", WORKERS)
    # The kernels that have begun still write to their buffers.
    wait_for_metric(server, "memory_reserved_bytes", WORKERS * len(npy(tensor(QUEUED))))
    assert server.metric("normserve_memory_leased_bytes") >= WORKERS * QUEUED


def test_a_client_that_half_closes_gets_its_replies(server, gate, send):
    gate.touch()
    connection = send(request(array := tensor(QUEUED)) + request(small := tensor(16)))
    connection.shutdown(socket.SHUT_WR)
    wait_for(lambda: gate.stat().st_size)
    time.sleep(0.8)  # three ticks of the connection's timer
    gate.unlink()
    assert_halved(read_reply(connection), array)
    assert_halved(read_reply(connection), small)


@pytest.mark.slow
def test_the_deadline_gives_504_and_a_late_kernel_spoils_no_other_request(tmp_path):
    with serving("--request-seconds", 1.5, gate=(gate := tmp_path / "gate")) as server, server.connect() as connection:
        gate.touch()
        connection.sendall(request(tensor(QUEUED, 1)))
        assert read_reply(connection).status_code == 504
        body = npy(array := tensor(QUEUED, 2))
        connection.sendall(head(len(body)) + body[:-1])
        wait_for_metric(server, "memory_reserved_bytes", 2 * len(body))
        gate.unlink()
        wait_for_metric(server, "queue_jobs", 0)
        connection.sendall(body[-1:])
        assert_halved(read_reply(connection), array)
        wait_until_idle(server)


def test_memory_comes_back_wherever_a_client_leaves(server):
    binary, text = npy(tensor(QUEUED)), json.dumps({"input": tensor(2**18).tolist()}).encode()
    packed = gzip.compress(npy(tensor(20 * MIB) * 0), 1)
    messages = [
        head(len(binary)) + binary,
        head(None) + chunk(binary) + chunk(b""),
        head(len(text), {}) + text,
        head(len(packed), NPY | {"content-encoding": "gzip"}) + packed,
        head(len(binary), path=RUN + "?verify=true") + binary,
    ]
    for message in messages:
        for sent, received in ((100, 0), (len(message) // 2, 0), (len(message), 0), (len(message), 1)):
            with server.connect() as connection:
                connection.sendall(message[:sent])
                connection.recv(received)
        wait_until_idle(server)


@pytest.mark.parametrize("path", [RUN, "/v1/operators/batch_normalization/run", "/v2/models/halve/infer"])
def test_memory_comes_back_after_a_body_that_is_refused(server, path):
    wrong = json.dumps({"input": [[0.5] * 5] * 20_000, "inputs": [{"name": "input"}], "mean": "x"})
    for content, headers in ((wrong, {}), (wrong[:-1], {}), (npy(tensor(QUEUED).reshape(-1, 2)), NPY)):
        assert server.http.post(path, content=content, headers=headers).is_client_error
        wait_until_idle(server)


def test_a_request_reserves_before_its_upload_what_the_last_of_its_kind_needed(server, send):
    text = json.dumps({"input": tensor(2**18).tolist()}).encode()
    assert read_reply(send(head(len(text), {}) + text)).status_code == 200
    wait_until_idle(server)
    send(head(len(text), {}))
    assert wait_for(lambda: server.metric("normserve_memory_reserved_bytes")) > 5 * len(text)


@pytest.mark.slow
def test_many_clients_at_once_get_only_right_answers_and_429(server):
    def call(seed):
        array = tensor([1024, 3 * MIB, 12 * MIB][seed % 3], seed)
        with httpx.Client(base_url=server.url, timeout=60, trust_env=False, verify=False) as client:
            reply = client.post(RUN, content=npy(array), headers=NPY)
        if reply.status_code != 429 or seed % 3 == 0:
            assert_halved(reply, array)
            return array.nbytes

    with ThreadPoolExecutor(24) as pool:
        served = Counter(pool.map(call, range(72)))
    # The budget holds four of the largest at once, so a server that refuses them all is not overloaded but broken.
    assert min(served[3 * MIB], served[12 * MIB]) >= 4
    wait_until_idle(server)
    assert server.metric("normserve_memory_pooled_bytes") <= 64 * MIB

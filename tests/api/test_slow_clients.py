"""Clients that send or read too slowly must not hold the server's resources."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from tests.api.traffic import (
    MIB,
    assert_halved,
    assert_serves,
    chunk,
    head,
    is_closed,
    read_reply,
    request,
    serving,
    tensor,
    trickle,
    wait_until_idle,
)
from tests.servers import wait_for


@pytest.fixture(scope="module")
def impatient():
    with serving("--stall-seconds", 0.5, "--request-seconds", 2) as server:
        yield server


@pytest.fixture
def server(impatient):
    yield impatient
    wait_until_idle(impatient)
    assert_serves(impatient)


def narrow_connection(server):
    """A client with a small receive buffer, so that most of a large reply stays in the server's memory."""
    connection = socket.socket()
    connection.settimeout(60)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
    connection.connect(("127.0.0.1", server.port))
    return connection


@pytest.mark.parametrize(
    "start",
    [b"POST /v1/pl", head(100)[:-2], head(100), head(MIB) + bytes(MIB // 2), head(None) + chunk(b"abc")],
    ids=["line", "headers", "no body", "half a body", "chunks"],
)
def test_a_stalled_request_gets_408(server, start):
    with server.connect() as connection:
        connection.sendall(request(array := tensor(16)) + start)
        assert_halved(read_reply(connection), array)
        assert read_reply(connection).status_code == 408
        assert is_closed(connection)


def test_a_connection_that_sends_nothing_is_closed(server):
    with server.connect() as connection:
        assert is_closed(connection)


def test_an_idle_connection_outlasts_the_stall_and_request_limits(server):
    with server.connect() as connection:
        for pause in (2.5, 0):
            connection.sendall(request(array := tensor(16)))
            assert_halved(read_reply(connection), array)
            time.sleep(pause)


def test_trickled_headers_get_408(server):
    with server.connect() as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\n")
        assert trickle(connection, b"a: b\r\n").status_code == 408


def test_a_trickled_body_meets_the_deadline(server):
    with server.connect() as connection:
        connection.sendall(head(MIB))
        assert trickle(connection, b"x").status_code == 504
        assert is_closed(connection)


def test_a_client_that_never_reads_is_cut_off(server):
    with narrow_connection(server) as connection:
        connection.sendall(request(tensor(16 * MIB)))
        connection.recv(1)
        wait_until_idle(server)
        with suppress(ConnectionError):
            assert len(connection.makefile("rb").read()) < 16 * MIB


def test_a_client_that_pipelines_and_never_reads_is_cut_off(server):
    def flood():
        with narrow_connection(server) as connection:
            for _ in range(5000):
                connection.sendall(request(tensor(2**15)))

    with pytest.raises(ConnectionError):
        flood()


def test_a_refused_client_cannot_send_for_ever(server):
    def send():
        try:
            connection.sendall(b"x")
        except ConnectionError:
            return True

    with server.connect() as connection:
        connection.sendall(head(2**40))
        assert read_reply(connection).status_code == 413
        assert wait_for(send, 20)


@pytest.mark.slow
def test_slow_readers_each_get_their_own_values():
    """Replies wait in pooled buffers while other requests of the same size come and go."""

    def hurried(seed):
        with server.connect() as connection:
            connection.sendall(request(array := tensor(8 * MIB, seed)))
            assert_halved(read_reply(connection), array)

    with serving() as server, ThreadPoolExecutor(3) as pool:
        for first in (0, 100):
            slow = {seed: narrow_connection(server) for seed in range(first, first + 4)}
            for seed, connection in slow.items():
                connection.sendall(request(tensor(8 * MIB, seed)))
                connection.recv(1, socket.MSG_PEEK)
            assert server.metric("normserve_memory_reserved_bytes") >= 32 * MIB
            list(pool.map(hurried, range(first + 10, first + 16)))
            for seed, connection in slow.items():
                with connection:
                    assert_halved(read_reply(connection), tensor(8 * MIB, seed))
        wait_until_idle(server)


def test_an_idle_connection_is_closed_after_its_keep_alive():
    with serving("--keep-alive-seconds", 0.2) as server, server.connect() as connection:
        connection.sendall(request(array := tensor(16)))
        assert_halved(read_reply(connection), array)
        connection.settimeout(20)
        assert is_closed(connection)


def test_a_connection_that_was_idle_for_a_while_has_its_limits_again(server):
    with server.connect() as connection:
        connection.sendall(request(array := tensor(16)))
        assert_halved(read_reply(connection), array)
        time.sleep(0.4)
        connection.sendall(request(array)[:-1])
        connection.settimeout(20)  # far short of the 75 s for which an idle one is kept
        assert read_reply(connection).status_code == 408

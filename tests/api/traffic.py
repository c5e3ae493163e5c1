"""Helpers that write requests as raw bytes, to send what a well-behaved HTTP client would not."""

import http.client
import io
import os
import select
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np

from tests.servers import Server, wait_for

NPY = {"content-type": "application/x-npy"}
RUN = "/v1/plans/halve/run"
HALVE = {"input": {"shape": [-1, 4]}, "mean": [0] * 4, "var": [3] * 4, "epsilon": 1, "name": "halve"}
MIB = 2**20


@contextmanager
def serving(*flags, gate=None, env=None):
    """A server with the plan `halve`.

    Its garbage collector is off, so a test notices memory that only a collection would free.
    """
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
    env = {"PYTHONPATH": path, "GATE": str(gate or "")} | (env or {})
    with Server(*flags, env=env, command=(sys.executable, "-m", "tests.api.gated")) as server:
        keys = env.get("NORMSERVE_API_KEYS", "").split(",")[0]
        headers = {"authorization": f"Bearer {keys}"} if keys else {}
        # The first try may compile for longer than a test's short deadline.
        path = "/v1/operators/batch_normalization/configure"
        wait_for(lambda: server.http.post(path, json=HALVE, headers=headers).is_success)
        yield server
        assert "Traceback" not in server.log, server.log


def tensor(nbytes, seed=0):
    return np.random.default_rng(seed).random((nbytes // 16, 4), np.float32)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def assert_halved(reply, array):
    assert reply.status_code == 200, reply.text
    np.testing.assert_array_equal(np.load(io.BytesIO(reply.content)), array / 2)


def assert_serves(server, nbytes=1024):
    array = tensor(nbytes)
    assert_halved(server.http.post(RUN, content=npy(array), headers=NPY), array)


def wait_until_idle(server):
    def idle():
        held = server.metric("normserve_memory_reserved_bytes") + server.metric("normserve_memory_leased_bytes")
        return held == 0 and server.metric("normserve_in_flight_requests") == 1

    wait_for(idle, 20, "the return of all memory")


def head(length, headers=NPY, path=RUN, method="POST"):
    """A request's line and headers. If `length` is None, the body is declared as chunked."""
    framing = {"transfer-encoding": "chunked"} if length is None else {"content-length": length}
    lines = [f"{name}: {value}\r\n" for name, value in {"host": "localhost", **framing, **headers}.items()]
    return f"{method} {path} HTTP/1.1\r\n{''.join(lines)}\r\n".encode()


def request(array):
    return head(len(body := npy(array))) + body


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def read_reply(connection, method="POST"):
    """Read one reply with http.client, without consuming any byte of the next."""

    class Unbuffered:
        def makefile(self, mode):
            return connection.makefile(mode, buffering=0)

    reply = http.client.HTTPResponse(Unbuffered(), method=method)
    reply.begin()
    content = b"".join(iter(lambda: reply.read(MIB), b""))
    reply.close()
    return httpx.Response(reply.status, headers=reply.getheaders(), content=content)


def is_closed(connection):
    """Wait for the connection's next event, and return whether the server closed it without sending anything."""
    try:
        return connection.recv(1) == b""
    except ConnectionError:
        return True


def trickle(connection, piece):
    while not select.select([connection], [], [], 0.05)[0]:
        connection.sendall(piece)
    return read_reply(connection)

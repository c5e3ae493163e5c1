"""The client's connections: how replies are framed, and when a connection may be used again."""

import gzip
import os
import re
import signal
import socket
import socketserver
import threading
import time
import tracemalloc
import zlib
from contextlib import suppress

import numpy as np
import psutil
import pytest
from safetensors.numpy import save

from normserve import errors
from normserve.client import Client, _connections
from tests.engine.test_interrupts import every_point
from tests.servers import wait_for

X = np.arange(50_000, dtype=np.float32)
FILE = save({"output": X})
RUN = b"HTTP/1.1 200 OK\r\nNormserve-Device: cpu:0\r\nNormserve-Plan-Digest: 0\r\nServer-Timing: kernel;dur=1\r\n"


def sized(body, headers=b"", start=RUN):
    return b"%b%bContent-Length: %d\r\n\r\n%b" % (start, headers, len(body), body)


def chunked(body, headers=b""):
    chunks = b"".join(
        b"%x\r\n%b\r\n" % (len(body[at : at + 999]), body[at : at + 999]) for at in range(0, len(body), 999)
    )
    return RUN + headers + b"Transfer-Encoding: chunked\r\n\r\n" + chunks + b"0\r\nTrailer: 1\r\n\r\n"


@pytest.fixture
def scripted():
    """A server that answers each request by calling its `answer` with the socket. `connections` lists the sockets."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            server.connections.append(self.connection)
            with suppress(OSError):
                while self.rfile.readline():
                    length = re.search(rb"content-length: (\d+)", b"".join(iter(self.rfile.readline, b"\r\n")))
                    left = int(length[1]) if length and server.reads_body else 0
                    while left and (piece := self.rfile.read(min(left, 2**16))):
                        left -= len(piece)
                        time.sleep(server.pause)
                    if server.answer(self.connection) == "close":
                        return

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.connections, server.reads_body, server.pause = [], True, 0
        server.url = f"http://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def answering(reply, then=None):
    return lambda connection: connection.sendall(reply) or then


def open_ports(server):
    """The local ports of this process's connections to the server."""
    found = psutil.Process().net_connections()
    return {each.laddr.port for each in found if each.raddr and each.raddr.port == server.port}


FRAMINGS = {
    "sized": sized(FILE),
    "chunked": chunked(FILE),
    "gzip": sized(gzip.compress(FILE), b"Content-Encoding: gzip\r\n"),
    "deflate in chunks": chunked(zlib.compress(FILE), b"Content-Encoding: deflate\r\n"),
    "after interim replies": b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Hints\r\nContent-Encoding: x\r\n\r\n"
    + sized(FILE),
    "with a repeated header": sized(FILE, b"Server-Timing: proxy\r\n"),
}


@pytest.mark.parametrize("framing", FRAMINGS)
def test_each_framing_gives_the_result_and_keeps_the_connection(scripted, monkeypatch, framing):
    scripted.answer = answering(FRAMINGS[framing])
    with Client(scripted.url) as client:
        for size in 2**16, 7, 2**20:
            monkeypatch.setattr(_connections, "_RECEIVE_BYTES", size)
            outputs = client.run("p", X[:1])
            assert np.array_equal(outputs["output"], X)
            assert outputs["output"].flags.writeable
            assert outputs.timing == {"kernel": 1}
    assert len(scripted.connections) == 1


BROKEN = {
    "nothing": (b"", "without a reply"),
    "half a head": (RUN, "without a reply"),
    "half a body": (sized(FILE)[:-1], "during its reply"),
    "no last chunk": (chunked(FILE)[:-17], "during its reply"),
    "half a gzip": (RUN + b"Content-Encoding: gzip\r\n\r\n" + gzip.compress(FILE)[:-4], "during its reply"),
    "another encoding": (sized(FILE, b"Content-Encoding: br\r\n"), "Content-Encoding 'br'"),
    "another protocol": (b"SSH-2.0-OpenSSH\r\n", "not valid HTTP"),
    "an endless head": (RUN + b"X: " + b"x" * 2**18, "headers pass the limit"),
    "two replies": (sized(b"") * 2, "second reply"),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_reply_is_unavailable_and_the_next_call_works(scripted, fault):
    reply, words = BROKEN[fault]
    with Client(scripted.url) as client:
        scripted.answer = answering(reply, "close")
        with pytest.raises(errors.Unavailable, match=words):
            client.run("p", X)
        scripted.answer = answering(sized(FILE))
        assert np.array_equal(client.run("p", X)["output"], X)
    assert len(scripted.connections) == 2


def test_a_connection_is_replaced_once_it_is_closed_or_old(scripted, monkeypatch):
    scripted.answer = answering(sized(FILE))
    with Client(scripted.url) as client:
        client.run("p", X)
        scripted.connections[0].shutdown(socket.SHUT_WR)
        scripted.answer = answering(sized(FILE, b"Connection: close\r\n"))
        client.run("p", X)
        scripted.answer = answering(sized(FILE))
        client.run("p", X)
        monkeypatch.setattr(_connections, "_MAX_IDLE_SECONDS", 0)
        client.run("p", X)
    assert len(scripted.connections) == 4


def test_a_refusal_is_read_although_the_upload_was_cut_off(scripted):
    scripted.reads_body = False
    scripted.answer = answering(sized(b"Too big for the proxy", start=b"HTTP/1.1 413 Too Large\r\n"), "close")
    with Client(scripted.url) as client, pytest.raises(errors.TooLarge, match="Too big for the proxy"):
        client.run("p", np.zeros(2**23, np.float32))


def test_a_reply_that_comes_too_late_is_not_taken_for_the_next_one(scripted):
    gave_up = threading.Event()

    def late(connection):
        gave_up.wait()
        connection.sendall(sized(save({"output": -X})))

    scripted.answer = late
    with Client(scripted.url, timeout=0.2) as client:
        with pytest.raises(errors.DeadlinePassed):
            client.run("p", X[:1])
        scripted.answer = answering(sized(FILE))
        gave_up.set()
        assert np.array_equal(client.run("p", X[:1])["output"], X)


@pytest.mark.slow
def test_the_timeout_bounds_each_wait_and_a_models_job_has_its_own(scripted, tmp_path):
    (model := tmp_path / "model").write_bytes(b"weights")
    with Client(scripted.url, timeout=1) as client:
        scripted.pause, scripted.answer = 0.003, answering(sized(FILE))
        assert np.array_equal(client.run("p", np.zeros(2**23, np.float32))["output"], X)  # This takes over 1.5 s.
        scripted.pause, scripted.answer = 1.3, answering(sized(b"{}"))
        assert client.fold(model, timeout=30) == {}
        with pytest.raises(errors.DeadlinePassed):
            client.run("p", X[:1])


def test_a_model_is_streamed_from_its_file(scripted, tmp_path):
    with (model := tmp_path / 'a "model"\\é\n').open("wb") as file:
        file.truncate(2**26)
    scripted.answer = answering(sized(b"{}"))
    with Client(scripted.url) as client:
        client.inspect(model)  # This imports what the call needs.
        tracemalloc.start()
        client.inspect(model)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 2**23


def test_a_closed_client_holds_no_connection(server):
    before = open_ports(server)
    with Client(server.url) as client:
        client.info()
        assert len(open_ports(server) - before) == 1
    assert open_ports(server) <= before
    with pytest.raises(errors.Unavailable, match="closed"):
        client.info()


@pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="it needs SIGUSR1")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning", "ignore::ResourceWarning")
@pytest.mark.parametrize("size", [4, 2**17])
def test_after_ctrl_c_at_any_point_the_next_call_gets_its_own_result(server, size):
    x = np.ones(size, np.float32)
    with Client(server.url, timeout=10) as client:
        plan = client.configure("activation", input={"shape": [-1]}, activation="relu")
        for point in every_point(lambda: client.run(plan, x)):
            assert np.array_equal(client.run(plan, x * (point + 2))["output"], x * (point + 2))
    wait_for(lambda: not server.metric("normserve_memory_leased_bytes"))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_makes_its_own_connection_and_leaves_its_parents_open(scripted):
    scripted.answer = answering(sized(FILE))
    with Client(scripted.url) as client:
        client.run("p", X)
        if not (child := os.fork()):
            try:
                os._exit(int(not np.array_equal(client.run("p", X)["output"], X)))
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert len(scripted.connections) == 2
        client.run("p", X)
    assert len(scripted.connections) == 2

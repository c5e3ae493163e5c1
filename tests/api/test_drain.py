"""How the server finishes its requests and exits after SIGTERM or Ctrl-C."""

import json
import signal
import subprocess
import sys
from contextlib import contextmanager
from http.client import HTTPResponse

import pytest

from tests.servers import Server, wait_for

PATH = "/v1/operators/activation/run"
BODY = json.dumps({"input": [-1, 2], "activation": "relu"}).encode()


@contextmanager
def under_way(server):
    """A request whose body the server is waiting for."""
    with server.connect() as connection:
        head = f"POST {PATH} HTTP/1.1\r\nHost: localhost\r\nExpect: 100-continue\r\nContent-Length: {len(BODY)}\r\n\r\n"
        connection.sendall(head.encode())
        assert b"100 Continue" in connection.recv(100)
        yield connection


def reply_on(connection):
    reply = HTTPResponse(connection)
    reply.begin()
    return reply.status, json.loads(reply.read())


def finishes(connection):
    connection.sendall(BODY)
    status, content = reply_on(connection)
    return (status, content["outputs"]["output"]["data"]) == (200, [0, 2])


def ends_well(server):
    return server.process.wait(20) == 0 and "Traceback" not in server.log


def refuses_connections(server):
    try:
        server.connect().close()
    except ConnectionError:
        return True
    return False


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_request_under_way_finishes_while_new_ones_get_503(number, any_workers):
    with Server("--stall-seconds", 60) as server, under_way(server) as connection:
        server.process.send_signal(number)
        wait_for(lambda: server.http.post(PATH, content=BODY).status_code == 503)
        server.process.terminate()  # a second SIGTERM does not shorten the drain
        statuses = [server.http.get(path).status_code for path in ("/readyz", "/v2/health/ready", "/healthz")]
        assert statuses == [503, 503, 200]
        assert finishes(connection)
        assert ends_well(server)


def test_during_the_delay_requests_are_served_and_then_connections_are_refused(any_workers):
    with Server("--drain-delay-seconds", 3, "--stall-seconds", 60) as server:
        server.process.terminate()
        wait_for(lambda: server.http.get("/readyz").json() == {"status": "draining"})
        reply = server.http.post(PATH, content=BODY)
        assert (reply.status_code, reply.headers["connection"]) == (200, "close")
        with under_way(server) as connection:
            wait_for(lambda: refuses_connections(server))
            assert finishes(connection)
        assert ends_well(server)


def test_a_request_that_outlasts_the_drain_gets_503(any_workers):
    with Server("--drain-seconds", 0.5, "--stall-seconds", 60) as server, under_way(server) as connection:
        server.process.terminate()
        status, problem = reply_on(connection)
        assert (status, "stopped before" in problem["detail"]) == (503, True)
        assert ends_well(server)
        assert "--drain-seconds" in server.log


def test_a_second_ctrl_c_ends_the_drain(any_workers):
    with Server("--drain-seconds", 60, "--stall-seconds", 60) as server, under_way(server):
        server.process.send_signal(signal.SIGINT)
        wait_for(lambda: "Draining" in server.log)
        server.process.send_signal(signal.SIGINT)
        assert ends_well(server)


def test_a_large_reply_is_sent_whole_and_idle_connections_hold_nothing_up(any_workers):
    body = json.dumps({"input": [0.123456] * 1_000_000, "activation": "relu"})
    with Server("--drain-seconds", 60) as server, server.connect():
        with server.http.stream("POST", PATH, content=body) as reply:
            server.process.terminate()
            wait_for(lambda: "Draining" in server.log)
            assert len(json.loads(reply.read())["outputs"]["output"]["data"]) == 1_000_000
        assert ends_well(server)


def test_a_signal_during_the_start(any_workers):
    with Server(wait=False) as server:
        server.process.terminate()
        assert ends_well(server)


STALLED_START = """
import sys, time
class Stall:
    def find_spec(self, name, *_):
        if name == {module!r}:
            print("importing", flush=True)
            time.sleep(60)
sys.meta_path.insert(0, Stall())
from normserve.cli import main
main()
"""


@pytest.mark.parametrize("module", ["typer", "numpy", "uvicorn"])
def test_a_signal_before_the_server_has_loaded_gives_exit_code_0(module):
    """Exit code 0 shows that a handler was installed. Without one, a container's process 1 ignores the signal."""
    command = [sys.executable, "-c", STALLED_START.format(module=module), "serve", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"importing\n"
        process.terminate()
        assert process.wait(20) == 0

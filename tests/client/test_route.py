"""The client reaches a real server through TLS and through each kind of proxy, all on loopback."""

import asyncio
import base64
import os
import shutil
import ssl
import subprocess
import threading
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest

from normserve import errors
from normserve.client import Client

RELU = {"activation": "relu"}
BASIC = b"Basic " + base64.b64encode(b"me:p@ss")


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """A file with a certificate for the name localhost, and its key."""
    if not shutil.which("openssl"):
        pytest.skip("it needs openssl")
    file = tmp_path_factory.mktemp("tls") / "localhost.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost -keyout -"
    file.write_bytes(subprocess.check_output([*command.split(), "-addext", "subjectAltName=DNS:localhost"]))
    return file


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy") or name.startswith("SSL_CERT_")]:
        monkeypatch.delenv(name)


async def _pass_on(reader, writer):
    return await reader.readuntil(b"\r\n\r\n"), True


async def _connect(reader, writer):
    head = await reader.readuntil(b"\r\n\r\n")
    writer.write(b"HTTP/1.1 200 OK\r\n\r\n" if BASIC in head else b"HTTP/1.1 407 Who are you\r\n\r\n")
    return head, False


async def _socks5(reader, writer):
    """RFC 1928, with the user and password of RFC 1929."""
    heard = b""
    for answer in b"\5\2", b"\1\0", b"\5\0\0\1" + bytes(6):
        heard += await reader.read(1000)
        writer.write(answer)
    return heard, False


@pytest.fixture
def relay(request):
    """Starts a relay to a port. It greets each client as some kind of proxy would, and then copies bytes both ways."""
    loop, listeners = asyncio.new_event_loop(), []
    (thread := threading.Thread(target=loop.run_forever)).start()

    async def copy(reader, writer):
        with suppress(OSError):
            while data := await reader.read(2**16):
                writer.write(data)
                await writer.drain()
        writer.close()

    def start(port, greet=_pass_on, *, tls=False):
        heard, context = [], None

        async def serve(reader, writer):
            greeting, is_request = await greet(reader, writer)
            heard.append(greeting)
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
            far_writer.write(greeting if is_request else b"")
            await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

        if tls:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            context.load_cert_chain(request.getfixturevalue("certificate"))
        starting = asyncio.start_server(serve, "127.0.0.1", 0, ssl=context)
        listeners.append(asyncio.run_coroutine_threadsafe(starting, loop).result())
        return SimpleNamespace(port=listeners[-1].sockets[0].getsockname()[1], heard=heard)

    async def stop():
        for listener in listeners:
            listener.close()
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others, timeout=5)

    yield start
    asyncio.run_coroutine_threadsafe(stop(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


def assert_runs(url, **options):
    with Client(url, **options) as client:
        for size in 3, 2**21, 5:
            x = np.random.default_rng(size).standard_normal(size, np.float32)
            assert np.array_equal(client.run_once("activation", input=x, **RELU)["output"], np.maximum(x, 0))


def test_tls_trusts_ssl_cert_file_and_checks_the_name(server, relay, certificate, monkeypatch):
    front = relay(server.port, tls=True)
    with pytest.raises(errors.Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
        assert_runs(f"https://localhost:{front.port}")
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    with pytest.raises(errors.Unavailable, match="mismatch"):
        assert_runs(f"https://127.0.0.1:{front.port}")
    assert_runs(f"https://localhost:{front.port}")
    assert len(front.heard) == 1  # One connection served every request.


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "all_proxy"])
@pytest.mark.parametrize("scheme", ["http://", "", "https://"])
def test_a_proxy_gets_the_whole_url_of_a_plain_request(server, relay, certificate, monkeypatch, scheme, variable):
    proxy = relay(server.port, tls=scheme == "https://")
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    monkeypatch.setenv(variable, f"{scheme}me:p%40ss@localhost:{proxy.port}")
    assert_runs(server.url)
    (head,) = proxy.heard
    assert head.startswith(f"POST {server.url}/v1/operators/activation/run HTTP/1.1\r\n".encode())
    assert b"proxy-authorization: " + BASIC in head


@pytest.mark.parametrize("scheme", ["http", "https", "socks5", "socks5h"])
def test_tls_goes_through_a_tunnel(server, relay, certificate, monkeypatch, scheme):
    front, is_socks = relay(server.port, tls=True), scheme.startswith("socks")
    proxy = relay(front.port, _socks5 if is_socks else _connect, tls=scheme == "https")
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    monkeypatch.setenv("HTTPS_PROXY", f"{scheme}://me:p%40ss@localhost:{proxy.port}")
    assert_runs(f"https://localhost:{front.port}", api_key="secret")
    (greeting,), (head,) = proxy.heard, front.heard
    assert (b"\2me\4p@ss\5\1\0\3\x09localhost" if is_socks else b"CONNECT localhost:%d " % front.port) in greeting
    assert b"secret" not in greeting
    assert b"authorization: Bearer secret" in head
    assert BASIC not in head


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_refused_tunnel_is_unavailable(server, relay, certificate, monkeypatch, scheme):
    proxy = relay(server.port, _connect, tls=scheme == "https")
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    monkeypatch.setenv("HTTPS_PROXY", f"{scheme}://localhost:{proxy.port}")
    with pytest.raises(errors.Unavailable, match="407"):
        assert_runs(f"https://localhost:{server.port}")


@pytest.mark.parametrize(
    ("no_proxy", "is_exempt"),
    [
        ("*", True),
        ("other, LocalHost", True),
        ("other,*", True),
        ("localhost:{port}", True),
        ("http://localhost", True),
        ("localhost:1,host,,", False),
    ],
)
def test_no_proxy(server, relay, monkeypatch, no_proxy, is_exempt):
    proxy = relay(server.port)
    monkeypatch.setenv("HTTP_PROXY", f"127.0.0.1:{proxy.port}")
    monkeypatch.setenv("NO_PROXY", no_proxy.format(port=server.port))
    with Client(f"http://localhost:{server.port}") as client:
        assert client.info()["name"] == "normserve"
    assert len(proxy.heard) == (not is_exempt)


def test_the_urls_path_and_password_are_sent_and_the_password_is_never_shown(server, relay):
    front = relay(server.port)
    with Client(f"http://me:p%40ss@127.0.0.1:{front.port}/my norms/") as client, pytest.raises(errors.NotFound):
        client.info()
    assert front.heard[0].startswith(b"GET /my%20norms/v1/info HTTP/1.1\r\n")
    assert b"\nauthorization: " + BASIC in front.heard[0]
    with pytest.raises(errors.Unavailable) as failed:
        assert_runs(f"https://me:hunter2@127.0.0.1:{server.port}")
    with pytest.raises(ValueError, match="http, https") as refused:
        Client("ftp://me:hunter2@127.0.0.1")
    assert "hunter2" not in f"{failed.value} {refused.value}"

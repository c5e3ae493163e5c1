"""Fixtures for a folder and a bucket, with one interface that lets a test change a store's files or take it down."""

import http.server
import os
import signal
import threading
import uuid
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from tests.deploy.programs import daemon, free_port


def s3_variables(endpoint):
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def use_endpoint(monkeypatch, endpoint):
    """For this process and the servers that it starts. None of the developer's own AWS settings is left."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3_variables(endpoint).items():
        monkeypatch.setenv(name, value)


@contextmanager
def fake_endpoint(status, body=b"", tls=None):
    """An endpoint that gives every request the same answer. `tls` is a server's SSL context."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            self.send_response(status)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_GET = do_HEAD = do_PUT = do_DELETE = answer

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Folder:
    def __init__(self, path):
        path.mkdir()
        self._path, self.location = path, str(path)

    def get(self, file):
        return (self._path / file).read_bytes()

    def put(self, file, contents):
        (self._path / file).parent.mkdir(exist_ok=True)
        (self._path / file).write_bytes(contents)

    @contextmanager
    def down(self):
        away = self._path.rename(self._path.with_name("away"))
        try:
            yield
        finally:
            away.rename(self._path)


class Bucket:
    def __init__(self, endpoint, process):
        self._process, name = process, uuid.uuid4().hex
        httpx.put(f"{endpoint}/{name}", trust_env=False, timeout=120).raise_for_status()
        self.location = f"s3://{name}/some/plans"
        self._client = pytest.importorskip("obstore.store").S3Store.from_url(
            self.location, client_options={"allow_http": True}
        )

    def get(self, file):
        return self._client.get(file).bytes().to_bytes()

    def put(self, file, contents):
        self._client.put(file, contents)

    @contextmanager
    def down(self):
        """The worst kind of outage: the endpoint accepts connections and never answers."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)


@pytest.fixture(scope="session")
def moto():
    python = os.environ.get("MOTO_PYTHON") or pytest.skip("MOTO_PYTHON names no interpreter that has moto[server]")
    port = free_port()
    with daemon(port, python, Path(__file__).with_name("atomic_moto.py"), port) as process:
        yield f"http://127.0.0.1:{port}", process


@pytest.fixture
def bucket(moto, monkeypatch):
    use_endpoint(monkeypatch, moto[0])
    return Bucket(*moto)


@pytest.fixture(params=["folder", "s3"])
def place(request, tmp_path):
    return Folder(tmp_path / "plans") if request.param == "folder" else request.getfixturevalue("bucket")

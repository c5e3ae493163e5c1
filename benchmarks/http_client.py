"""The one client that every server is timed with, and the work that they are given: batch norm and ReLU."""

import io
import re
import socket
import zlib
from dataclasses import dataclass

import numpy as np
import orjson

CHANNELS, EPSILON = 64, 1e-5
_VALUES = np.random.default_rng(0).uniform(0.5, 1.5, (4, CHANNELS)).astype(np.float32)
PARAMETERS = dict(zip(("gamma", "beta", "mean", "var"), _VALUES, strict=True))
PLAN = {name: values.tolist() for name, values in PARAMETERS.items()} | {
    "input": {"shape": [-1, CHANNELS, -1, -1]},
    "epsilon": EPSILON,
    "activation": "relu",
    "name": "norm",
}
CONFIGURE = "/v1/operators/batch_normalization/configure"
HEADER = "inference-header-content-length"
MIB = 2**20


def tensor(batch, side, seed=0):
    return np.random.default_rng(seed).standard_normal((batch, CHANNELS, side, side), np.float32)


def check(x, y):
    gamma, beta, mean, var = (values.astype(float)[:, None, None] for values in PARAMETERS.values())
    for given, result in zip(x, np.reshape(y, x.shape), strict=True):
        expected = np.maximum((given - mean) / np.sqrt(var + EPSILON) * gamma + beta, 0)
        np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-5)


@dataclass
class Request:
    path: str
    headers: dict
    body: bytes
    method: str = "POST"

    def __post_init__(self):
        fields = {"host": "127.0.0.1", "content-length": len(self.body), **self.headers}
        lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        self.message = f"{self.method} {self.path} HTTP/1.1\r\n{lines}\r\n".encode() + self.body


def run_npy(x, plan="norm"):
    np.save(file := io.BytesIO(), x)
    return Request(f"/v1/plans/{plan}/run", {"content-type": "application/x-npy"}, file.getvalue())


def run_json(x):
    return Request("/v1/plans/norm/run", {}, orjson.dumps({"input": x}, option=orjson.OPT_SERIALIZE_NUMPY))


def infer(x, *, binary):
    given = {"name": "input", "shape": x.shape, "datatype": "FP32"}
    if binary:
        given["parameters"] = {"binary_data_size": x.nbytes}
        text = orjson.dumps({"inputs": [given], "outputs": [{"name": "output", "parameters": {"binary_data": True}}]})
        headers, body = {"content-type": "application/octet-stream", HEADER: len(text)}, text + x.tobytes()
    else:
        headers = {"content-type": "application/json"}
        body = orjson.dumps({"inputs": [given | {"data": x.ravel()}]}, option=orjson.OPT_SERIALIZE_NUMPY)
    return Request("/v2/models/norm/infer", headers, body)


def output(body, x):
    """The values in a reply of any of those formats."""
    if bytes(body[-1:]) != b"}" or bytes(body[:1]) != b"{" or b"binary_data_size" in bytes(body[:1000]):
        return np.frombuffer(body[-x.nbytes :], np.float32)
    outputs = orjson.loads(body)["outputs"]
    return np.array(outputs["output" if isinstance(outputs, dict) else 0]["data"], np.float32)


class Client:
    """Sends bytes that were made beforehand, and reads the reply into a buffer that it keeps."""

    def __init__(self, port):
        self._port, self._socket = port, None
        self._buffer = memoryview(bytearray(2**18))

    def __call__(self, request):
        """The status, and a view of the body that lasts until the next call."""
        head, start, length = self._ask(request)
        if b"\ntransfer-encoding: chunked" in head:
            return int(head[9:12]), self._chunks(bytearray(start))
        if length > len(self._buffer):
            self._buffer = memoryview(bytearray(length))
        self._buffer[: (have := len(start))] = start
        while have < length:
            have += self._receive(self._buffer[have:length])
        return self._finish(head), self._buffer[:length]

    def checksum(self, request):
        """The status, and the body's CRC-32. Many clients that each kept a body would crowd the server's caches."""
        head, start, length = self._ask(request)
        have, checksum = len(start), zlib.crc32(start)
        while have < length:
            count = self._receive(self._buffer[: length - have])
            have, checksum = have + count, zlib.crc32(self._buffer[:count], checksum)
        return self._finish(head), checksum

    def _ask(self, request):
        """The reply's head in lower case, what came of the body with it, and the body's length."""
        if self._socket is None:
            self._socket = socket.create_connection(("127.0.0.1", self._port), timeout=120)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.sendall(request.message)
        start = b""
        while b"\r\n\r\n" not in start:
            start += self._buffer[: self._receive(self._buffer[: 2**13])]
        head, _, start = start.partition(b"\r\n\r\n")
        head = head.lower()
        return head, start, int(found[1]) if (found := re.search(rb"\ncontent-length: *(\d+)", head)) else 0

    def _finish(self, head):
        if b"\nconnection: close" in head:
            self.close()
        return int(head[9:12])

    def _chunks(self, framed):
        """KServe sends binary replies so."""
        while not framed.endswith(b"\r\n0\r\n\r\n"):
            framed += self._buffer[: self._receive(self._buffer)]
        file, body = io.BytesIO(framed), bytearray()
        while size := int(file.readline(), 16):
            body += file.read(size + 2)[:-2]
        return body

    def _receive(self, target):
        if not (count := self._socket.recv_into(target)):
            raise ConnectionError("the server closed the connection")
        return count

    def close(self):
        if self._socket:
            self._socket.close()
        self._socket = None


def configure(server):
    server.http.post(CONFIGURE, json=PLAN).raise_for_status()


def resident(server):
    return sum(process.memory_info().rss for process in server.processes()) / MIB


def peak_resident(server):
    """In MiB, from the kernel's own high-water mark, which no sampling could miss."""
    with open(f"/proc/{server.process.pid}/status") as status:
        return int(re.search(r"VmHWM:\s*(\d+)", status.read())[1]) / 1024

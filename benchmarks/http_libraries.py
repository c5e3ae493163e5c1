"""The libraries with which a Python program can call normserve. Each is wrapped as a function from array to array."""

import http.client
import io
from contextlib import ExitStack, closing, contextmanager
from functools import cache, partial
from importlib.util import find_spec

import numpy as np

from normserve.client import Client

NAMES = ["Client", "tritonclient", "http.client"]


def _tritonclient(stack, port):
    import tritonclient.http as triton

    client = stack.enter_context(triton.InferenceServerClient(f"127.0.0.1:{port}"))

    def run(x):
        given = triton.InferInput("input", x.shape, "FP32").set_data_from_numpy(x)
        return client.infer("norm", [given]).as_numpy("output")

    return run


@cache
def _npy_header(shape):
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": shape})
    return file.getvalue()


def _standard_library(connection, x):
    """http.client at its best: it sends the array's own memory, and reads the reply straight into a new array."""
    header = _npy_header(x.shape)
    headers = {"content-type": "application/x-npy", "content-length": len(header) + x.nbytes}
    connection.request("POST", "/v1/plans/norm/run", [header, x.data], headers)
    reply = connection.getresponse()
    body = np.empty(reply.length, np.uint8)
    assert (reply.status, reply.readinto(body)) == (200, body.size)
    return body[-x.nbytes :].view(np.float32).reshape(x.shape)


@contextmanager
def opened(port):
    """A function for each of `NAMES` that is installed."""
    with ExitStack() as stack:
        ours = stack.enter_context(Client(f"http://127.0.0.1:{port}"))
        connection = stack.enter_context(closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)))
        libraries = {
            "Client": lambda x: ours.run("norm", x)["output"],
            "http.client": partial(_standard_library, connection),
        }
        if find_spec("tritonclient"):
            libraries["tritonclient"] = _tritonclient(stack, port)
        yield libraries

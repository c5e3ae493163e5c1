"""Requests' bodies, made of views of the caller's arrays."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote

import numpy as np

from normserve.client._fields import Request, bare_arrays, flat_request, floats
from normserve.codecs import npy, safetensors
from normserve.tensors import DType

JSON, NPY, SAFETENSORS = "application/json", "application/x-npy", "application/x-safetensors"

_CHUNK = 2**20
"""httpx copies all that is left of a piece after each partial write, so it gets short pieces."""
_ALIGNMENT = 64


class Body:
    """A body that can be iterated more than once, for a retry."""

    def __init__(self, media_type: str, pieces: Sequence[bytes | np.ndarray]) -> None:
        self._pieces = [piece.data if isinstance(piece, np.ndarray) else memoryview(piece) for piece in pieces]
        self._length = sum(map(len, self._pieces))
        self.headers = {"content-type": media_type, "content-length": str(self._length)}

    def __iter__(self) -> Iterator[bytes]:
        if self._length <= _CHUNK:
            yield b"".join(self._pieces)
            return
        for piece in self._pieces:
            for start in range(0, len(piece), _CHUNK):
                yield bytes(piece[start : start + _CHUNK])


def form(request: Request) -> Body:
    """Multipart with a file for each array, or plain JSON if there is none."""
    if not request.arrays:
        return Body(JSON, [request.text])
    boundary = secrets.token_hex(16)

    def head(name: str) -> bytes:
        return f'--{boundary}\r\nContent-Disposition: form-data; name="{quote(name, ":/")}"'.encode()

    pieces: list[bytes | np.ndarray] = [head("request") + b"\r\n\r\n" + request.text]
    position = len(pieces[0])
    for name, array in request.arrays.items():
        media_type = SAFETENSORS if DType.of(array) is DType.BFLOAT16 else NPY
        file = npy.write(array) if media_type == NPY else safetensors.write({"data": array})
        start, end = b"\r\n" + head(name) + b"\r\nContent-Type: ", f"{media_type}\r\n\r\n".encode()
        # The spaces align the file in the body, so that the server computes on it where it lies.
        part = [start + b" " * (-(position + len(start) + len(end)) % _ALIGNMENT) + end, *file]
        pieces += part
        position += sum(map(len, part))
    return Body(f"multipart/form-data; boundary={boundary}", [*pieces, f"\r\n--{boundary}--\r\n".encode()])


def named_inputs(inputs: Mapping[str, Any]) -> Body:
    arrays = bare_arrays(inputs)
    return form(flat_request(inputs)) if arrays is None else Body(SAFETENSORS, safetensors.write(arrays))


def only_input(value: object) -> Body | None:
    """A body that needs no name for its tensor, if the value has such a form."""
    array = floats(value)
    return None if array is None or DType.of(array) is DType.BFLOAT16 else Body(NPY, npy.write(array))

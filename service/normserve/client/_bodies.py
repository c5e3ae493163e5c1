"""Builds the bodies of requests. They refer to the caller's arrays and files, and do not copy them."""

import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np

from normserve.client._fields import Request, bare_arrays, flat_request, floats
from normserve.codecs import npy, safetensors
from normserve.tensors import DType

JSON, NPY, SAFETENSORS = "application/json", "application/x-npy", "application/x-safetensors"

_JOINED_BYTES = 2**16
"""Parts up to this size are copied together, because one write is quicker than several."""
_FILE_PIECE_BYTES = 2**20
_ALIGNMENT = 64


class _File(NamedTuple):
    """A file that is read while it is sent. It has the attribute `nbytes` so that it can be counted like a view."""

    path: Path
    nbytes: int

    def pieces(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            left = self.nbytes
            while left:
                if not (piece := file.read(min(left, _FILE_PIECE_BYTES))):
                    raise OSError(f"{self.path} became shorter while it was being sent")
                left -= len(piece)
                yield piece


class Body:
    """A request's body. It can be sent more than once, for a retry."""

    def __init__(self, media_type: str, parts: Sequence[bytes | np.ndarray | _File]) -> None:
        """An array among `parts` must be flat and of uint8."""
        self.media_type = media_type
        self._parts = [part if isinstance(part, _File) else memoryview(part) for part in parts]  # type: ignore[arg-type]
        self.length = sum([part.nbytes for part in self._parts])

    def pieces(self, head: bytes = b"") -> Iterator[bytes | bytearray | memoryview]:
        """Yield `head` and then the body, in the pieces in which they are best written to a socket."""
        joined = bytearray(head)
        for part in self._parts:
            for piece in part.pieces() if isinstance(part, _File) else [part]:
                if len(joined) + len(piece) <= _JOINED_BYTES:
                    joined += piece
                else:
                    yield joined
                    yield piece
                    joined = bytearray()
        yield joined


def _part_head(boundary: str, name: str) -> bytes:
    return f'--{boundary}\r\nContent-Disposition: form-data; name="{quote(name, ":/")}"'.encode()


def _multipart(boundary: str, parts: Sequence[bytes | np.ndarray | _File]) -> Body:
    return Body(f"multipart/form-data; boundary={boundary}", [*parts, f"--{boundary}--\r\n".encode()])


def file_form(fields: Iterable[tuple[str, bytes]], files: Iterable[tuple[str, Path]]) -> Body:
    """A multipart body for a model's job. Each field and each file comes with its name in the form."""
    boundary = secrets.token_hex(16)
    parts: list[bytes | _File] = [b"%b\r\n\r\n%b\r\n" % (_part_head(boundary, name), value) for name, value in fields]
    for name, path in files:
        file_name = ascii(path.name)[1:-1].replace("\\", "\\\\").replace('"', "%22")
        rest = f'; filename="{file_name}"\r\nContent-Type: application/octet-stream\r\n\r\n'
        parts += [_part_head(boundary, name) + rest.encode(), _File(path, path.stat().st_size), b"\r\n"]
    return _multipart(boundary, parts)


def form(request: Request) -> Body:
    """Multipart with a file for each array, or plain JSON if there is none."""
    if not request.arrays:
        return Body(JSON, [request.text])
    boundary = secrets.token_hex(16)
    pieces: list[bytes | np.ndarray] = [_part_head(boundary, "request") + b"\r\n\r\n" + request.text]
    position = len(pieces[0])
    for name, array in request.arrays.items():
        media_type = SAFETENSORS if DType.of(array) is DType.BFLOAT16 else NPY
        file = npy.write(array) if media_type == NPY else safetensors.write({"data": array})
        start, end = b"\r\n" + _part_head(boundary, name) + b"\r\nContent-Type: ", f"{media_type}\r\n\r\n".encode()
        # The spaces align the file in the body, so that the server computes on it where it lies.
        part = [start + b" " * (-(position + len(start) + len(end)) % _ALIGNMENT) + end, *file]
        pieces += part
        position += sum(map(len, part))
    return _multipart(boundary, [*pieces, b"\r\n"])


def named_inputs(inputs: Mapping[str, Any]) -> Body:
    arrays = bare_arrays(inputs)
    return form(flat_request(inputs)) if arrays is None else Body(SAFETENSORS, safetensors.write(arrays))


def only_input(value: object) -> Body | None:
    """A body that needs no name for its tensor, if the value has such a form."""
    array = floats(value)
    return None if array is None or DType.of(array) is DType.BFLOAT16 else Body(NPY, npy.write(array))

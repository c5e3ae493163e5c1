"""Parses multipart/form-data, both for forms that are held in memory and for uploads that are streamed to disk."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from normserve.codecs import npy, safetensors
from normserve.codecs.limits import MAX_TENSORS, Reserve, TensorLimits
from normserve.codecs.signatures import SIGNATURE_BYTES, advice, kind_of
from normserve.errors import Invalid, Malformed, TooLarge, quoted

_CHUNK = 2**18  # The parser needs `bytes`, so the body is copied in chunks that fit the CPU's cache.
# The limit on a form's boundaries and part headers together, which the parser may scan slowly, one byte at a time.
_MAX_FRAMING = 2**21
_UNCLOSED = "it does not close with the boundary that Content-Type gives"


PartWriter = Callable[[bytes, int, int], object]
"""Receives a part's content piece by piece. It is called with `(data, start, end)`, and the piece is `data[start:end]`.
"""


class FormParser:
    """Splits a form that arrives in chunks into its parts.

    `open_part` is called with each part's name and file name, and returns the function that receives the part's
    content.
    """

    def __init__(self, content_type: str, open_part: Callable[[str, bytes], PartWriter]) -> None:
        options = parse_options_header(content_type.encode("latin-1", "replace"))[1]
        if not (boundary := options.get(b"boundary")):
            raise Malformed("Content-Type: multipart/form-data needs a boundary; let the HTTP client set this header")
        self.ended = False
        self._open_part = open_part
        self._first_bytes = b""
        self._parts = self._framing = 0
        self._header, self._value = bytearray(), bytearray()
        self._disposition: dict[bytes, bytes] = {}
        try:
            self._parser = MultipartParser(
                boundary,
                {
                    "on_header_field": lambda data, start, end: self._header.extend(data[start:end]),
                    "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
                    "on_header_end": self._end_header,
                    "on_headers_finished": self._begin_content,
                    "on_part_data": self._add_content,
                    "on_end": lambda: setattr(self, "ended", True),
                },
            )
        except FormParserError as error:
            raise self._unreadable(str(error)) from None

    def write(self, chunk: bytes) -> None:
        if self.ended:
            return  # RFC 2046 says to ignore whatever follows the last boundary.
        self._first_bytes += chunk[: SIGNATURE_BYTES - len(self._first_bytes)]
        self._framing += len(chunk)
        try:
            self._parser.write(chunk)
        except FormParserError as error:
            raise self._unreadable(str(error)) from None
        if self._framing > _MAX_FRAMING and not self.ended:
            if not self._parts:
                raise self._unreadable(_UNCLOSED)
            raise TooLarge(f"The form's boundaries and headers pass the limit of {_MAX_FRAMING:,} bytes")

    def finish(self) -> None:
        """Refuses a form that is cut short. Call it after the last chunk."""
        if not self.ended:
            raise self._unreadable(_UNCLOSED)

    def _unreadable(self, reason: str) -> Malformed:
        found = advice(self._first_bytes, "multipart") or f": {reason}"
        return Malformed(f"The body is not a whole multipart form{found}")

    def _end_header(self) -> None:
        if self._header.lower() == b"content-disposition":
            self._disposition = parse_options_header(bytes(self._value))[1]
        self._header.clear()
        self._value.clear()

    def _begin_content(self) -> None:
        self._parts += 1
        disposition, self._disposition = self._disposition, {}
        if not (name := disposition.get(b"name")):
            raise Malformed(f"Part {self._parts} of the form has no name in a Content-Disposition header")
        self._write_part = self._open_part(name.decode(errors="replace"), disposition.get(b"filename", b""))

    def _add_content(self, data: bytes, start: int, end: int) -> None:
        self._framing -= end - start
        self._write_part(data, start, end)


def duplicate_part(name: str) -> Invalid:
    return Invalid.at(name[:200], "duplicate_part", f"The form has two parts named {quoted(name)}")


def read(buffer: np.ndarray, content_type: str) -> dict[str, np.ndarray]:
    """Returns each part's content by its field name, as a view of `buffer`."""
    spans: dict[str, _Span] = {}
    chunk, offset = b"", 0

    def extend(span: _Span, data: bytes, start: int, end: int) -> None:
        if span.start is None and data is chunk:
            span.start = offset + start - span.size
        elif span.start is None:
            span.held += data[start:end]
        span.size += end - start

    def open_part(name: str, _: bytes) -> PartWriter:
        if len(spans) >= MAX_TENSORS:
            raise TooLarge(f"The form has more parts than the limit of {MAX_TENSORS:,}")
        if name in spans:
            raise duplicate_part(name)
        return partial(extend, spans.setdefault(name, _Span()))

    parser = FormParser(content_type, open_part)
    while offset < buffer.size and not parser.ended:
        chunk = buffer[offset : offset + _CHUNK].tobytes()
        parser.write(chunk)
        offset += _CHUNK
    parser.finish()
    return {name: span.of(buffer) for name, span in spans.items()}


@dataclass
class _Span:
    """The position and size of a part's content in the body."""

    start: int | None = None
    size: int = 0
    held: bytes = b""
    """Content that arrived while `start` was unknown.

    When content begins like a boundary, the parser passes it on from its own copy of the boundary, and that does not
    show where it is in the body.
    """

    def of(self, buffer: np.ndarray) -> np.ndarray:
        if self.start is None:
            return np.frombuffer(bytearray(self.held), np.uint8)
        return buffer[self.start : self.start + self.size]


def read_file(part: np.ndarray, limits: TensorLimits, field: str, reserve: Reserve) -> np.ndarray:
    """Reads the tensor in one part. The part is an npy file, or a safetensors file with one tensor, which allows
    bfloat16.
    """
    if kind_of(part[:SIGNATURE_BYTES].tobytes()) != "safetensors":
        return npy.read(part, limits, field, reserve)
    try:
        tensors = list(safetensors.read(part, limits, reserve)[0].values())
    except (Malformed, Invalid) as error:
        code = error.problems[0].code if error.problems else "malformed_safetensors"
        raise type(error).at(field, code, f"{field}: {error.detail}") from None
    if len(tensors) != 1:
        message = f"{field} is a safetensors file of {len(tensors):,} tensors; send each in a part of its own"
        message += f', or choose one with {{"file": "{field}", "key": …}}'
        raise Invalid.at(field, "wrong_type", message)
    return tensors[0]

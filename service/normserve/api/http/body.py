"""Reads a request's body, within its size limit and the memory budget, and decompresses it."""

from collections.abc import AsyncIterator

import numpy as np
from zlib_ng import zlib_ng  # it decompresses a gzip bomb up to the limit in 0.2 s, where zlib takes 0.8 s

from normserve.api.http.request import ClientLeft, HttpRequest
from normserve.engine.admission import ADMITTED_FROM
from normserve.engine.context import Context
from normserve.errors import Malformed, TooLarge, UnsupportedMedia, quoted
from normserve.runtime.memory import mebibytes

_ENCODINGS = ("identity", "gzip", "x-gzip", "deflate")
_ALIGNMENT = 64
_GZIP_OR_ZLIB = 32 + zlib_ng.MAX_WBITS
_DEFLATED_PIECE = 2**14
"""The compressed bytes to decompress at a time.

The size is small because zlib copies the rest of its input each time that a gzip member ends.
"""
_INFLATED_PIECE = 2**18


def _check_size(nbytes: int, limit: int, advice: str) -> None:
    if nbytes > limit:
        raise TooLarge(f"The body has {nbytes:,} bytes or more, past the limit of {mebibytes(limit)}{advice}")


async def stream_body(request: HttpRequest, limit: int, advice: str = "") -> AsyncIterator[bytes]:
    """Yield the body's pieces as they arrive, without reserving memory for them.

    A body of more than `limit` bytes is refused, and `advice` is added to the end of that message.
    """
    _check_size(request.length or 0, limit, advice)
    received = 0
    while chunk := await request.channel.read():
        received += len(chunk)
        _check_size(received, limit, advice)
        yield chunk


async def read_body(request: HttpRequest, limit: int, advice: str = "", *, align_at: int = 0) -> np.ndarray:
    """Return the whole body, decompressed, as a writable uint8 array.

    The byte at offset `align_at` is aligned to 64 bytes, so that a tensor that starts there can be used in place.
    `limit` and `advice` are as in `stream_body`.
    """
    if request.body is not None:
        return request.body
    engine, context, length = request.engine, request.context, request.length
    encoding = request.headers.get("content-encoding", "").lower() or "identity"
    if encoding not in _ENCODINGS:
        raise UnsupportedMedia(f"Content-Encoding {quoted(encoding)} is not served; use gzip, deflate or none")
    padding = -align_at % _ALIGNMENT
    if length is None:
        buffer = bytearray(padding)
        async for chunk in stream_body(request, limit, advice):
            context.reserve(len(chunk))
            buffer += chunk
        body = np.frombuffer(buffer, np.uint8)[padding:]
    else:
        _check_size(length, limit, advice)
        kind = None
        if length >= ADMITTED_FROM:
            formats = request.media_type, request.headers.get("accept"), encoding
            kind = hash((request.scope["path"], request.scope["query_string"], limit, *formats))
            await engine.admission.admit(context, kind, length)
        context.reserve(length, leased=True)
        body = engine.memory.lease(length + padding)[padding:]
        await request.channel.read_into(body.data)
        request.admitted_as = kind
        if request.keeps_body and encoding == "identity":
            request.body = body
    if encoding == "identity":
        return body
    try:
        threads = engine.threads
        return await threads.run_on(threads.bulk, context, lambda: _inflate(context, body, limit, padding), body.size)
    except zlib_ng.error as error:  # type: ignore[misc]  # its stub declares an instance
        raise Malformed(f"The body is not valid {encoding}, which its Content-Encoding says it is: {error}") from None


def _inflate(context: Context, body: np.ndarray, limit: int, padding: int) -> np.ndarray:
    """Decompress in small pieces, and check the limit and reserve memory before keeping each one."""
    inflater, buffer = zlib_ng.decompressobj(_GZIP_OR_ZLIB), bytearray(padding)
    for start in range(0, len(body), _DEFLATED_PIECE):
        pending: bytes | memoryview = body.data[start : start + _DEFLATED_PIECE]
        while pending:
            if context.ended:
                raise ClientLeft
            if inflater.eof:  # a gzip file may hold several members, one after the other (RFC 1952)
                inflater = zlib_ng.decompressobj(_GZIP_OR_ZLIB)
            piece = inflater.decompress(pending, _INFLATED_PIECE)
            _check_size(len(buffer) + len(piece) - padding, limit, " once it is inflated")
            context.reserve(len(piece))
            buffer += piece
            pending = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
    if not inflater.eof:
        raise Malformed("The compressed body is cut short, or has bytes after its end")
    return np.frombuffer(buffer, np.uint8)[padding:]

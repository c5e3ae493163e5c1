"""Builds replies, including error replies. A tensor is sent straight from its buffer, without a copy."""

from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

import numpy as np
import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from normserve import messages
from normserve.api.http.media_types import JSON, PROBLEM
from normserve.api.http.request import WHOLE_BODY
from normserve.errors import Busy, NormserveError, Unauthorized, Unavailable

EncodedHeaders = list[tuple[bytes, bytes]]
_JOINED_BYTES = 2**14
"""The pieces of a body up to this size are copied together, which is quicker than sending each."""


class Reply(Response):
    """A response whose body is a sequence of pieces. It can be sent only once, since sending releases the pieces."""

    def __init__(
        self,
        pieces: Sequence[bytes | np.ndarray],
        media_type: str | None,
        status: int = 200,
        headers: Mapping[str, str] | None = None,
        encoded: Sequence[tuple[bytes, bytes]] = (),
    ) -> None:
        """Each piece is bytes or a flat uint8 array. `media_type` is None for a reply that has no body.

        `encoded` holds more headers, already as ASGI's pairs of bytes. Runs use it, because encoding their headers each
        time would slow down a small run.
        """
        self.status_code, self.background = status, None
        self.pieces: Sequence[Any] = pieces
        self._length = sum(map(len, pieces))
        self.raw_headers = [*encoded, *encode_headers(headers)] if headers else [*encoded]
        if media_type:
            self.raw_headers += (b"content-type", media_type.encode()), (b"content-length", b"%d" % self._length)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = {"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers}
        if self._length <= _JOINED_BYTES:
            start[WHOLE_BODY], self.pieces = b"".join(self.pieces), ()
            await send(start)
            return
        pieces, self.pieces = [piece.data if isinstance(piece, np.ndarray) else piece for piece in self.pieces], ()
        await send(start)
        for piece in pieces[:-1]:
            await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body", "body": pieces[-1]})


def encode_headers(headers: Mapping[str, str]) -> EncodedHeaders:
    return [(name.encode(), value.encode()) for name, value in headers.items()]


def attachment(file_name: str) -> dict[str, str]:
    """The header that makes a browser save the reply as a file. `file_name` must not come from a request."""
    return {"content-disposition": f'attachment; filename="{file_name}"'}


def json_reply(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Reply:
    return Reply([orjson.dumps(content)], JSON, status, headers)


def error_body(error: NormserveError, path: str, status: int | None = None) -> tuple[str, bytes]:
    """The media type and body of an error reply.

    The format is RFC 9457 problem details, except under /v2, whose clients expect `{"error": text}`.
    """
    status = status or error.status
    if path == "/v2" or path.startswith("/v2/"):
        texts = [problem.message for problem in error.problems]
        return JSON, orjson.dumps(
            messages.ProtocolError(error="; ".join(texts[:10]) if len(texts) > 1 else error.detail)
        )
    body = messages.Error(type="about:blank", title=HTTPStatus(status).phrase, status=status, detail=error.detail)
    if error.problems:
        body["problems"] = error.problems
    return PROBLEM, orjson.dumps(body)


def error_reply(
    error: NormserveError, path: str, status: int | None = None, headers: Mapping[str, str] | None = None
) -> Reply:
    media_type, body = error_body(error, path, status)
    if isinstance(error, Busy | Unavailable):
        headers = {"retry-after": "1"}
    elif isinstance(error, Unauthorized):
        headers = {"www-authenticate": "Bearer"}
    return Reply([body], media_type, status or error.status, headers)

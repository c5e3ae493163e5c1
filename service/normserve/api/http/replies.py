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
from normserve.errors import Busy, NormserveError, Unauthorized, Unavailable


class Reply(Response):
    """A response whose body is a sequence of pieces. It can be sent only once, since sending releases the pieces."""

    def __init__(
        self,
        pieces: Sequence[bytes | np.ndarray],
        media_type: str | None,
        status: int = 200,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        """Each piece is bytes or a flat uint8 array. `media_type` is None for a reply that has no body."""
        self.status_code, self.background = status, None
        self._pieces: list[Any] = [piece.data if isinstance(piece, np.ndarray) else piece for piece in pieces]
        self.raw_headers = [(name.encode(), value.encode()) for name, value in (headers or {}).items()]
        if media_type:
            length = b"%d" % sum(map(len, self._pieces))
            self.raw_headers += [(b"content-type", media_type.encode()), (b"content-length", length)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        (*pieces, last), self._pieces = self._pieces or [b""], []
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        for piece in pieces:
            await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body", "body": last})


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

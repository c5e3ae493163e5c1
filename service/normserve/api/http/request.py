"""The request object that handlers receive, and the interface through which it reads from a server."""

from collections.abc import Collection, Hashable
from typing import Protocol
from urllib.parse import parse_qsl

import numpy as np
from starlette.types import Scope

from normserve.api.service import Service
from normserve.engine.lifecycle import RunOptions
from normserve.errors import Invalid, NormserveError, quoted
from normserve.runtime.devices.execution import Job
from normserve.suggestions import suggestion

EXTENSION = "normserve"
"""The name of the ASGI extension through which our own server passes its connection as the `RequestChannel`."""
WHOLE_BODY = "normserve.body"
"""A key that extends ASGI's `http.response.start` message with the whole body, so that one message is a whole reply.

Both kinds of `RequestChannel` understand it, and no other server ever sees it.
"""


class ClientLeft(NormserveError):
    """The client closed the connection. No reply is sent, and the log shows nginx's status 499."""

    status = 499

    def __init__(self, detail: str = "The client left") -> None:
        super().__init__(detail)


class RequestChannel(Protocol):
    """What the application needs beyond ASGI: a way to read a body without copying it, and an enforced deadline.

    `Connection` implements this for our own server, and `AsgiChannel` for any other.
    """

    headers: dict[str, str]
    """The headers by their lower-case names. The values of a repeated header are joined by commas."""
    length: int | None
    """The length of the body, or None if the body is chunked."""
    began: float
    """When the request's first byte arrived, by `time.monotonic`."""
    seconds: float
    """The time limit, counted from `began`. When it passes, the channel cancels the request's task."""
    stopped: NormserveError | None
    """The error that ended the request, if its head is malformed or the channel has cancelled its task."""

    async def read(self) -> bytes:
        """Return the next piece of the body, or b"" at its end."""

    async def read_into(self, target: memoryview) -> None:
        """Fill `target` with the whole body, whose length must be known."""


class HttpRequest:
    route = "other"
    """The path template of the matched route, for the metrics."""
    device: str | None = None
    """The device that ran the request, for the log."""
    admitted_as: Hashable = None
    """The key under which `Admission` records this request's memory use. It is set once a large body has arrived."""

    keeps_body = False
    """Whether to save `body` and `finished_run`.

    `api/repeats.py` sets this, and then reads those two and `random_id` to learn how to repeat a run.
    """
    body: np.ndarray | None = None
    """The body, once it has been read, unless it was chunked or compressed."""
    finished_run: tuple[Job, RunOptions, dict[str, np.ndarray]] | None = None
    """The job, its options and its outputs."""
    random_id = b""
    """The id that the server made up for the body of its reply, if any."""

    def __init__(self, service: Service, scope: Scope, channel: RequestChannel) -> None:
        self.service, self.engine, self.scope, self.channel = service, service.engine, scope, channel
        self.headers, self.length = channel.headers, channel.length
        self.context = service.engine.context(channel.began)

    def extend_deadline(self, seconds: float) -> None:
        """Change the time limit to `seconds`, counted from the request's first byte."""
        self.channel.seconds = self.context.seconds = seconds

    def parameter(self, name: str) -> str:
        """The value of a path parameter, such as `id` in /v1/plans/{id}."""
        return self.scope["path_params"][name]

    def query(self, *known: str, strict: bool = True) -> dict[str, str]:
        """The query parameters. If `strict`, a name that is not in `known` is an error.

        Ignoring a typo such as `?devise=` would silently run the job on another device.
        """
        if not (text := self.scope["query_string"]):
            return {}
        query = dict(parse_qsl(text.decode("latin-1"), keep_blank_values=True))
        if strict:
            _refuse_unknown(query, known)
        return query

    @property
    def media_type(self) -> str:
        return self.headers.get("content-type", "").partition(";")[0].strip().lower()


def _refuse_unknown(query: dict[str, str], known: Collection[str]) -> None:
    for name in query:
        if name not in known:
            hint = suggestion(name, known) or f"; this route takes {' and '.join(known) or 'none'}"
            raise Invalid.at(name[:128], "unknown_field", f"{quoted(name)} is not a known query parameter{hint}")


def join_headers(lines: list[tuple[bytes, bytes]]) -> dict[str, str]:
    headers: dict[str, str] = {}
    for name, value in lines:
        key, text = name.decode("latin-1"), value.decode("latin-1")
        headers[key] = f"{headers[key]}, {text}" if key in headers else text
    return headers

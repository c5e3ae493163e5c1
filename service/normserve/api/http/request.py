"""One HTTP request, as its handler sees it."""

from collections.abc import Collection, Hashable
from typing import Protocol
from urllib.parse import parse_qsl

from starlette.types import Scope

from normserve.api.service import Service
from normserve.errors import Invalid, NormserveError, quoted
from normserve.suggestions import suggestion

EXTENSION = "normserve"
"""The ASGI extension under which our own server passes its connection as the `Channel`."""


class ClientLeft(NormserveError):
    status = 499

    def __init__(self, detail: str = "The client left") -> None:
        super().__init__(detail)


class Channel(Protocol):
    """What the app needs of a server beyond ASGI: a body read with no copy, and a deadline that is enforced."""

    headers: dict[str, str]
    """By lower-case name, with repeated ones joined by commas."""
    length: int | None
    """The length of the body, unless it is chunked."""
    began: float
    seconds: float
    """The deadline, counted from `began`. When it passes, the request's task is cancelled."""
    stopped: NormserveError | None
    """Why the request cannot go on: its head is malformed, or the channel has cancelled its task."""

    async def read(self) -> bytes:
        """The next piece of the body, which is empty at the body's end."""

    async def read_into(self, target: memoryview) -> None:
        """The whole of a body whose length is known."""


class HttpRequest:
    def __init__(self, service: Service, scope: Scope, channel: Channel) -> None:
        self.service, self.engine, self.scope, self.channel = service, service.engine, scope, channel
        self.headers, self.length = channel.headers, channel.length
        self.context = service.engine.context(channel.began)
        self.route = "other"
        """The template of its route, for the metrics."""
        self.device: str | None = None
        """Where it ran, for the log."""
        self.admitted_as: Hashable = None
        """Its kind in `Admission`, set once a large body has arrived."""

    def extend_deadline(self, seconds: float) -> None:
        """`seconds` counts from the request's first byte."""
        self.channel.seconds = self.context.seconds = seconds

    def parameter(self, name: str) -> str:
        """A variable part of the path."""
        return self.scope["path_params"][name]

    def query(self, *known: str, strict: bool = True) -> dict[str, str]:
        """An unknown name is refused: ignoring `?devise=` would run the job on another device in silence."""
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

"""Parses a request's head, which is its request line and headers, with httptools."""

from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

import httptools

from normserve.api.http.request import join_headers
from normserve.errors import Malformed, TooLarge

_ASGI = {"version": "3.0", "spec_version": "2.4"}


@dataclass
class Head:
    """A parsed head. Do not modify it, because a connection reuses it for identical requests."""

    method: str
    raw_path: bytes
    lines: list[tuple[bytes, bytes]]
    """The headers as ASGI wants them: a pair of bytes for each line, with the name in lower case."""
    headers: dict[str, str] = field(default_factory=dict)
    query: bytes = b""
    length: int | None = 0
    """The length of the body, or None if the body is chunked."""
    keep_alive: bool = False
    awaits_continue: bool = False
    """Whether the client waits for a 100 Continue before it sends the body."""
    text: bytes = b""
    """The bytes that the head was parsed from."""

    def __post_init__(self) -> None:
        self.scope: dict[str, Any] = {
            "type": "http",
            "asgi": _ASGI,
            "http_version": "1.1",
            "scheme": "http",
            "method": self.method,
            "root_path": "",
            "path": unquote(self.raw_path.decode(errors="replace")),
            "raw_path": self.raw_path,
            "query_string": self.query,
            "headers": self.lines,
        }
        """The ASGI scope, of which each request gets a copy."""


def _not_http(error: httptools.HttpParserError) -> Malformed:
    return Malformed(f"The request is not valid HTTP/1.1: {str(error)[:100]}")


class _Callbacks:
    """Collects what httptools finds in a head."""

    def __init__(self) -> None:
        self.url, self.complete = b"", False
        self.lines: list[tuple[bytes, bytes]] = []

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self.lines.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        self.complete = True


class HeadParser:
    """Parses one head, and refuses it if it has more than `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self._limit, self._text = limit, bytearray()
        self._found = _Callbacks()
        self._parser = httptools.HttpRequestParser(self._found)
        self._method, self._headers = "-", dict[str, str]()

    @property
    def complete(self) -> bool:
        return self._found.complete

    def feed(self, piece: bytearray) -> None:
        self._text += piece
        try:
            self._parser.feed_data(piece)
        except httptools.HttpParserUpgrade:
            pass  # a server may ignore an offer to upgrade
        except httptools.HttpParserError as error:
            raise _not_http(error) from None
        if len(self._text) > self._limit:
            raise TooLarge(f"The request's line and headers pass the limit of {self._limit:,} bytes")

    def head(self) -> Head:
        """Validate and return the head. Call this once `complete` is true."""
        lines = self._found.lines
        self._method = self._parser.get_method().decode()
        self._headers = headers = join_headers(lines)
        if (coding := headers.get("transfer-encoding")) is None:
            length = int(headers.get("content-length", "").lstrip("0") or 0)
        elif coding.lower() == "chunked" and "content-length" not in headers:
            length = None
        else:
            raise Malformed(
                "Transfer-Encoding must be chunked, with no Content-Length; to compress, use Content-Encoding"
            )
        is_http_11 = self._parser.get_http_version() == "1.1"
        if (hosts := [name for name, _ in lines].count(b"host")) > 1 or (is_http_11 and not hosts):
            raise Malformed(f"A request must have one Host header, and this has {hosts}")
        try:
            url = httptools.parse_url(self._found.url)
        except httptools.HttpParserError as error:
            raise _not_http(error) from None
        keep_alive = is_http_11 and "close" not in headers.get("connection", "").lower()
        awaits_continue = is_http_11 and length != 0 and headers.get("expect", "").lower() == "100-continue"
        path, query = url.path or b"/", url.query or b""
        return Head(self._method, path, lines, headers, query, length, keep_alive, awaits_continue, bytes(self._text))

    def refused_head(self) -> Head:
        """The part of an invalid head that could be parsed, for the error reply and the log."""
        return Head(self._method, self._found.url.partition(b"?")[0], self._found.lines, self._headers)

"""Sends HTTP/1.1 requests over a pool of sockets, and parses the replies with httptools.

A general HTTP library takes longer for a small request than the server does, and copies a large body several times.
Here the operating system reads a large tensor from the caller's array, and writes the reply into the result's.

Threads, Ctrl-C and forks need no lock. A connection is either in the pool's list or owned by one `Exchange`, and it
goes back to the list only after its reply has been read to the end.
"""

import os
import selectors
import socket
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple, Self

import httptools
import numpy as np

from normserve.client._bodies import Body
from normserve.client._route import Route
from normserve.errors import DeadlinePassed, NormserveError, Unavailable, quoted

_MAX_IDLE_CONNECTIONS = 64
_MAX_IDLE_SECONDS = 5
"""An older connection is not reused, because a server may be about to close it, or a firewall may have dropped it."""
_RECEIVE_BYTES = 2**16
_SEND_BYTES = 2**22
"""TLS inside TLS encrypts all that it is given before it sends any, so one call gets no more than this."""
_MAX_HEAD_BYTES = 2**17
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
# `poll` has no limit on a descriptor's number, and no state in the kernel that a forked child would share.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class HttpCall(NamedTuple):
    """A request, which can be sent any number of times."""

    method: str
    path: str
    """The path, with its query."""
    body: Body | None
    accept: str
    timeout: float | None
    """The limit on each wait to connect, send or receive, in seconds."""


class _Connection:
    def __init__(self, opened: socket.socket) -> None:
        self.socket, self.idle_since = opened, 0.0
        self._process, self._selector = os.getpid(), _Selector()
        self._selector.register(opened, selectors.EVENT_READ)

    def is_reusable(self) -> bool:
        """An idle socket has something to read only if the server has closed it. A forked child makes its own."""
        is_recent = time.monotonic() - self.idle_since < _MAX_IDLE_SECONDS
        return is_recent and self._process == os.getpid() and not self._selector.select(0)


class ConnectionPool:
    def __init__(self, route: Route) -> None:
        self.route, self._closed = route, False
        self._idle: list[_Connection] = []

    def close(self) -> None:
        self._closed = True
        with suppress(IndexError):
            while True:
                self._idle.pop().socket.close()

    def take(self, timeout: float | None) -> _Connection:
        if self._closed:
            raise Unavailable("This client is closed")
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                connection = _Connection(self.route.connect(timeout))
                break
            if connection.is_reusable():
                break
            connection.socket.close()  # In a forked child this closes only the child's copy, and sends nothing.
        if connection.socket.gettimeout() != timeout:
            connection.socket.settimeout(timeout)
        return connection

    def give_back(self, connection: _Connection) -> None:
        if len(self._idle) >= _MAX_IDLE_CONNECTIONS:
            connection.socket.close()
            return
        connection.idle_since = time.monotonic()
        self._idle.append(connection)
        if self._closed:  # Another thread closed the pool during the request.
            self.close()


class Exchange:
    """One request and its reply. Making it sends the request and reads the reply's head; close it when done.

    The methods whose names begin with `on_` are called by the parser.
    """

    def __init__(self, pool: ConnectionPool, call: HttpCall) -> None:
        self.status, self.reason = 0, ""
        self.headers: dict[str, str] = {}
        """The reply's headers by their lower-case names. The values of a repeated header are joined by commas."""
        self._pool, self._call = pool, call
        self._complete = self._keep_alive = False
        self._pieces: list[bytes] = []
        """The parts of the body that have been parsed, and not yet handed on."""
        self.on_body = self._pieces.append
        self._parser = httptools.HttpResponseParser(self)
        try:
            self._connection = pool.take(call.timeout)
        except OSError as error:
            raise self._failure(error) from error
        try:
            sent_whole, received = self._send(), 0
            while not self.status:
                if (received := received + self._parse_more()) > _MAX_HEAD_BYTES and not self.status:
                    raise self._failure(f"the reply's headers pass the limit of {_MAX_HEAD_BYTES:,} bytes")
            self._keep_alive &= sent_whole
        except BaseException:
            self._connection.socket.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        del self._parser  # The parser refers back to this object.
        if self._complete and self._keep_alive:
            self._pool.give_back(self._connection)
        else:
            self._connection.socket.close()

    def _failure(self, cause: Exception | str) -> NormserveError:
        request = f"{self._call.method} {self._pool.route.url}{self._call.path}"
        if isinstance(cause, TimeoutError):
            return DeadlinePassed(f"{request} passed the client's timeout")
        return Unavailable(f"{request} failed: {cause}")

    def _send(self) -> bool:
        """Send the request, and return whether the server took all of it."""
        (method, path, body, accept, _), route, send = self._call, self._pool.route, self._connection.socket.send
        head = f"{method} {route.prefix}{path} HTTP/1.1\r\n{route.headers}accept: {accept}\r\n"
        if body:
            head += f"content-type: {body.media_type}\r\ncontent-length: {body.length}\r\n"
        start = f"{head}\r\n".encode()
        for piece in body.pieces(start) if body else [start]:
            rest = memoryview(piece)
            try:
                while rest:  # `sendall` would apply the timeout to the whole piece, and not to each wait.
                    rest = rest[send(rest[:_SEND_BYTES]) :]
            except TimeoutError as error:
                raise self._failure(error) from error
            except OSError:
                return False  # A server that refuses a request may answer and close without reading it all.
        return True

    def _parse_more(self) -> int:
        """Receive and parse some bytes, and return their count."""
        try:
            if data := self._connection.socket.recv(_RECEIVE_BYTES):
                self._parser.feed_data(data)
                return len(data)
        except OSError as error:
            raise self._failure(error) from error
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            if isinstance(error, httptools.HttpParserCallbackError) and error.__context__:
                raise error.__context__ from None  # httptools wraps even a KeyboardInterrupt.
            raise self._failure(f"the reply is not valid HTTP/1.1: {error}") from error
        if not self.status or "content-length" in self.headers or "transfer-encoding" in self.headers:
            raise self._cut_short()
        self._complete = True  # A body of no stated length ends with the connection.
        return 0

    def _cut_short(self) -> NormserveError:
        return self._failure(f"the server closed the connection {'during its' if self.status else 'without a'} reply")

    def on_status(self, reason: bytes) -> None:
        self.reason += reason.decode("latin-1")

    def on_header(self, name: bytes, value: bytes) -> None:
        key, text, headers = name.decode("latin-1").lower(), value.decode("latin-1").rstrip(), self.headers
        headers[key] = f"{headers[key]}, {text}" if key in headers else text

    def on_headers_complete(self) -> None:
        if self.status:
            raise self._failure("the server sent a second reply")
        if (status := self._parser.get_status_code()) >= 200:
            self.status, self._keep_alive = status, self._parser.should_keep_alive()
        else:  # An interim reply, such as 100 Continue, comes before the real one.
            self.reason, self.headers = "", {}

    def on_message_complete(self) -> None:
        self._complete = bool(self.status)

    def _raw_pieces(self) -> Iterator[bytes]:
        while True:
            yield from self._pieces
            self._pieces.clear()
            if self._complete:
                return
            self._parse_more()

    def pieces(self) -> Iterator[bytes]:
        """Yield the body as it arrives. It is decompressed if a proxy has compressed it."""
        if (encoding := self.headers.get("content-encoding", "").lower()) in ("", "identity") or self.status == 204:
            yield from self._raw_pieces()
            return
        inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
        try:
            yield from map(inflater.decompress, self._raw_pieces())
        except zlib.error as error:
            raise self._failure(f"the reply's Content-Encoding {quoted(encoding)} cannot be read: {error}") from error
        if not inflater.eof:
            raise self._cut_short()

    def read(self) -> np.ndarray:
        """Return the whole body as a writable uint8 array."""
        if "content-encoding" in self.headers or not (self._complete or "content-length" in self.headers):
            collected = bytearray()
            for piece in self.pieces():
                collected += piece
            return np.frombuffer(collected, np.uint8)
        start = bytearray().join(self._pieces)
        if self._complete:
            return np.frombuffer(start, np.uint8)
        # Receive the rest straight into the array, because the parser would copy it.
        body = np.empty(int(self.headers["content-length"]), np.uint8)
        body.data[: len(start)] = start
        rest = body.data[len(start) :]
        try:
            while rest:
                if not (count := self._connection.socket.recv_into(rest)):
                    raise self._cut_short()
                rest = rest[count:]
        except OSError as error:
            raise self._failure(error) from error
        self._complete = True
        return body

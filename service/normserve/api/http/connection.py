"""Our own HTTP/1.1 protocol for uvicorn's server. It parses with httptools, and serves one request at a time.

uvicorn's protocol does not limit the size of a request's head (its request line and headers), the time that a client
may take, or the amount that a client pipelines. It also copies a body three times, and loses the body of a request that
has an Upgrade header.
"""

import asyncio
import socket
import time
from typing import Any

import httptools
from starlette.types import Message
from uvicorn import Config
from uvicorn.protocols.http.httptools_impl import STATUS_LINE
from uvicorn.server import ServerState

from normserve.api.http.head import Head, HeadParser
from normserve.api.http.request import EXTENSION, WHOLE_BODY, ClientLeft
from normserve.api.http.stream import Stream
from normserve.api.settings import Settings
from normserve.engine.context import deadline_passed
from normserve.errors import Malformed, NormserveError, Stalled, TooLarge

_LINGER_SECONDS = 5
_LINGER_BYTES = 2**30
"""After a last reply, the rest of the request is read and discarded up to these limits; see `_linger`."""
_FLUSH_BYTES = 2**16
_PIECES_BETWEEN_YIELDS = 256
_MAX_CACHED_HEAD_BYTES = 1024
_REPLY_START = b"HTTP/1.1 "


class _ChunkCallbacks:
    """Collects the data of a chunked body from httptools. Trailers are dropped."""

    def __init__(self) -> None:
        self.data, self.complete = bytearray(), False
        self.pieces = 0
        self.on_body = self.data.extend

    def on_message_complete(self) -> None:
        self.complete = True


class Connection(Stream):
    """One client's connection. It also serves as the `RequestChannel` of its current request.

    The attributes below belong to that request, and `RequestChannel` describes them.
    """

    headers: dict[str, str]
    length: int | None
    began: float
    seconds: float
    stopped: NormserveError | None = None

    def __init__(
        self, settings: Settings, config: Config, server_state: ServerState, app_state: Any, _loop: Any = None
    ) -> None:
        super().__init__(_loop or asyncio.get_running_loop())
        self._settings, self._app, self._server = settings, config.loaded_app, server_state
        self._tick_seconds = min(1, settings.stall_seconds, settings.request_seconds) / 4
        self._expires = time.monotonic() + settings.stall_seconds
        """The time at which to stop waiting for the next request, or for the rest of a request's head."""
        self._last_progress, self._stalled_seconds = (0, 0), 0.0
        self._idle = True
        """Whether the connection is between requests."""
        self._ticking = True
        """Whether the timer fires at every tick.

        On an idle connection it fires only at `_expires`, to save CPU time.
        """
        self.serving = self._replying = self._replied = self._keep_alive = self._omit_body = False
        self._awaits_continue = False
        """Whether the client waits for a 100 Continue before it sends the body."""
        self._start_sent = False
        """Whether `_probe_client` has already sent the first bytes of the next reply."""
        self._unread = 0
        """How many bytes of the body are yet to be read. For a chunked body it is 1 until the body ends."""
        self._chunks: tuple[_ChunkCallbacks, httptools.HttpRequestParser] | None = None
        self._unsent: list[bytes | memoryview] = []
        self._last_head: Head | None = None
        """The previous request's head, which is reused if the next request has the same bytes.

        A client that runs one plan on one shape sends the same head each time. Without this cache, a request of 4 KB
        takes 1.27 times the CPU time.
        """

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._task = self.loop.create_task(self._serve())
        self._timer = self.loop.call_later(self._tick_seconds, self._check_timeouts)
        self._server.connections.add(self)  # type: ignore[arg-type]
        self._server.tasks.add(self._task)
        self._task.add_done_callback(self._server.tasks.discard)

    def connection_lost(self, exc: Exception | None) -> None:
        if not (self.waiting or self._replying):
            self.stop(ClientLeft())
        super().connection_lost(exc)
        self._timer.cancel()
        self._server.connections.discard(self)

    def shutdown(self) -> None:
        """Called by uvicorn as it exits. Close the connection now if it is idle, and otherwise after the reply."""
        self._keep_alive = False
        if not self.serving:
            self.transport.abort()

    def stop(self, reason: NormserveError) -> None:
        """Cancel the current request. The gateway then answers it with `reason`, unless the reply has begun."""
        if self.serving and not self.stopped:
            self.stopped = reason
            self._task.cancel()

    def _check_timeouts(self) -> None:
        """Enforce the limits on stalls, idle time and a request's duration. A timer calls this at each tick."""
        now, progress = time.monotonic(), (self.progress, self.transport.get_write_buffer_size())
        self._ticking = not self._idle or self._expires - now <= self._tick_seconds
        self._timer = self.loop.call_later(
            self._tick_seconds if self._ticking else self._expires - now, self._check_timeouts
        )
        # A stall is counted in ticks and not by the clock, so that a blocked event loop is not blamed on the client.
        is_stalled, self._last_progress = self.waiting and progress == self._last_progress, progress
        self._stalled_seconds = self._stalled_seconds + self._tick_seconds if is_stalled else 0
        if self._stalled_seconds >= self._settings.stall_seconds if self.serving else now >= self._expires:
            self.wake(False)
        elif self.serving and now >= self.began + self.seconds:
            self.stop(deadline_passed(self.seconds))
        elif self.serving and self.ended and not self._replying:
            self._probe_client()

    def _probe_client(self) -> None:
        """Find out whether a client that has stopped sending has left, or has only half-closed and awaits its reply.

        TCP shows the difference only after a write, so the bytes that every reply starts with are sent early. A client
        that has left answers them with a reset, which the next call sees.
        """
        if self.transport.is_closing():
            self.stop(ClientLeft())
        elif not self._start_sent:
            self._start_sent = True
            self.transport.write(_REPLY_START)
        elif self.transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self.transport.abort()

    def _unsent_part(self, head: bytes) -> bytes:
        """A reply's head, without the bytes that `_probe_client` has already sent."""
        sent, self._start_sent = self._start_sent, False
        return head.removeprefix(_REPLY_START) if sent else head

    async def _serve(self) -> None:
        try:
            while not self.transport.is_closing() and (self.buffer or await self.receive_more()):
                if self.buffer == b"\r\n":  # some clients send an extra line break after a body
                    self.buffer.clear()
                    continue
                self._idle = False
                if not self._ticking:
                    self._timer.cancel()
                    self._ticking, self._timer = True, self.loop.call_later(self._tick_seconds, self._check_timeouts)
                await self._serve_request()
                if not self._replied:
                    return
                if not self._keep_alive:
                    await self._linger()
                    return
                self._idle, self._expires = True, time.monotonic() + self._settings.keep_alive_seconds
                if self.buffer:
                    await asyncio.sleep(0)  # pipelined requests take turns with other connections
        finally:
            self.transport.abort()

    async def _linger(self) -> None:
        """Read and discard what the client still sends, before the connection is closed.

        Closing a socket that has unread bytes resets the connection. A client that sends its whole request before it
        reads would then never see the reply.
        """
        self._expires, discarded = time.monotonic() + _LINGER_SECONDS, 0
        if not self.transport.is_closing():
            self.transport.write_eof()
        while discarded < _LINGER_BYTES and time.monotonic() < self._expires and (count := await self.discard()):
            discarded += count

    async def _serve_request(self) -> None:
        self.began, self.seconds = time.monotonic(), self._settings.request_seconds
        self.stopped, self._chunks, self._replying, self._replied = None, None, False, False
        if (head := self._last_head) and self.buffer.startswith(head.text):
            self.take(len(head.text))
        else:
            head = await self._read_head()
        self.headers, self.length, self._keep_alive = head.headers, head.length, head.keep_alive
        self._unread, self._awaits_continue = 1 if head.length is None else head.length, head.awaits_continue
        self._omit_body = head.method == "HEAD"
        scope = head.scope.copy()
        scope["extensions"] = {EXTENSION: self}
        self.serving = True
        try:
            await self._app(scope, self._receive, self._send)
        finally:
            self.serving, self._unsent = False, []

    async def _read_head(self) -> Head:
        """Read and parse a request's head. If it is invalid, set `stopped` and return the part that was parsed."""
        self._expires = self.began + min(self.seconds, self._settings.stall_seconds)
        parser, self._last_head = HeadParser(self._settings.max_header_bytes), None
        try:
            while not parser.complete:
                if not await self.parse(parser.feed):
                    if self.ended:
                        raise ClientLeft()
                    raise Stalled(f"The request's headers took more than {self._expires - self.began:g} s to arrive")
            head = parser.head()
        except NormserveError as error:
            self.stopped = error.with_traceback(None)
            return parser.refused_head()
        if len(head.text) <= _MAX_CACHED_HEAD_BYTES:
            self._last_head = head
        return head

    async def _send_continue(self) -> None:
        self._awaits_continue = False
        if not await self.write([self._unsent_part(b"HTTP/1.1 100 Continue\r\n\r\n")]):
            raise ClientLeft()

    def _incomplete_body_error(self) -> NormserveError:
        """The error for a body that stopped arriving. The connection cannot be reused after that."""
        self._keep_alive = False
        if self.transport.is_closing():
            return ClientLeft()
        if self.ended:
            return Malformed(f"The body ends before {'its Content-Length' if self.length else 'its last chunk'}")
        stall = self._settings.stall_seconds
        return Stalled(f"The upload stalled: nothing came for {stall:g} s. Is Content-Length right?")

    async def read_into(self, target: memoryview) -> None:
        """Fill `target` with the whole body, whose length must be known."""
        if self._awaits_continue:
            await self._send_continue()
        if len(target) <= len(self.buffer):
            target[:], self._unread = self.take(len(target)), 0
            return
        keep_alive, self._keep_alive = self._keep_alive, False  # a cancellation would leave the body half read
        if not await self.fill(target):
            raise self._incomplete_body_error()
        self._unread, self._keep_alive = 0, keep_alive

    async def read(self) -> bytes:
        """Return the next piece of the body, or b"" at its end."""
        if self._awaits_continue:
            await self._send_continue()
        if self.length is None:
            return await self._read_chunks()
        if self._unread and not (self.buffer or await self.receive_more(bulk=True)):
            raise self._incomplete_body_error()
        piece = bytes(self.take(self._unread))
        self._unread -= len(piece)
        return piece

    async def _read_chunks(self) -> bytes:
        if self._chunks is None:
            self._chunks = (chunks := _ChunkCallbacks()), httptools.HttpRequestParser(chunks)
            self._chunks[1].feed_data(b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n")
        (chunks, parser), size, limit = self._chunks, 0, self._settings.max_header_bytes
        while not (chunks.data or chunks.complete):
            chunks.pieces += 1
            if not chunks.pieces % _PIECES_BETWEEN_YIELDS:
                # Let other connections run: each empty line in the data ends a piece, and one buffer can hold 60,000 of
                # them.
                await asyncio.sleep(0)
            try:
                if not (count := await self.parse(parser.feed_data, bulk=True)):
                    raise self._incomplete_body_error()
            except httptools.HttpParserError as error:
                raise Malformed(f"The body is not in valid chunks: {error}") from None
            if (size := size + count) > limit and not chunks.data:
                raise TooLarge(f"A chunk's extensions or the trailers pass the limit of {limit:,} bytes")
        self._unread, piece = int(not chunks.complete), bytes(chunks.data)
        chunks.data.clear()
        return piece

    async def _receive(self) -> Message:
        return {"type": "http.request", "body": await self.read(), "more_body": self._unread > 0}

    def _start_reply(self, status: int, headers: list[tuple[bytes, bytes]]) -> bytes:
        """Decide whether the connection can stay open after this reply, and return the reply's head."""
        if self._unread and self.length and self._keep_alive and self._unread <= len(self.buffer):
            self._unread -= len(self.take(self._unread))
        names = dict(headers)
        delimited = b"content-length" in names or status in (204, 304)
        self._keep_alive &= delimited and not self._unread and b"connection" not in names
        headers = self._server.default_headers + headers
        if not self._keep_alive and b"connection" not in names:
            headers.append((b"connection", b"close"))
        text = b"\r\n".join(map(b": ".join, headers))
        if not text.count(b"\n") == text.count(b"\r") == len(headers) - 1:
            raise ValueError("A reply's header has a line break")
        return self._unsent_part(b"%b%b\r\n\r\n" % (STATUS_LINE[status], text))

    async def _send(self, message: Message) -> None:
        """ASGI's `send`. It collects small pieces, so that a reply leaves in as few writes as possible."""
        if message["type"] == "http.response.start":
            head, self._replying = self._start_reply(message["status"], message["headers"]), True
            if WHOLE_BODY not in message:
                self._unsent = [head]
                return
            pieces: list[bytes | memoryview] = [head if self._omit_body else head + message.pop(WHOLE_BODY)]
            last = True
        else:
            if not self._omit_body:
                self._unsent.append(message.get("body", b""))
            last = not message.get("more_body")
            if not last and sum(map(len, self._unsent)) < _FLUSH_BYTES:
                return
            pieces, self._unsent = self._unsent, []
        if not await self.write(pieces):
            raise ClientLeft() if self.transport.is_closing() else Stalled("The reply stalled")
        self._replied = last

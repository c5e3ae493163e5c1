"""Reads and writes a socket from one coroutine, without copying large data in either direction."""

import asyncio
from collections.abc import Awaitable, Callable, Generator, Sequence
from contextlib import closing
from typing import Any, ClassVar

_READ_AHEAD = 2**13
"""The most bytes that a connection buffers before a handler asks for them. They are outside the memory budget."""
_SCRATCH = memoryview(bytearray(2**18))
"""The receive buffer of all connections. Sharing is safe because each one copies its data out before the next reads."""
_BYTES_PER_ITERATION, _MIN_SLICE = 2**23, 2**18
"""Large transfers share 8 MiB in each iteration of the event loop, which limits how long a small request waits."""


class Stream(asyncio.BufferedProtocol):
    """An asyncio protocol with coroutines that read and write.

    A coroutine returns False or 0 if the client has gone, or if a timeout has ended its wait with `wake(False)`.
    """

    transport: asyncio.Transport
    _transfers: ClassVar[int] = 0
    """The number of large transfers that are in progress, on all connections."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.buffer = bytearray()
        """The bytes that have been received and not yet consumed."""
        self.progress = 0
        """A count of the reads and writes so far. If it stands still, the client has stalled."""
        self.ended = False
        """Whether the client has sent its last byte."""
        self._bulk = False
        self._target: memoryview | None = None
        """While `fill` waits, the part of its target that is yet to be received."""
        self._waiter: asyncio.Future[bool] | None = None
        self._awaiting_write = False

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        transport.set_write_buffer_limits(0)

    def get_buffer(self, sizehint: int) -> memoryview:
        # Reading is paused while the buffer is full, so there is always some room.
        return self._target or (_SCRATCH if self._bulk else _SCRATCH[: _READ_AHEAD - len(self.buffer)])

    def buffer_updated(self, nbytes: int) -> None:
        self.progress += 1
        if self._target:
            self._target = self._target[nbytes:] or None
            if self._target:
                return
        else:
            self.buffer += _SCRATCH[:nbytes]
            if len(self.buffer) >= _READ_AHEAD:
                self.transport.pause_reading()
        if not self._awaiting_write:
            self.wake(True)

    def eof_received(self) -> bool:
        self.ended = True
        if not self._awaiting_write:
            self.wake(False)
        return True  # keep our side open: the client may still read

    def connection_lost(self, exc: Exception | None) -> None:
        self.ended = True
        self.wake(False)

    def resume_writing(self) -> None:
        if self._awaiting_write:
            self.wake(True)

    @property
    def waiting(self) -> bool:
        """Whether we are waiting for the client to send or to read."""
        return self._waiter is not None and not self._waiter.done()

    def wake(self, success: bool) -> None:
        """End the current wait, if there is one, and make it return `success`."""
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(success)

    def _wait(self) -> "asyncio.Future[bool]":
        self._waiter = self.loop.create_future()
        return self._waiter

    async def receive_more(self, *, bulk: bool = False) -> bool:
        """Wait until more bytes have arrived. With `bulk`, one read may exceed the read-ahead limit."""
        if self.ended:
            return False
        self._bulk = bulk
        self.transport.resume_reading()
        try:
            return await self._wait()
        finally:
            self._bulk = False

    def take(self, nbytes: int) -> bytearray:
        """Remove up to `nbytes` from the start of `buffer`, and return them."""
        taken = self.buffer[:nbytes]
        del self.buffer[:nbytes]
        if len(self.buffer) < _READ_AHEAD and not self.ended:
            self.transport.resume_reading()  # a paused transport would not notice that the client has left
        return taken

    @staticmethod
    def _slices(data: memoryview) -> Generator[memoryview, None, None]:
        """Split a large transfer into slices, which get smaller when more transfers are in progress."""
        Stream._transfers += 1
        try:
            while data:
                size = max(_MIN_SLICE, _BYTES_PER_ITERATION // Stream._transfers)
                yield data[:size]
                data = data[size:]
        finally:
            Stream._transfers -= 1

    async def fill(self, target: memoryview) -> bool:
        """Fill `target`. The operating system copies the bytes that are not yet buffered straight into it."""
        if len(target) <= _MIN_SLICE:
            return await self._fill(target)
        with closing(self._slices(target)) as slices:
            for piece in slices:
                if not await self._fill(piece):
                    return False
        return True

    async def _fill(self, target: memoryview) -> bool:
        start = self.take(len(target))
        target[: len(start)] = start
        if len(start) == len(target):
            return True
        self._target = target[len(start) :]
        try:
            return await self.receive_more()
        finally:
            self._target = None

    async def discard(self) -> int:
        """Receive some bytes and drop them. Return their count, or 0 if no more will come."""
        self.buffer.clear()
        return len(_SCRATCH) if await self.fill(_SCRATCH) else 0

    async def parse(self, feed: Callable[[bytearray], None], *, bulk: bool = False) -> int:
        """Pass some bytes to a parser's `feed`. Return their count, or 0 if no more will come.

        Each call stops at the first empty line. A head and a chunked body both end with one, so the parser never
        consumes bytes that belong to the body or to the next request.
        """
        while True:
            buffer = self.buffer
            if (end := buffer.find(b"\n\r\n")) >= 0:
                end += 3
            else:
                end = len(buffer) - (2 if buffer.endswith(b"\n\r") else buffer.endswith(b"\n"))
            if end:
                feed(self.take(end))
                return end
            if not await self.receive_more(bulk=bulk):
                return 0

    def write(self, pieces: Sequence[bytes | memoryview]) -> Awaitable[bool]:
        """Send the pieces, and return once the operating system has accepted all of them.

        The request therefore keeps its memory reservation for as long as the reply's buffers are in use.
        """
        return self._write_in_slices(pieces) if pieces and len(pieces[-1]) > _MIN_SLICE else self._write(pieces)

    async def _write_in_slices(self, pieces: Sequence[bytes | memoryview]) -> bool:
        *first, last = pieces
        with closing(self._slices(memoryview(last))) as slices:
            for index, piece in enumerate(slices):
                if index:
                    await asyncio.sleep(0)
                if not await self._write([piece] if index else [*first, piece]):
                    return False
        return True

    async def _write(self, pieces: Sequence[bytes | memoryview]) -> bool:
        if self.transport.is_closing():
            return False
        self.progress += 1
        self.transport.writelines(pieces)
        if not self.transport.get_write_buffer_size():
            return True
        self._awaiting_write = True
        try:
            return await self._wait()
        finally:
            self._awaiting_write = False

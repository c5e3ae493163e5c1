"""A socket for one coroutine to read and write, with no copy of large data in either direction."""

import asyncio
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any, ClassVar

_READ_AHEAD = 2**13
"""The most that a connection holds before a handler asks for more. No budget counts it."""
_SCRATCH = memoryview(bytearray(2**18))
_BYTES_A_ROUND, _LEAST_SLICE = 2**23, 2**18
"""Large transfers share this many bytes in a round of the event loop, which bounds a small request's wait."""


class Stream(asyncio.BufferedProtocol):
    """Each wait gives False if it was given up, or the client is gone."""

    transport: asyncio.Transport
    _transfers: ClassVar[int] = 0

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.buffer = bytearray()
        self.progress = 0
        """A count of the reads and writes so far. If it stands still, the client has stalled."""
        self.ended = False
        """Whether the client has sent its last byte."""
        self._bulk = False
        self._target: memoryview | None = None
        self._waiter: asyncio.Future[bool] | None = None
        self._draining = False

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
        if not self._draining:
            self.wake(True)

    def eof_received(self) -> bool:
        self.ended = True
        if not self._draining:
            self.wake(False)
        return True  # keep our side open: the client may still read

    def connection_lost(self, exc: Exception | None) -> None:
        self.ended = True
        self.wake(False)

    def resume_writing(self) -> None:
        if self._draining:
            self.wake(True)

    @property
    def waiting(self) -> bool:
        """Whether we are waiting for the client to send or to read."""
        return self._waiter is not None and not self._waiter.done()

    def wake(self, success: bool) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(success)

    def _wait(self) -> "asyncio.Future[bool]":
        self._waiter = self.loop.create_future()
        return self._waiter

    async def more(self, *, bulk: bool = False) -> bool:
        """Wait until `buffer` has grown."""
        if self.ended:
            return False
        self._bulk = bulk
        self.transport.resume_reading()
        try:
            return await self._wait()
        finally:
            self._bulk = False

    def take(self, nbytes: int) -> bytearray:
        taken = self.buffer[:nbytes]
        del self.buffer[:nbytes]
        if len(self.buffer) < _READ_AHEAD and not self.ended:
            self.transport.resume_reading()  # a paused transport would not notice that the client has left
        return taken

    @staticmethod
    def _slices(data: memoryview) -> Generator[memoryview, None, None]:
        Stream._transfers += 1
        try:
            while data:
                size = max(_LEAST_SLICE, _BYTES_A_ROUND // Stream._transfers)
                yield data[:size]
                data = data[size:]
        finally:
            Stream._transfers -= 1

    async def fill(self, target: memoryview) -> bool:
        """What has not come yet, the kernel copies straight into `target`."""
        if len(target) <= _LEAST_SLICE:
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
            return await self.more()
        finally:
            self._target = None

    async def discard(self) -> int:
        """Drop some bytes, and give their count; 0 if no more will come."""
        self.buffer.clear()
        return len(_SCRATCH) if await self.fill(_SCRATCH) else 0

    async def parse(self, feed: Callable[[bytearray], None], *, bulk: bool = False) -> int:
        """Feed a parser some bytes, and give their count; 0 if none will come.

        A head and a chunked body both end with an empty line. Stopping at each keeps what follows from the parser.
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
            if not await self.more(bulk=bulk):
                return 0

    async def write(self, pieces: Sequence[bytes | memoryview]) -> bool:
        """Returns when the kernel has taken all, so that the sender holds its share of the budget that long."""
        if not pieces or len(pieces[-1]) <= _LEAST_SLICE:
            return await self._write(pieces)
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
        self._draining = True
        try:
            return await self._wait()
        finally:
            self._draining = False

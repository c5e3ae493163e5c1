"""Decides whether a large request fits the memory budget, before its body is read.

If a request reserved only the size of its body, many uploads at once would fill the budget, and each would then be
refused for lack of room to parse it. So a request reserves in advance as much as the last request of the same kind
needed, in proportion to its body.
"""

import asyncio
from collections.abc import Hashable
from contextlib import suppress

from cachetools import LRUCache

from normserve.engine.context import Context
from normserve.runtime.memory import Memory
from normserve.runtime.shared_counters import SMALL_REQUEST

ADMITTED_FROM = 2**16
"""A body smaller than this is read without admission."""
_MAX_BYTES_PER_BODY_BYTE = 32
_WAIT_SECONDS = 0.8


class Admission:
    """Admits large requests to the memory budget. Only one event loop may use it.

    Requests of the same `kind` are assumed to need similar memory for each byte of their body.
    """

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._bytes_per_body_byte: LRUCache[Hashable, float] = LRUCache(4096)
        self._queue = asyncio.Lock()
        """Large requests wait here for room in the budget, first come first served."""

    async def admit(self, context: Context, kind: Hashable, body_bytes: int) -> None:
        """Reserves the memory that the request is expected to need, or raises `Busy` after a short wait for room."""
        memory = self._memory
        memory.check_fits(body_bytes, "This request")
        expected = int(body_bytes * self._bytes_per_body_byte.get(kind, 1))
        nbytes = max(body_bytes, min(expected, memory.budget // 2))
        if nbytes > SMALL_REQUEST:
            # A short wait absorbs a burst of requests. It also slows down clients that retry at once, which would waste
            # the server's time.
            with suppress(TimeoutError):
                async with asyncio.timeout(_WAIT_SECONDS), self._queue:
                    pause = 0.001
                    while not memory.has_turn(nbytes):
                        await asyncio.sleep(pause)
                        pause = min(2 * pause, 0.016)
            if not memory.can_admit(nbytes):
                raise memory.busy()
        context.reservation.reserve_ahead(nbytes)

    def record(self, context: Context, kind: Hashable, body_bytes: int, *, refused: bool) -> None:
        """Remembers how much memory a request needed.

        A request that was `refused` for lack of room may have needed more than it asked for, so it never lowers the
        estimate.
        """
        ratio = context.reservation.wanted / body_bytes
        if refused:
            ratio = max(ratio, self._bytes_per_body_byte.get(kind, 0))
        self._bytes_per_body_byte[kind] = min(ratio, _MAX_BYTES_PER_BODY_BYTE)

"""Admitting a large request before its body is read.

If only bodies were reserved, a crowd would fill the budget with them, and each request would be refused after its
upload, for want of room to parse it. So a request reserves ahead what the last one of its kind turned out to need.
"""

import asyncio
from collections.abc import Hashable
from contextlib import suppress

from cachetools import LRUCache

from normserve.engine.context import Context
from normserve.runtime.memory import Memory
from normserve.runtime.shared_counters import SMALL_REQUEST

ADMITTED_FROM = 2**16
"""A smaller body is simply read."""
_MAX_BYTES_PER_BODY_BYTE = 32
_WAIT_SECONDS = 0.8


class Admission:
    """Used on one event loop. Requests of one `kind` need about the same memory for each byte of their body."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._bytes_per_body_byte: LRUCache[Hashable, float] = LRUCache(4096)
        self._queue = asyncio.Lock()
        """Large requests wait here for room in the budget, first come first served."""

    async def admit(self, context: Context, kind: Hashable, body_bytes: int) -> None:
        memory = self._memory
        memory.check_fits(body_bytes, "This request")
        expected = int(body_bytes * self._bytes_per_body_byte.get(kind, 1))
        nbytes = max(body_bytes, min(expected, memory.budget // 2))
        if nbytes > SMALL_REQUEST:
            # A short queue rides out a burst, and keeps clients that retry at once from taking the server's time.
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
        """Remember what a request needed. One that was `refused` for lack of room did not show all of that."""
        ratio = context.reservation.wanted / body_bytes
        if refused:
            ratio = max(ratio, self._bytes_per_body_byte.get(kind, 0))
        self._bytes_per_body_byte[kind] = min(ratio, _MAX_BYTES_PER_BODY_BYTE)

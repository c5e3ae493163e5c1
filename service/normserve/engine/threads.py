"""Chooses the thread for each piece of work on the host by its size, so that the event loop never blocks for long."""

from collections.abc import Callable
from typing import TypeVar

from normserve.engine.context import Context
from normserve.errors import Unavailable
from normserve.runtime.executor import Executor

T = TypeVar("T")

INLINE_BYTES = 2**14
"""Parsing this much JSON takes about as long as handing the work to a thread and back."""
COPY_SPEED = 64
"""Copying is about this many times as fast as parsing JSON."""
_LIGHT_BYTES = 2**18


class HostThreads:
    """The executors for work that does not run on a device. `light` takes small JSON jobs."""

    def __init__(self) -> None:
        self.light = Executor("light", 2)
        self.heavy = Executor("heavy", 1)
        """For large JSON. Parsing holds the GIL, so a second thread would only make the event loop wait longer."""
        self.bulk = Executor("bulk", 2)
        """For decompressing and copying, which take long but release the GIL."""
        self.references = Executor("references", 1)
        """For the slow float64 references, so that an ordinary run never waits behind them."""
        self.executors = (self.light, self.heavy, self.bulk, self.references)

    async def compute(self, context: Context, work: Callable[[], T], nbytes: int) -> T:
        """Runs work that holds the GIL for as long as parsing `nbytes` of JSON. Tiny work runs on the event loop."""
        if nbytes <= INLINE_BYTES:
            return work()
        return await self.run_on(self.light if nbytes <= _LIGHT_BYTES else self.heavy, context, work, nbytes)

    async def copy(self, context: Context, work: Callable[[], T], nbytes: int) -> T:
        """Runs work that copies `nbytes`. A copy releases the GIL, so it need not queue behind large JSON."""
        if nbytes <= INLINE_BYTES * COPY_SPEED:
            return work()
        return await self.run_on(self.bulk, context, work, nbytes // COPY_SPEED)

    @staticmethod
    async def run_on(executor: Executor, context: Context, work: Callable[[], T], nbytes: int) -> T:
        def reserved_work() -> T:
            with context.reservation:  # the request may end while this thread still uses its memory
                result = work()
                context.release_temporaries()
                return result

        return await executor.run(reserved_work, nbytes)

    def close(self) -> None:
        for executor in self.executors:
            executor.close(lambda: Unavailable("The server is stopping"))

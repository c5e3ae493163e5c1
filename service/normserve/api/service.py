"""What one server holds beside its engine."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from normserve.api import spool
from normserve.api.job_queue import JobQueue
from normserve.api.metrics import Metrics
from normserve.api.settings import Settings
from normserve.api.shared_memory import Regions
from normserve.engine import startup
from normserve.engine.lifecycle import Engine


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.engine = settings, Engine(settings)
        self.regions = Regions(enabled=settings.shared_memory)
        self.metrics = Metrics(self.engine, lambda: self.in_flight)
        self.model_jobs = JobQueue(settings.max_model_bytes)
        self.in_flight = 0
        self.draining = False
        """Whether it has been told to stop. Readiness then says 503."""
        self.refusing = False
        """Whether the drain has reached the point where new work gets 503."""
        self._plans_declared = settings.plans is None

    @property
    def ready(self) -> bool:
        return self.engine.pool.ready and self._plans_declared and not self.draining

    @asynccontextmanager
    async def running(self) -> AsyncIterator[asyncio.Task[None]]:
        """Gives the task that starts the engine. Probes can be answered before that has ended."""
        tasks = asyncio.create_task(self._start()), asyncio.create_task(self.engine.registry.watch())
        try:
            yield tasks[0]
        finally:
            for task in tasks:
                task.cancel()

    async def _start(self) -> None:
        await asyncio.to_thread(spool.sweep)
        await startup.start(self.engine)
        self._plans_declared = True

"""The state of one server process that the routes share: its engine, metrics, job queue and readiness."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from prometheus_client.core import Metric

from normserve import messages
from normserve.api.job_queue import JobQueue
from normserve.api.metrics import Metrics
from normserve.api.settings import Settings
from normserve.api.shared_memory import Regions, Registration
from normserve.engine import startup
from normserve.engine.lifecycle import Engine
from normserve.engine.settings import DeclaredFiles
from normserve.pipeline import scratch
from normserve.runtime.shared_counters import SharedCounters


class Service:
    """Handlers reach this object as `request.service`. A worker process uses a subclass; see `workers/worker.py`."""

    def __init__(
        self, settings: Settings, counters: SharedCounters | None = None, declared: DeclaredFiles | None = None
    ) -> None:
        """In a worker, `counters` and `declared` come from the supervisor. A single-process server has neither."""
        self.settings, self.engine = settings, Engine(settings, counters)
        self.regions = Regions(enabled=settings.shared_memory)
        self.metrics = Metrics(self.engine, lambda: self.in_flight)
        self.model_jobs = JobQueue(settings.max_model_bytes, counters)
        self.in_flight = 0
        """The number of requests that are being served."""
        self.draining = False
        """True once the server has been told to stop. The readiness probes then answer 503."""
        self.refusing = False
        """True once the drain delay has passed. New requests under /v1 and /v2 then get 503."""
        self._declared = declared

    @property
    def plans_declared(self) -> bool:
        return self.engine.registry.declared_plans_ready.is_set()

    @property
    def status(self) -> messages.Status:
        pool = self.engine.pool
        if self.draining:
            return "draining"
        if pool.ready and self.plans_declared:
            return "ready"
        return "no device" if pool.devices and all(device.state == "down" for device in pool.devices) else "starting"

    @property
    def ready(self) -> bool:
        return self.status == "ready"

    # The next methods are asynchronous because a worker process overrides them to call the supervisor.

    async def scrape(self) -> list[Metric]:
        return list(self.metrics.collect())

    async def register_region(self, name: str, registration: Registration) -> None:
        self.regions.add(name, registration)

    async def unregister_region(self, name: str | None) -> None:
        self.regions.remove(name)

    @asynccontextmanager
    async def turn_to_declare(self) -> AsyncIterator[bool]:
        """See `startup.DeclareTurn`. A server of one process always declares its plans itself."""
        yield True

    @asynccontextmanager
    async def running(self) -> AsyncIterator[asyncio.Task[None]]:
        """Start the engine in the background, and yield that task. Probes are answered while it runs."""
        tasks = asyncio.create_task(self._start()), asyncio.create_task(self.engine.registry.watch())
        try:
            yield tasks[0]
        finally:
            for task in tasks:
                task.cancel()

    async def _start(self) -> None:
        await asyncio.to_thread(scratch.sweep)
        await startup.start(self.engine, self._declared, self.turn_to_declare)

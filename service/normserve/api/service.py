"""What one replica holds."""

import asyncio
from importlib.metadata import version

from cachetools import LRUCache

from normserve.api.metrics import Metrics
from normserve.api.settings import Settings
from normserve.api.shared_memory import Regions
from normserve.errors import Unavailable
from normserve.runtime.devices.pool import Pool
from normserve.runtime.executor import Executor
from normserve.runtime.memory import Memory
from normserve.runtime.registry import Registry
from normserve.runtime.store import open_store

VERSION = version("normserve")


class Service:
    def __init__(self, settings: Settings, memory: Memory, pool: Pool) -> None:
        self.settings, self.memory, self.pool = settings, memory, pool
        self.limits = settings.tensor_limits()
        self.registry = Registry(
            open_store(settings.store, read_only=settings.read_only),
            memory,
            cache_bytes=settings.memory_budget // 4,
            max_plans=settings.max_plans,
            read_only=settings.read_only,
        )
        self.regions = Regions(enabled=settings.shared_memory)
        self.light = Executor("light", 2)
        self.heavy = Executor("heavy", 1)
        """Large JSON holds the GIL. With a second thread at it, the event loop would wait for both."""
        self.bulk = Executor("bulk", 2)
        """Inflating and copying, which are long but leave the GIL to others."""
        self.references = Executor("references", 1)
        """The float64 definitions, which are slow, and which no plain run should wait behind."""
        self._lanes = (self.light, self.heavy, self.bulk, self.references)
        self.admission = asyncio.Lock()
        """Large requests wait here for room in the budget, first come first served."""
        self.appetites: LRUCache[int, float] = LRUCache(4096)
        """By kind of request, what the last one needed of the budget for each byte of its body."""
        self.metrics = Metrics(memory, pool, self.registry, self._lanes, lambda: self.in_flight)
        self.declared = settings.plans is None
        """Whether the plans of `--plans` are in place."""
        self.draining = False
        self.refusing = False
        self.in_flight = 0

    @property
    def ready(self) -> bool:
        return self.pool.ready and self.declared and not self.draining

    def close(self) -> None:
        for lane in self._lanes:
            lane.close(lambda: Unavailable("The server is stopping"))
        self.registry.close()
        self.pool.close()

"""The plans that a process holds in memory, and how they count against the memory budget.

The cache has an allowance of its own, in addition to the budget. A plan that the cache has evicted stays alive while
requests use it, so all live plans together can exceed the allowance. The excess is charged to the budget.
"""

import asyncio
import gc
import weakref
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
from cachetools import Cache, LRUCache

from normserve.runtime.memory import Memory
from normserve.runtime.plan import Plan


@dataclass
class CachedPlan:
    plan: Plan
    version: str
    checked: float
    """When the store last confirmed this version, or last failed to answer."""
    stamp: int
    """The plan's change stamp in `SharedCounters`, as it was before that check."""


@dataclass
class _PlanMemory:
    """The bytes of one plan. They are in use until the last of the objects that hold them has died."""

    nbytes: int
    holders: int


def _owner(array: np.ndarray) -> np.ndarray:
    """The array that every view of `array` keeps alive."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


class PlanCache(LRUCache[str, CachedPlan]):
    """Cached plans by name. Only one event loop may use it, except that any thread may call `peek`."""

    def __init__(self, memory: Memory, allowance: int) -> None:
        # An entry's size is capped, so that a plan larger than the allowance can still be cached alone.
        super().__init__(allowance, lambda entry: min(entry.plan.nbytes, allowance))
        self._memory, self._allowance = memory, allowance
        self._counted = weakref.WeakSet[Plan]()
        self._alive = weakref.WeakValueDictionary[tuple[str, str], Plan]()
        """Every plan that is still in memory, cached or not, by name and version."""
        self._live_bytes = 0
        self._charged_bytes = 0
        self._holders: dict[int, tuple[_PlanMemory, weakref.ref, weakref.ref]] = {}
        """The two weak references to each live object that holds a plan's memory.

        The key is the id of the reference whose callback appends to `_died`.
        """
        self._died: deque[weakref.ref] = deque()

    def peek(self, name: str) -> CachedPlan | None:
        """Unlike `get`, this does not update the LRU order, so any thread may call it."""
        try:
            return Cache.__getitem__(self, name)
        except KeyError:
            return None

    def find_alive(self, name: str, version: str) -> Plan | None:
        """The plan, if the cache or some request still holds it. Loading it again would make a second copy."""
        return self._alive.get((name, version))

    def add(self, name: str, entry: CachedPlan, *, keep: bool = True) -> None:
        """Accounts for the plan's memory until the plan is freed, and caches the plan if `keep` is set.

        Before this call, the caller's reservation covers that memory.
        """
        if keep:
            self[name] = entry
        self._alive[name, entry.version] = entry.plan
        if entry.plan not in self._counted:
            self._count(entry.plan)
        self.settle()

    def _count(self, plan: Plan) -> None:
        self._counted.add(plan)
        self._live_bytes += plan.nbytes
        graph, wake = plan.optimized, partial(self._settle_soon, asyncio.get_running_loop())
        # A constant output goes into the reply without a copy, and a slow client may still be reading it after the plan
        # has died.
        replies = [_owner(graph.constants[value]) for value in graph.outputs.values() if value in graph.constants]
        memory = _PlanMemory(plan.nbytes, 1 + len(replies))
        for holder in (plan, *replies):
            # The newer reference's callback runs first. That is `deque.append`, a built-in method, so Ctrl-C cannot
            # prevent it from recording that the holder was freed.
            waker, reporter = weakref.ref(holder, wake), weakref.ref(holder, self._died.append)
            self._holders[id(reporter)] = memory, reporter, waker

    def _settle_soon(self, loop: asyncio.AbstractEventLoop, _: object) -> None:
        # A callback runs on any thread, even under the lock of Memory, so the event loop does the accounting.
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(self.settle)

    def settle(self) -> None:
        """Stops counting freed plans, and charges the budget for the live plans' bytes beyond the cache's allowance."""
        while self._died:
            memory = self._holders.pop(id(self._died.popleft()))[0]
            memory.holders -= 1
            if not memory.holders:
                self._live_bytes -= memory.nbytes
        excess = max(0, self._live_bytes - self._allowance)
        self._memory.charge(excess - self._charged_bytes)
        self._charged_bytes = excess

    def drop_oversized(self, unused_since: float) -> None:
        """Evicts an unused plan that is larger than the allowance, since it takes memory from the requests' budget."""
        if self.currsize == self._allowance:
            for name, entry in list(self.items()):
                if entry.plan.nbytes > self._allowance and entry.checked < unused_since:
                    del self[name]

    def collect_garbage(self) -> None:
        """Frees plans that a failed request's exception holds in a reference cycle.

        An idle process would otherwise never run the garbage collector.
        """
        if self._charged_bytes:
            gc.collect()

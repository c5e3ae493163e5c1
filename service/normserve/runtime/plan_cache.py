"""The plans that a replica holds in memory, and what they cost of the memory budget.

Plans have an allowance beside the budget, which is also the size of the cache. A plan that the cache has dropped
lives on while requests use it, so all live plans together may pass the allowance. That excess is charged to the budget.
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
class Entry:
    plan: Plan
    version: str
    checked: float
    """When the store last confirmed this version, or could not be asked."""
    stamp: int
    """The name's stamp in `SharedCounters` before that."""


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


class PlanCache(LRUCache[str, Entry]):
    """Entries by plan name. It is used on one event loop, but for `peek`."""

    def __init__(self, memory: Memory, allowance: int) -> None:
        # One plan larger than the allowance may still have the cache to itself.
        super().__init__(allowance, lambda entry: min(entry.plan.nbytes, allowance))
        self._memory, self._allowance = memory, allowance
        self._counted = weakref.WeakSet[Plan]()
        self._alive = weakref.WeakValueDictionary[tuple[str, str], Plan]()
        """By name and version."""
        self._live_bytes = 0
        self._charged_bytes = 0
        self._holders: dict[int, tuple[_PlanMemory, weakref.ref, weakref.ref]] = {}
        """For each live holder of a plan's memory, its two weak references, by the id of the one for `_died`."""
        self._died: deque[weakref.ref] = deque()

    def peek(self, name: str) -> Entry | None:
        """Unlike `get`, this leaves the order of use alone, so any thread may call it."""
        try:
            return Cache.__getitem__(self, name)
        except KeyError:
            return None

    def find_alive(self, name: str, version: str) -> Plan | None:
        """The plan, if the cache or some request still holds it. Loading it again would make a second copy."""
        return self._alive.get((name, version))

    def add(self, name: str, entry: Entry, *, keep: bool = True) -> None:
        """Count the plan until it dies, and cache it if `keep`. The caller's reservation has covered it until now."""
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
        # An output that is a constant goes into the reply uncopied, and a slow client may read it after the plan's end.
        replies = [_owner(graph.constants[value]) for value in graph.outputs.values() if value in graph.constants]
        memory = _PlanMemory(plan.nbytes, 1 + len(replies))
        for holder in (plan, *replies):
            # The newer reference's callback runs first. It is a built-in method, so Ctrl-C cannot lose the death.
            waker, reporter = weakref.ref(holder, wake), weakref.ref(holder, self._died.append)
            self._holders[id(reporter)] = memory, reporter, waker

    def _settle_soon(self, loop: asyncio.AbstractEventLoop, _: object) -> None:
        # A callback runs on any thread, even under the lock of Memory, so the event loop does the accounting.
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(self.settle)

    def settle(self) -> None:
        """Stop counting the plans that have died, and charge the budget for what live ones take over the allowance."""
        while self._died:
            memory = self._holders.pop(id(self._died.popleft()))[0]
            memory.holders -= 1
            if not memory.holders:
                self._live_bytes -= memory.nbytes
        excess = max(0, self._live_bytes - self._allowance)
        self._memory.charge(excess - self._charged_bytes)
        self._charged_bytes = excess

    def drop_oversized(self, unused_since: float) -> None:
        """A plan larger than the allowance takes from the budget, so it may not stay cached while nobody runs it."""
        if self.currsize == self._allowance:
            for name, entry in list(self.items()):
                if entry.plan.nbytes > self._allowance and entry.checked < unused_since:
                    del self[name]

    def collect_garbage(self) -> None:
        """A failed request's exception can hold its plan in a reference cycle, and an idle process never collects."""
        if self._charged_bytes:
            gc.collect()

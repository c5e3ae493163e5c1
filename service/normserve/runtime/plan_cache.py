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


class _Lifetime:
    """Kept alive by each of a plan's holders, so that it dies with the last of them."""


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
        self._freed: deque[int] = deque()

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
        self._settle()

    def _count(self, plan: Plan) -> None:
        self._counted.add(plan)
        self._live_bytes += plan.nbytes
        lifetime, graph = _Lifetime(), plan.optimized
        # An output that is a constant goes into the reply uncopied, and a slow client may read it after the plan's end.
        replies = [_owner(graph.constants[value]) for value in graph.outputs.values() if value in graph.constants]
        for holder in (plan, *replies):
            weakref.finalize(holder, lambda _: None, lifetime).atexit = False
        weakref.finalize(lifetime, self._on_freed, plan.nbytes, asyncio.get_running_loop()).atexit = False

    def _on_freed(self, nbytes: int, loop: asyncio.AbstractEventLoop) -> None:
        # A finalizer runs on any thread, even under the lock of Memory, so the event loop does the accounting.
        self._freed.append(nbytes)
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(self._settle)

    def _settle(self) -> None:
        while self._freed:
            self._live_bytes -= self._freed.popleft()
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

"""Finds, stores and deletes plans by name.

The store is the source of truth. Each server process caches plans, and checks their versions against the store.
"""

import asyncio
import logging
import math
import re
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar

from cachetools import LRUCache

from normserve.errors import Busy, Conflict, Forbidden, NotFound, Problem, StoreFull, TooLarge, Unavailable, quoted
from normserve.runtime import estimates
from normserve.runtime.document import DamagedPlan
from normserve.runtime.executor import Executor
from normserve.runtime.memory import Memory, Reservation
from normserve.runtime.plan import Plan, PlanSummary
from normserve.runtime.plan_cache import CachedPlan, PlanCache
from normserve.runtime.plan_files import DIGEST_PREFIX, PlanFiles, StoredPlanRefused, name_from_digest, no_such_plan
from normserve.runtime.shared_counters import SharedCounters
from normserve.runtime.store.base import Store

log = logging.getLogger(__name__)
T = TypeVar("T")

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
_RESERVED = "stats"
"""A name that no plan may have. Asking for its version therefore only tests whether the store is up."""
_FRESH_SECONDS = 1.5
"""A cached plan is used unchecked for this long. After that, using it starts a check in the background."""
_STALE_SECONDS = 4
"""If a cached plan was last checked longer ago than this, a run waits for a new check."""
_CHECK_SECONDS = 2
"""If the store is silent for this long, the run goes ahead with the cached plan."""
_DOWN_SECONDS = 5
"""If the store does not answer for this long, it counts as down, and every request that needs it fails."""
_WATCH_SECONDS = 10
_TRANSFERS = 4
_REMEMBERED_DAMAGE = 1024


def check_name(name: str | None) -> Iterator[Problem]:
    if name is not None and not _NAME.fullmatch(name):
        message = f"name {quoted(name)} must start with a letter or digit, and have at most 128 of those and ._-"
        yield Problem("bad_name", "name", message)
    elif name is not None and (name == _RESERVED or name.startswith(DIGEST_PREFIX)):
        yield Problem(
            "reserved_name",
            "name",
            f"name {quoted(name)} is reserved; a plan cannot be named stats, or start with sha256-",
        )


def _clear_frames(error: BaseException | None) -> None:
    """Frees the local variables in an error's traceback.

    They could otherwise keep a whole plan file in memory long after its reservation has ended.
    """
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


@contextmanager
def _notify_if_changed(on_change: Callable[[], None]) -> Iterator[None]:
    """Calls `on_change` after the block, unless the block raised an error which means that the store did not change."""
    try:
        yield
    except (Unavailable, StoreFull, Conflict, Busy, TooLarge):
        raise
    except BaseException:
        on_change()
        raise
    on_change()


@dataclass
class _Lookup:
    """A check of one plan's version, and a load if it has changed. Concurrent requests for that name share it."""

    task: "asyncio.Task[Plan]"
    began: float
    stamp: int


class Registry:
    """The plans by name: a store with a cache in front of it.

    All its coroutines must run on one event loop. Cached plans may take `cache_bytes` in addition to the memory budget.
    """

    def __init__(
        self,
        store: Store,
        memory: Memory,
        *,
        cache_bytes: int,
        max_plans: int,
        read_only: bool = False,
        counters: SharedCounters | None = None,
        in_memory: bool = False,
    ) -> None:
        """`in_memory` says that the store is in this process's memory.

        Asking it for a version is then so cheap that every use of a plan does so, on any thread.
        """
        self._in_memory = in_memory
        self._counters = counters or SharedCounters()
        self._store, self._memory, self._read_only = store, memory, read_only
        self._files = PlanFiles(store, memory, max_plans)
        self.cache = PlanCache(memory, cache_bytes)
        self._declared: dict[str, Plan] = {}
        self.declared_plans_ready = asyncio.Event()
        """Set once the plans of `--plans` have been configured. Requests that read or change plans wait for it.

        Otherwise an early run could get a stored plan that a declared plan is about to replace or hide, and an early
        change could be confirmed to its client and then overwritten.
        """
        self.declared_plans_ready.set()
        self._lookups: dict[str, _Lookup] = {}
        self._damaged: LRUCache[str, str | None] = LRUCache(_REMEMBERED_DAMAGE)
        """The version of each file that failed to load. Listings need this, because a header does not show damage to
        the tensors.
        """
        self._transfers = Executor("store", _TRANSFERS)
        self._checks = Executor("store-checks", 16)
        """Version checks have threads of their own, so that they never wait behind the transfer of a large plan."""
        self._answered_at = 0.0
        """When the store last answered a check."""
        self.store_up, self._closed = True, False
        self.on_cached: Callable[[str, int], object] = lambda name, nbytes: None
        """Called when a request has brought a plan into the cache, so that other workers can `preload` it."""
        self.on_deleted: Callable[[str], object] = lambda name: None
        """Called when a plan has been deleted, so that other workers can `drop_if_changed`."""

    def close(self) -> None:
        self._closed = True
        for executor in (self._transfers, self._checks):
            executor.close(lambda: Unavailable("The server is stopping"))

    def _record_health(self, failure: Unavailable | None) -> None:
        if self._closed:  # After `close`, a failure comes from the stopped executors and says nothing about the store.
            return
        if failure and self.store_up:
            cause = str(failure.__cause__ or "").partition("\n")[0]
            log.error("%s; cached plans keep running. %s", failure.detail, cause)
        elif not failure and not self.store_up:
            log.info("The plan store is back")
        self.store_up = failure is None

    async def _use_store(self, executor: Executor, work: Callable[[], T]) -> T:
        try:
            result = await executor.run(work)
        except Exception as error:
            _clear_frames(error)
            if isinstance(error, Unavailable):
                self._record_health(error)
            raise
        self._record_health(None)
        return result

    async def _version(self, name: str) -> str | None:
        """Asks the store for a plan's version.

        This precedes every transfer, so that requests fail quickly and do not queue up behind a store that hangs.
        """

        def ask() -> str | None:
            try:
                version = self._store.version(name)
            except DamagedPlan:
                version = None
            self._answered_at = time.monotonic()
            return version

        began, check = time.monotonic(), asyncio.ensure_future(self._use_store(self._checks, ask))
        try:
            if not await self._wait_unless_silent(check, began, _DOWN_SECONDS):
                self._record_health(failure := Unavailable(f"The plan store has not answered for {_DOWN_SECONDS} s"))
                raise failure
        finally:
            check.cancel()
        return check.result()

    async def _wait_unless_silent(self, task: asyncio.Future, began: float, seconds: float) -> bool:
        """Waits for the task, and returns whether it ended.

        It gives up once the store has answered no version check, for any plan, for `seconds`.
        """
        while not task.done() and (left := max(began, self._answered_at) + seconds - time.monotonic()) > 0:
            await asyncio.wait([task], timeout=left)
        return task.done()

    async def watch(self) -> None:
        """Runs until it is cancelled. It keeps `store_up` current on an idle server, and frees unused plans."""
        while True:
            with suppress(Unavailable):
                await self._version(_RESERVED)
                # This is skipped while the store is down, because the plan could not be loaded again.
                self.cache.drop_oversized(unused_since=time.monotonic() - _WATCH_SECONDS)
            self.cache.collect_garbage()
            await asyncio.sleep(_WATCH_SECONDS)

    def peek(self, name: str) -> Plan | None:
        """Returns the plan if it is cached and needs no check against the store. Any thread may call this."""
        entry = self.cache.peek(name)
        return entry.plan if entry and self._age(name, entry) <= _FRESH_SECONDS else self._declared.get(name)

    def _age(self, name: str, entry: CachedPlan) -> float:
        """The seconds since the cached plan was last known to be the stored one."""
        if self._in_memory:
            return 0 if self._store.version(name) == entry.version else math.inf
        return time.monotonic() - entry.checked

    def cached(self, name: str) -> Plan | None:
        """Returns the plan if it can be used without waiting for the store, and otherwise None.

        It may start a background check of the plan's version.
        """
        try:
            if name in self._declared:
                return self._declared[name]
            entry = self.cache[name]
        except KeyError:
            return None
        if entry.stamp != self._counters.stamp(name):  # another worker has changed it
            del self.cache[name]
            return None
        age = self._age(name, entry)
        if age > _FRESH_SECONDS:
            self._look_up(name)
        return entry.plan if age < _STALE_SECONDS else None

    async def get(self, name: str) -> Plan:
        """Returns the plan, and loads it if necessary. Loading may raise `Busy`.

        The plan's memory stays accounted for as long as the caller holds the plan.
        """
        if not self.declared_plans_ready.is_set():
            await self.declared_plans_ready.wait()
        if plan := self.cached(name):
            return plan
        if not _NAME.fullmatch(name):
            raise no_such_plan(name)
        asked = time.monotonic()
        while True:
            lookup, entry = self._look_up(name), self.cache.get(name)
            if entry:
                ended = await self._wait_unless_silent(lookup.task, lookup.began, _CHECK_SECONDS)
                if not ended and self.cache.get(name) is entry:
                    return entry.plan
            # A lookup that started before this request may have missed a change that another replica has since
            # confirmed to its client. In that case the loop looks again.
            try:
                plan = await asyncio.shield(lookup.task)
            except (NotFound, StoredPlanRefused):
                if lookup.began >= asked:
                    raise
            else:
                if lookup.began > asked - _STALE_SECONDS:
                    return plan

    def preload(self, name: str, nbytes: int) -> None:
        """Loads a plan in the background, unless that would evict another plan.

        This worker can then run the plan even while the store is down.
        """
        if not self.cached(name) and self.cache.currsize + nbytes <= self.cache.maxsize:
            self._look_up(name, requested=False)

    def drop_if_changed(self, name: str) -> None:
        """Evicts a plan if another worker has changed or deleted it.

        `cached` does the same, but only when the plan is requested, which may never happen to a deleted plan.
        """
        stamp = self._counters.stamp(name)
        if name in self._lookups and self._lookups[name].stamp != stamp:
            del self._lookups[name]
        if (entry := self.cache.peek(name)) and entry.stamp != stamp:
            del self.cache[name]

    def _look_up(self, name: str, *, requested: bool = True) -> _Lookup:
        stamp = self._counters.stamp(name)
        if name not in self._lookups or self._lookups[name].stamp != stamp:
            task = asyncio.create_task(self._refresh(name, stamp, requested))
            # Retrieve the exception, or asyncio would log it when nobody awaits the task.
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
            self._lookups[name] = _Lookup(task, time.monotonic(), stamp)
        return self._lookups[name]

    def _is_current_lookup(self, name: str) -> bool:
        """Whether the running lookup is still valid.

        It is not if this process has changed the plan since the lookup began, because it may have read the old file.
        """
        return name in self._lookups and self._lookups[name].task is asyncio.current_task()

    async def _refresh(self, name: str, stamp: int, requested: bool) -> Plan:
        began, reservation = time.monotonic(), Reservation(self._memory)
        try:
            try:
                version = await self._version(name)
            except Unavailable:
                if name not in self.cache or self.cache[name].stamp != stamp:
                    raise
                # A cached plan keeps running while the store is down.
                version, began = self.cache[name].version, time.monotonic()
            with reservation:
                if version is None or (plan := self.cache.find_alive(name, version)) is None:
                    if self._is_current_lookup(name):
                        # The cached plan is outdated, and must not run while the new one loads.
                        self.cache.pop(name, None)
                    plan, version = await self._load(name, version, reservation, began)
                    if requested:
                        self.on_cached(name, plan.nbytes)
                self.cache.add(name, CachedPlan(plan, version, began, stamp), keep=self._is_current_lookup(name))
            return plan
        except BaseException:
            if self._is_current_lookup(name):
                self.cache.pop(name, None)
            raise
        finally:
            if self._is_current_lookup(name):
                del self._lookups[name]

    async def _load(self, name: str, version: str | None, reservation: Reservation, began: float) -> tuple[Plan, str]:
        try:
            loaded = await self._use_store(self._transfers, lambda: self._files.load(name, reservation, began))
        except StoredPlanRefused:
            self._damaged[name] = version
            raise
        self._damaged.pop(name, None)
        return loaded

    async def _change(self, name: str, work: Callable[[], T]) -> T:
        def work_and_announce() -> T:
            # The stamp is renewed on the store's thread, because the change completes even if its request is cancelled.
            with _notify_if_changed(lambda: self._counters.renew_stamp(name)):
                return work()

        def forget() -> None:
            self._lookups.pop(name, None)
            self.cache.pop(name, None)

        await self._version(name)
        with _notify_if_changed(forget):
            return await self._use_store(self._transfers, work_and_announce)

    def check_writable(self) -> None:
        if self._read_only:
            raise Forbidden("This server is read-only, so its plans cannot be changed; a one-call run needs no plan")

    async def put(self, plan: Plan, name: str | None, *, replace: bool) -> tuple[str, bool]:
        """Stores the plan, and returns its id and whether that is new.

        The caller must have reserved the plan's memory, and twice the size of its constants.
        """
        self.check_writable()
        await self.declared_plans_ready.wait()
        return await self._write(plan, name, replace=replace)

    async def _write(self, plan: Plan, name: str | None, *, replace: bool) -> tuple[str, bool]:
        key, began = name or name_from_digest(plan.digest), time.monotonic()
        # With several workers, this write renews the stamp, so the cache entry below is outdated at once. That is
        # intended: another worker's write may follow this one, so the next use must check the store.
        stamp = self._counters.stamp(key)
        version, created = await self._change(key, lambda: self._files.write(plan, key, replace=replace or not name))
        self.cache.add(key, CachedPlan(plan, version, began, stamp))
        self.on_cached(key, plan.nbytes)
        return key, created

    async def declare(self, plan: Plan, name: str) -> None:
        """Makes a plan from the `--plans` folder available.

        A read-only server keeps the plan in memory, and any other server writes it to the store.
        """
        if self._read_only:
            self._declared[name] = plan
        else:
            await self._write(plan, name, replace=True)

    async def delete(self, name: str) -> None:
        self.check_writable()
        await self.declared_plans_ready.wait()
        if _NAME.fullmatch(name) is None or not await self._change(name, lambda: self._store.delete(name)):
            raise no_such_plan(name)
        self.on_deleted(name)

    async def names(self) -> list[str]:
        await self.declared_plans_ready.wait()
        await self._version(_RESERVED)
        return sorted({*self._declared, *await self.stored_names()})

    async def stored_names(self) -> set[str]:
        """The ids in the store. Unlike `names`, this does not wait for the plans of the `--plans` folder."""
        return set(await self._use_store(self._transfers, self._store.names))

    async def page(self, names: list[str], describe: Callable[[PlanSummary, str], T]) -> tuple[list[T], list[str]]:
        """Returns a description of each plan, and the names of those whose files are damaged. It loads no plan."""
        items, refused = [], []
        with Reservation(self._memory) as reservation:
            for at in range(0, len(names), _TRANSFERS):
                batch = names[at : at + _TRANSFERS]
                found = await asyncio.gather(*map(self._summarize, batch), return_exceptions=True)
                for name, outcome in zip(batch, found, strict=True):
                    if isinstance(outcome, PlanSummary):
                        reservation.grow(estimates.description_bytes(outcome.graph))
                        items.append(describe(outcome, name))
                    elif outcome is None:
                        refused.append(name)
                    elif not isinstance(outcome, NotFound):
                        raise outcome
        return items, refused

    async def _summarize(self, name: str) -> PlanSummary | None:
        """The plan's summary, or None if its file is damaged."""
        if name in self._declared:
            return self._declared[name]
        if (damaged := self._damaged.get(name)) is not None and damaged == await self._version(name):
            return None
        # A header too large for the whole budget is most likely a damaged length, and must not fail the whole page.
        with suppress(StoredPlanRefused, TooLarge):
            return await self._use_store(self._transfers, lambda: self._files.summarize(name))
        return None

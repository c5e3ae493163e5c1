"""Plans by name: the store is the truth, and this replica holds only a cache of it."""

import asyncio
import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from cachetools import LRUCache

from normserve.errors import Conflict, Forbidden, NotFound, Problem, StoreFull, Unavailable, quoted
from normserve.graph.model import Graph
from normserve.runtime import document
from normserve.runtime.executor import Executor
from normserve.runtime.plan import Plan
from normserve.runtime.store.base import Store

log = logging.getLogger(__name__)
T = TypeVar("T")

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
_DIGEST_PREFIX = "sha256-"
_RESERVED = "stats"
_FRESH_SECONDS = 1.5
"""A cached plan is used unchecked for this long, and then while a check runs."""
_STALE_SECONDS = 4
"""Past this age a run waits for the check."""
_CHECK_SECONDS = 2
"""If the store is silent for this long, the run goes ahead: cached plans must outlive the store."""
_DOWN_SECONDS = 5
"""If it is silent for this long, whatever needs it fails."""
_WATCH_SECONDS = 10
_COUNT_SECONDS = 10
_ROOM_SHARES = 32
_TRANSFERS = 4
_WRITE_ATTEMPTS = 5


def check_name(name: str | None) -> Iterator[Problem]:
    if name is not None and not _NAME.fullmatch(name):
        message = f"name {quoted(name)} must be a letter or digit, then those and ._-, 128 characters at most"
        yield Problem("bad_name", "name", message)
    elif name is not None and (name == _RESERVED or name.startswith(_DIGEST_PREFIX)):
        yield Problem("reserved_name", "name", f"name {quoted(name)} is reserved, as stats and sha256-… are")


def _unnamed(digest: str) -> str:
    return _DIGEST_PREFIX + digest[:32]


class Damaged(Conflict):
    pass


@dataclass
class _Entry:
    plan: Plan
    version: str
    checked: float
    """When the store last confirmed it, or could not be asked."""


@dataclass
class _Lookup:
    task: "asyncio.Task[Plan]"
    began: float


class Registry:
    """Its coroutines run on one event loop."""

    def __init__(self, store: Store, *, cache_bytes: int, max_plans: int, read_only: bool = False) -> None:
        self._store, self._max_plans, self._read_only = store, max_plans, read_only
        # One plan larger than the cache may still have it to itself.
        self.cache: LRUCache[str, _Entry] = LRUCache(cache_bytes, lambda entry: min(entry.plan.nbytes, cache_bytes))
        self._declared: dict[str, Plan] = {}
        self._lookups: dict[str, _Lookup] = {}
        self._transfers = Executor("store", _TRANSFERS)
        self._checks = Executor("store-checks", 16)
        """Apart, so that a large plan on its way delays the news of no other."""
        self._answered = 0.0
        """When the store last answered a check."""
        self._room, self._counted = 0, 0.0
        self.store_up = True

    def close(self) -> None:
        for executor in (self._transfers, self._checks):
            executor.close(lambda: Unavailable("The server is stopping"))

    def _note(self, failure: Unavailable | None) -> None:
        if failure and self.store_up:
            cause = str(failure.__cause__ or "").partition("\n")[0]
            log.error("%s; cached plans keep running. %s", failure.detail, cause)
        elif not failure and not self.store_up:
            log.info("The plan store is back")
        self.store_up = failure is None

    async def _use(self, executor: Executor, work: Callable[[], T]) -> T:
        try:
            result = await executor.run(work)
        except Unavailable as failure:
            self._note(failure)
            raise
        self._note(None)
        return result

    async def _version(self, name: str) -> str | None:
        """Asked before any other use, so that requests fail soon and do not queue up behind a store that hangs."""
        began, check = time.monotonic(), asyncio.ensure_future(self._use(self._checks, lambda: self._peek(name)))
        try:
            if not await self._outwait(check, began, _DOWN_SECONDS):
                self._note(failure := Unavailable(f"The plan store has not answered for {_DOWN_SECONDS} s"))
                raise failure
        finally:
            check.cancel()
        return check.result()

    def _peek(self, name: str) -> str | None:
        try:
            version = self._store.version(name)
        except document.DamagedPlan:
            version = None
        self._answered = time.monotonic()
        return version

    async def _outwait(self, task: asyncio.Future, began: float, silence: float) -> bool:
        """Whether the task ended before the store fell silent. A store that is merely behind is waited for."""
        while not task.done() and (left := max(began, self._answered) + silence - time.monotonic()) > 0:
            await asyncio.wait([task], timeout=left)
        return task.done()

    async def watch(self) -> None:
        """Keep `store_up` true to life while no request uses the store."""
        while True:
            with suppress(Unavailable):
                await self._version(_RESERVED)
            await asyncio.sleep(_WATCH_SECONDS)

    def cached(self, name: str) -> Plan | None:
        """The plan, if it can be had without waiting."""
        if name in self._declared or (entry := self.cache.get(name)) is None:
            return self._declared.get(name)
        age = time.monotonic() - entry.checked
        if age > _FRESH_SECONDS:
            self._look_up(name)
        return entry.plan if age < _STALE_SECONDS else None

    async def get(self, name: str) -> Plan:
        if plan := self.cached(name):
            return plan
        if not _NAME.fullmatch(name):
            raise _missing(name)
        asked = time.monotonic()
        while True:
            lookup, entry = self._look_up(name), self.cache.get(name)
            if entry:
                ended = await self._outwait(lookup.task, lookup.began, _CHECK_SECONDS)
                if not ended and self.cache.get(name) is entry:
                    return entry.plan
            # A lookup that was already under way may have missed what another replica has since acknowledged.
            try:
                plan = await asyncio.shield(lookup.task)
            except (NotFound, Damaged):
                if lookup.began >= asked:
                    raise
            else:
                if lookup.began > asked - _STALE_SECONDS:
                    return plan

    def _look_up(self, name: str) -> _Lookup:
        if name not in self._lookups:
            task = asyncio.create_task(self._load(name))
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
            self._lookups[name] = _Lookup(task, time.monotonic())
        return self._lookups[name]

    async def _load(self, name: str) -> Plan:
        known, entry, began = self.cache.get(name), None, time.monotonic()

        def owns_name() -> bool:
            """A change made here meanwhile disowns this load, which may have read what came before."""
            return name in self._lookups and self._lookups[name].task is asyncio.current_task()

        try:
            try:
                version = await self._version(name)
            except Unavailable:
                if not known:
                    raise
                version, began = known.version, time.monotonic()  # cached plans outlive the store
            if known and version == known.version:
                entry = _Entry(known.plan, version, began)
            else:
                if owns_name():
                    self.cache.pop(name, None)  # it is known to be old, however long the new one takes to load
                entry = _Entry(*await self._use(self._transfers, lambda: self._read(name)), began)
            return entry.plan
        finally:
            if owns_name():
                self._forget(name)
                if entry:
                    self.cache[name] = entry

    def _forget(self, name: str) -> None:
        self._lookups.pop(name, None)
        self.cache.pop(name, None)

    def _decode(self, name: str) -> tuple[Graph, str, str, str]:
        """The stored graph, device word, digest and version."""
        try:
            if (found := self._store.read(name)) is None:
                raise _missing(name)
            graph, device, digest = document.decode(found[0])
            if name.startswith(_DIGEST_PREFIX) and name != _unnamed(digest):
                raise document.DamagedPlan("it holds another plan than its name says")
        except document.DamagedPlan as error:
            log.error("The stored plan %s is refused: %s", name, error)
            message = f"The stored plan '{name}' is refused: {error}. Delete it, or configure it again with replace"
            raise Damaged.at("id", "damaged_plan", message) from None
        return graph, device, digest, found[1]

    def _read(self, name: str) -> tuple[Plan, str]:
        graph, device, digest, version = self._decode(name)
        return Plan(graph, device, digest), version

    async def _change(self, name: str, work: Callable[[], T]) -> T:
        await self._version(name)
        changed = True
        try:
            return await self._use(self._transfers, work)
        except (Unavailable, StoreFull, Conflict):
            changed = False
            raise
        finally:
            if changed:
                self._forget(name)

    def check_writable(self) -> None:
        if self._read_only:
            raise Forbidden("This server is read-only, so its plans cannot be changed; a one-call run needs no plan")

    async def put(self, plan: Plan, name: str | None, *, replace: bool) -> tuple[str, bool]:
        """The plan's id, and whether the name was new."""
        self.check_writable()
        key, began = name or _unnamed(plan.digest), time.monotonic()
        version, created = await self._change(key, lambda: self._write(plan, key, replace or name is None))
        self.cache[key] = _Entry(plan, version, began)
        return key, created

    def _write(self, plan: Plan, name: str, replace: bool) -> tuple[str, bool]:
        pieces = document.encode(plan.graph, plan.device, plan.digest)
        for _ in range(_WRITE_ATTEMPTS):
            try:
                held, version = self._decode(name)[2:]
            except NotFound:
                self._take_room()
                if (created := self._store.create(name, pieces)) is not None:
                    return created, True
                continue  # another writer came first
            except Damaged:
                if not replace:
                    raise
                held = version = ""
            if held == plan.digest:
                return version, False
            if not replace:
                message = f"'{name}' holds another plan (digest {held[:12]}…); rename, or set \"replace\": true"
                raise Conflict.at("name", "name_taken", message)
            return self._store.replace(name, pieces), False
        raise Conflict.at("name", "name_taken", f"'{name}' is being changed by others just now; try again")

    def _take_room(self) -> None:
        """Counting lists the whole store, so a recent count is good for a share of the room that it showed."""
        if self._room <= 0 or time.monotonic() > self._counted + _COUNT_SECONDS:
            free = self._max_plans - len(self._store.names())
            if free <= 0:
                raise StoreFull(f"The store holds its limit of {self._max_plans:,} plans; delete some")
            self._room, self._counted = free // _ROOM_SHARES, time.monotonic()
        self._room -= 1

    async def declare(self, plan: Plan, name: str) -> None:
        """Serve a plan from the deployment's own files. A read-only server keeps it to itself."""
        if self._read_only:
            self._declared[name] = plan
        else:
            await self.put(plan, name, replace=True)

    async def delete(self, name: str) -> None:
        self.check_writable()
        if _NAME.fullmatch(name) is None or not await self._change(name, lambda: self._store.delete(name)):
            raise _missing(name)

    async def names(self) -> list[str]:
        await self._version(_RESERVED)
        return sorted({*self._declared, *await self._use(self._transfers, self._store.names)})

    async def page(self, names: list[str], describe: Callable[[Plan, str], T]) -> tuple[list[T], list[str]]:
        """A description of each plan that opens, and the names of the damaged."""
        items, damaged = [], []
        for at in range(0, len(names), _TRANSFERS):
            batch = names[at : at + _TRANSFERS]
            found = await asyncio.gather(*map(self._browse, batch), return_exceptions=True)
            for name, outcome in zip(batch, found, strict=True):
                if isinstance(outcome, Plan):
                    items.append(describe(outcome, name))
                elif isinstance(outcome, Damaged):
                    damaged.append(name)
                elif not isinstance(outcome, NotFound):
                    raise outcome
        return items, damaged

    async def _browse(self, name: str) -> Plan:
        """A listing must not push the plans that are in use out of the cache."""
        if name in self._declared or name in self.cache:
            return await self.get(name)
        return (await self._use(self._transfers, lambda: self._read(name)))[0]


def _missing(name: str) -> NotFound:
    return NotFound(f"There is no plan {quoted(name, 128)}; GET /v1/plans lists them, and configure makes one")

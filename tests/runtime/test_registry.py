"""Replicas on one folder, with the registry's clock made to run fast."""

import asyncio
import functools
import threading
from collections import Counter
from contextlib import contextmanager

import pytest

from normserve.codecs.limits import TensorLimits
from normserve.engine.requests.build import build_operator
from normserve.errors import Conflict, Forbidden, NotFound, StoreFull, Unavailable
from normserve.operators import OPERATORS
from normserve.runtime import registry
from normserve.runtime.memory import Memory
from normserve.runtime.plan import Plan
from normserve.runtime.registry import Registry, StoredPlanRefused, check_name
from normserve.runtime.store import open_store


def plan_of(mean):
    body = {"input": {"shape": [-1, 1]}, "mean": [mean], "var": [1], "epsilon": 1e-5}
    return Plan(build_operator(OPERATORS["batch_normalization"], body, TensorLimits()).graph, "auto")


OLD, NEW = plan_of(1), plan_of(2)


def asynchronous(test):
    return functools.wraps(test)(lambda *args, **fixtures: asyncio.run(asyncio.wait_for(test(*args, **fixtures), 30)))


class Watched:
    """A store whose calls are counted, and can fail or be held on their way back."""

    def __init__(self, store):
        self._store, self._gates = store, {}
        self.calls, self.down = Counter(), False

    def __getattr__(self, method):
        def call(*arguments):
            if self.down:
                raise Unavailable("The plan store is away")
            result = getattr(self._store, method)(*arguments)
            gate = self._gates.get(method)
            self.calls[method] += 1
            if gate:
                gate.wait()
            return result

        return call

    @contextmanager
    def holding(self, method):
        self.calls.clear()
        self._gates[method] = threading.Event()
        try:
            yield
        finally:
            self._gates.pop(method).set()

    async def called(self, method, times=1):
        while self.calls[method] < times:
            await asyncio.sleep(0.001)


@pytest.fixture
def replica(tmp_path):
    made = []

    def make(cache_bytes=2**24, max_plans=1000, memory=None, **options):
        store = Watched(open_store(str(tmp_path)))
        made.append(Registry(store, memory or Memory(2**30), cache_bytes=cache_bytes, max_plans=max_plans, **options))
        return made[-1], store

    yield make
    for each in made:
        each.close()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(registry, "_CHECK_SECONDS", 0.2)
    monkeypatch.setattr(registry, "_DOWN_SECONDS", 0.5)


def idle(plans, seconds=5):
    for entry in plans.cache.values():
        entry.checked -= seconds


async def digest(plans, name="a"):
    return (await plans.get(name)).digest


@pytest.mark.parametrize("name", ["", "-a", "a/b", "..", "a b", "a\n", "é", "a" * 129, "stats", "sha256-0"])
def test_bad_and_reserved_names(name):
    assert [problem.field for problem in check_name(name)] == ["name"]


@asynchronous
async def test_a_name_holds_one_digest_unless_replaced(replica):
    (here, _), (there, _) = replica(), replica()
    assert await here.put(OLD, "a", replace=False) == ("a", True)
    assert await there.put(OLD, "a", replace=False) == ("a", False)
    with pytest.raises(Conflict, match=OLD.digest[:12]):
        await there.put(NEW, "a", replace=False)
    assert await there.put(NEW, "a", replace=True) == ("a", False)
    assert await digest(there) == NEW.digest
    name, _ = await here.put(OLD, None, replace=False)
    assert await there.put(OLD, None, replace=False) == (name, False)
    assert await there.names() == ["a", name]


@asynchronous
async def test_a_plan_is_read_once_and_then_only_checked(replica):
    (here, own), (there, store) = replica(), replica()
    await here.put(OLD, "a", replace=False)
    own.calls.clear()
    for _ in range(3):
        await asyncio.gather(*(plans.get("a") for plans in (here, there) * 10))
        idle(here), idle(there)
    assert (own.calls, store.calls) == ({"version": 2}, {"version": 3, "read": 1})


@asynchronous
async def test_a_plan_in_use_is_checked_in_the_background(replica):
    (here, _), (there, _) = replica(), replica()
    await there.put(OLD, "a", replace=False)
    await here.put(NEW, "a", replace=True)
    idle(there, 2)
    assert there.cached("a") is OLD
    while (plan := there.cached("a")) in (OLD, None):
        await asyncio.sleep(0.001)
    assert plan.digest == NEW.digest


@asynchronous
async def test_changes_arrive_within_five_seconds(replica):
    (here, _), (there, _) = replica(), replica()
    await there.put(OLD, "a", replace=False)
    await here.put(NEW, "a", replace=True)
    idle(there)
    assert await digest(there) == NEW.digest
    await here.delete("a")
    idle(there)
    for plans in (here, there):
        with pytest.raises(NotFound):
            await plans.get("a")
        with pytest.raises(NotFound):
            await plans.delete("a")


@asynchronous
async def test_a_replacement_that_is_slow_to_load_is_waited_for(replica, impatient):
    (here, _), (there, store) = replica(), replica()
    await there.put(OLD, "a", replace=False)
    await here.put(NEW, "a", replace=True)
    idle(there)
    with store.holding("read"):
        asked = asyncio.create_task(digest(there))
        await asyncio.sleep(0.7)
    assert await asked == NEW.digest


@asynchronous
async def test_a_new_plan_is_found_at_once_though_an_older_search_is_under_way(replica):
    (here, _), (there, store) = replica(), replica()
    with store.holding("read"):
        early = asyncio.create_task(there.get("a"))
        await store.called("read")
        await here.put(OLD, "a", replace=False)
        late = asyncio.create_task(digest(there))
        await asyncio.sleep(0)
    assert await late == OLD.digest
    with pytest.raises(NotFound):
        await early


@asynchronous
async def test_a_slow_load_does_not_bring_back_what_was_deleted_here(replica):
    (here, _), (there, store) = replica(), replica()
    await here.put(OLD, "a", replace=False)
    with store.holding("read"):
        early = asyncio.create_task(there.get("a"))
        await store.called("read")
        await there.delete("a")
    await early
    with pytest.raises(NotFound):
        await there.get("a")


@asynchronous
async def test_a_cached_plan_is_checked_again_after_an_outage(replica):
    (here, _), (there, store) = replica(), replica()
    await there.put(OLD, "a", replace=False)
    store.down = True
    idle(there)
    assert await there.get("a") is OLD
    for refused in (there.get("b"), there.put(NEW, "a", replace=True), there.delete("a"), there.names()):
        with pytest.raises(Unavailable):
            await refused
    assert (there.store_up, await there.get("a")) == (False, OLD)
    store.down = False
    await here.put(NEW, "a", replace=True)
    idle(there)
    assert (await digest(there), there.store_up) == (NEW.digest, True)


@asynchronous
async def test_a_store_that_hangs_is_down(replica, impatient):
    plans, store = replica()
    await plans.put(OLD, "a", replace=False)
    idle(plans)
    with store.holding("version"):
        assert await plans.get("a") is OLD
        changes = [plans.put(NEW, f"b{n}", replace=False) for n in range(50)]
        assert {type(error) for error in await asyncio.gather(*changes, return_exceptions=True)} == {Unavailable}
        assert (plans.store_up, await plans.get("a")) == (False, OLD)
    assert await plans.names() == ["a"]


@asynchronous
async def test_an_idle_replica_notices_an_outage_and_its_end(replica, monkeypatch, caplog):
    monkeypatch.setattr(registry, "_WATCH_SECONDS", 0.001)
    plans, store = replica()
    watching = asyncio.create_task(plans.watch())
    for store.down in (True, False):
        while plans.store_up == store.down:
            await asyncio.sleep(0.05)
    watching.cancel()
    assert caplog.text.count("is away") == 1


@asynchronous
async def test_any_damaged_byte_is_refused_or_harmless(replica, tmp_path):
    (here, _), (there, _) = replica(), replica()
    await here.put(OLD, "a", replace=False)
    whole = (file := tmp_path / "a.safetensors").read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(0, len(whole), 3)]
    for contents in [b"", whole[:-1], whole + b"\0", *flipped]:
        file.write_bytes(contents)
        there.cache.clear()
        items, damaged = await there.page(["a"], Plan.describe)
        assert (items, damaged) in (([], ["a"]), ([OLD.describe("a")], []))


@pytest.mark.parametrize("spoil", [lambda file: file.write_bytes(b"junk"), lambda file: file.symlink_to("gone")])
@asynchronous
async def test_a_damaged_plan_harms_only_itself_and_can_be_replaced(replica, tmp_path, spoil):
    plans, _ = replica()
    await plans.put(OLD, "b", replace=False)
    spoil(tmp_path / "a.safetensors")
    for refused in (plans.get("a"), plans.put(NEW, "a", replace=False)):
        with pytest.raises(StoredPlanRefused, match="'a' is refused"):
            await refused
    assert await plans.page(await plans.names(), lambda _, name: name) == (["b"], ["a"])
    assert plans.store_up
    await plans.put(NEW, "a", replace=True)
    assert await digest(replica()[0]) == NEW.digest


@asynchronous
async def test_a_file_named_after_a_digest_must_hold_that_plan(replica, tmp_path):
    plans, _ = replica()
    old, new = [(await plans.put(plan, None, replace=False))[0] for plan in (OLD, NEW)]
    (tmp_path / f"{new}.safetensors").rename(tmp_path / f"{old}.safetensors")
    with pytest.raises(StoredPlanRefused, match="another plan"):
        await replica()[0].get(old)


@asynchronous
async def test_the_limit_on_plans_holds_across_replicas_without_a_listing_for_each(replica):
    (here, store), (there, _) = replica(max_plans=320), replica(max_plans=320)
    for n in range(320):
        await (here, there)[n % 2].put(OLD, str(n), replace=False)
    assert store.calls["names"] < 100
    with pytest.raises(StoreFull, match="320 plans"):
        await here.put(OLD, "more", replace=False)
    await here.put(NEW, "0", replace=True)
    await there.delete("1")
    assert await here.put(OLD, "more", replace=False) == ("more", True)


@asynchronous
async def test_the_cache_is_bounded_and_a_listing_leaves_it_alone(replica):
    plans, _ = replica(cache_bytes=2 * OLD.nbytes)
    for name in "fedcba":
        await plans.put(OLD, name, replace=False)
    assert await plans.page([*"abcdef", "gone"], lambda _, name: name) == ([*"abcdef"], [])
    assert set(plans.cache) == {"a", "b"}


@asynchronous
async def test_a_read_only_replica_keeps_declared_plans_to_itself(replica):
    (writer, _), (plans, _) = replica(), replica(read_only=True)
    for name in "ab":
        await writer.put(OLD, name, replace=False)
    await plans.get("a")
    await plans.declare(NEW, "a")
    await plans.declare(NEW, "c")
    assert [await digest(plans, name) for name in await plans.names()] == [NEW.digest, OLD.digest, NEW.digest]
    for refused in (plans.put(NEW, "b", replace=True), plans.delete("b"), plans.delete("no such")):
        with pytest.raises(Forbidden):
            await refused
    assert await writer.names() == ["a", "b"]

"""Stored plans and the memory budget: listings, loads, and plans that outlive their place in the cache."""

import asyncio
import gc
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest

from normserve.codecs.limits import TensorLimits
from normserve.engine.requests.build import build_operator
from normserve.errors import Busy, Conflict, TooLarge
from normserve.operators import OPERATORS
from normserve.runtime import plan_files, registry
from normserve.runtime.memory import Memory, Reservation
from normserve.runtime.plan import Plan
from normserve.runtime.registry import Registry, StoredPlanRefused
from normserve.runtime.store import open_store
from tests.runtime.running import plan_of
from tests.runtime.store.places import bucket, moto, place  # noqa: F401
from tests.runtime.test_registry import OLD, Watched, asynchronous, idle

MIB = 2**20


def large_plan(value=0, **statistics):
    """A fuse_batch_normalization plan with 4 MiB of bound weights."""
    body = {"mean": {"shape": [2]}, "var": {"shape": [2]}, "epsilon": 1e-5, "weights_format": "OIHW"} | statistics
    files = {"weights": np.full((2, MIB // 2), value, np.float32)}
    return Plan(build_operator(OPERATORS["fuse_batch_normalization"], body, TensorLimits(), files).graph, "auto")


PLAN_BYTES = large_plan().nbytes


@pytest.fixture
def replica(tmp_path, monkeypatch):
    """A replica whose cache holds one large plan. The garbage collector is off, as it nearly is in an idle server."""
    made = []

    def make(budget=64 * MIB, cache_bytes=PLAN_BYTES, location=str(tmp_path)):
        memory, store = Memory(budget), Watched(open_store(location))
        made.append(Registry(store, memory, cache_bytes=cache_bytes, max_plans=100))
        return made[-1], memory, store

    monkeypatch.setattr(plan_files, "_MAPPED_FROM", 2**40)  # tracemalloc sees no mapped memory
    gc.disable()
    yield make
    gc.enable()
    for each in made:
        each.close()


async def store_plans(replica, names, **options):
    writer = replica(**options)[0]
    for at, name in enumerate(names):
        await writer.put(large_plan(at), name, replace=False)


async def reserved(memory):
    await asyncio.sleep(0.02)  # Let the store's threads drop their references, and the loop count the plans that died.
    return memory.reserved


@contextmanager
def allocating_less_than(nbytes, *, at_peak=True):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[at_peak] < nbytes
    finally:
        tracemalloc.stop()


def flip(file, at):
    contents = bytearray(file.read_bytes())
    contents[at] ^= 1
    file.write_bytes(contents)


@asynchronous
async def test_a_listing_reads_headers_only(replica, place):  # noqa: F811
    await store_plans(replica, "ab", location=place.location)
    plans, memory, store = replica(budget=2 * MIB, location=place.location)
    expected = [large_plan(0).describe("a"), large_plan(1).describe("b")]
    with allocating_less_than(MIB):
        assert await plans.page(["a", "b"], Plan.describe) == (expected, [])
    assert (store.calls, memory.reserved) == ({"read_start": 2}, 0)


@asynchronous
async def test_a_header_longer_than_the_first_read_is_listed(replica):
    nodes = [{"name": f"n{n}", "operator": "l2_normalization", "input": f"n{n - 1}"} for n in range(1, 500)]
    plan = plan_of({"inputs": {"n0": {"shape": [2]}}, "nodes": nodes, "outputs": ["n499"]})
    await replica()[0].put(plan, "a", replace=False)
    plans, _, store = replica()
    assert await plans.page(["a"], Plan.describe) == ([plan.describe("a")], [])
    assert store.calls == {"read_start": 2}


@asynchronous
async def test_a_listing_reports_a_damaged_header_or_size_and_damage_that_a_load_found(replica, tmp_path):
    names = ["cut", "epsilon", "length", "tensor", "whole"]
    await store_plans(replica, names)
    cut, epsilon, length, tensor, _ = (tmp_path / f"{name}.safetensors" for name in names)
    cut.write_bytes(cut.read_bytes()[:-4])
    flip(epsilon, epsilon.read_bytes().index(b"1e-05") + 4)
    length.write_bytes((3 * MIB).to_bytes(8, "little") + length.read_bytes()[8:])
    flip(tensor, -1)
    plans = replica()[0]
    assert await plans.page(names, lambda _, name: name) == (names[3:], names[:3])
    for refused in (plans.get("tensor"), replica()[0].put(large_plan(3), "tensor", replace=False)):
        with pytest.raises(StoredPlanRefused, match="digest"):
            await refused
    assert await plans.page(names, lambda _, name: name) == (names[4:], names[:4])
    await replica()[0].put(large_plan(3), "tensor", replace=True)
    assert await plans.page(names, lambda _, name: name) == (names[3:], names[:3])
    assert (await plans.get("tensor")).digest == large_plan(3).digest


@asynchronous
async def test_a_load_reserves_before_it_allocates(replica, place, monkeypatch):  # noqa: F811
    monkeypatch.setattr(plan_files, "_ROOM_SECONDS", 0)
    await store_plans(replica, "a", location=place.location)
    plans, memory, _ = replica(location=place.location)
    with Reservation(memory) as others, allocating_less_than(MIB):
        others.grow(58 * MIB)
        with pytest.raises(Busy):
            await plans.get("a")
    with allocating_less_than(5 * MIB):
        await plans.get("a")
    assert await reserved(memory) == 0
    with pytest.raises(TooLarge, match=r"Opening the plan 'a' needs 4\.0 MiB"):
        await replica(budget=3 * MIB, location=place.location)[0].get("a")


@asynchronous
async def test_a_load_waits_a_moment_for_room(replica, monkeypatch):
    monkeypatch.setattr(plan_files, "_ROOM_SECONDS", 20)
    await store_plans(replica, "a")
    plans, memory, _ = replica()
    with Reservation(memory) as others:
        others.grow(58 * MIB)
        loading = asyncio.create_task(plans.get("a"))
        await asyncio.sleep(0.1)
        assert not loading.done()
    assert (await loading).digest == large_plan().digest


@asynchronous
async def test_a_load_reserves_for_computing_constants_too(replica):
    await replica()[0].put(large_plan(mean=[0, 0], var=[1, 1]), "a", replace=False)
    with pytest.raises(TooLarge):
        await replica(budget=8 * MIB)[0].get("a")


@asynchronous
async def test_a_refused_load_keeps_no_copy_of_the_file(replica, tmp_path):
    await store_plans(replica, "a")
    flip(tmp_path / "a.safetensors", -1)
    plans = replica()[0]
    with allocating_less_than(MIB, at_peak=False), pytest.raises(StoredPlanRefused):
        await plans.get("a")


@asynchronous
async def test_a_plan_in_use_counts_once_after_the_cache_has_dropped_it(replica):
    await store_plans(replica, "abc")
    plans, memory, store = replica()
    held = [await plans.get("a") for _ in range(3)]
    assert await reserved(memory) == 0
    await plans.get("b")
    assert (set(plans.cache), await reserved(memory)) == ({"b"}, PLAN_BYTES)
    held += [await plans.get("c"), await plans.get("a")]
    assert (held[-1] is held[0], store.calls["read"], await reserved(memory)) == (True, 3, PLAN_BYTES)
    held.clear()
    assert await reserved(memory) == 0


@asynchronous
async def test_a_plan_that_was_configured_and_then_replaced_counts_while_it_runs(replica):
    plans, memory, _ = replica()
    await plans.put(large_plan(0), "a", replace=False)
    running = await plans.get("a")
    await plans.put(large_plan(1), "a", replace=True)
    assert await reserved(memory) == PLAN_BYTES
    del running
    assert await reserved(memory) == 0


@asynchronous
async def test_a_reply_made_of_a_plans_constants_keeps_it_counted(replica):
    plans, memory, _ = replica(cache_bytes=OLD.nbytes)
    await plans.put(large_plan(mean=[0, 0], var=[1, 1]), "a", replace=False)
    reply = (await plans.get("a")).optimized.constants["fused_weights"].reshape(-1).data
    await plans.delete("a")
    assert await reserved(memory) > reply.nbytes
    del reply
    assert await reserved(memory) == 0


@asynchronous
async def test_configure_does_not_load_a_large_plan_that_already_has_the_name(replica):
    await store_plans(replica, "a")
    plans, _, store = replica()
    with pytest.raises(Conflict, match="another plan"):
        await plans.put(OLD, "a", replace=False)
    await plans.put(OLD, "a", replace=True)
    assert store.calls["read"] == 0


@asynchronous
async def test_an_idle_replica_gives_back_what_an_oversized_or_forgotten_plan_takes(replica, monkeypatch):
    monkeypatch.setattr(registry, "_WATCH_SECONDS", 0.01)
    await store_plans(replica, "a")
    plans, memory, _ = replica(cache_bytes=MIB)
    cycle = [await plans.get("a")]
    cycle.append(cycle)
    del cycle
    assert await reserved(memory) == PLAN_BYTES - MIB
    idle(plans)
    watching = asyncio.create_task(plans.watch())
    while await reserved(memory):
        pass
    watching.cancel()
    assert not plans.cache


@asynchronous
async def test_a_large_plan_is_read_into_pages_of_its_own(replica, place, monkeypatch):  # noqa: F811
    monkeypatch.setattr(plan_files, "_MAPPED_FROM", MIB)
    await store_plans(replica, "ab", location=place.location)
    plans = replica(location=place.location)[0]
    with allocating_less_than(3 * MIB):
        plan = await plans.get("b")
    assert (plan.graph.constants["weights"] == 1).all()

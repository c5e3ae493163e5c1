"""Helpers that build plans and run them on a pool of devices, without a server."""

import asyncio

from normserve.codecs.limits import TensorLimits
from normserve.engine.requests.build import build_graph
from normserve.runtime.devices.execution import Job
from normserve.runtime.devices.pool import Pool
from normserve.runtime.memory import Memory, Reservation
from normserve.runtime.plan import Plan

MEMORY = Memory(2**32)


def open_pool(**options):
    pool = Pool(MEMORY, **{"threads": 2, "queue_bytes": 2**30} | options)
    for backend in options.get("enabled", ("cpu", "opencl", "gles")):
        asyncio.run(pool.settled(backend))
    return pool


def draft_of(request):
    return build_graph(request, TensorLimits(), 1024)


def plan_of(request, **options):
    draft = draft_of(request)
    assert not draft.problems, draft.problems
    return Plan(draft.graph, "auto", **options)


async def submit(pool, selector, plan, inputs, *, keep_all=False):
    """The run may overwrite `inputs`."""
    with Reservation(MEMORY) as reservation:
        return await pool.run(selector, Job(plan, plan.schedule(inputs, keep_all=keep_all), inputs), reservation)


def run(pool, selector, plan, inputs):
    result = asyncio.run(submit(pool, selector, plan, {name: array.copy() for name, array in inputs.items()}))
    return {name: result.values[value] for name, value in plan.optimized.outputs.items()}

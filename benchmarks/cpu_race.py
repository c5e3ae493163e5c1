"""Runs one job on our kernel, on the peers and beside the loop, checks every result, and times them in turns."""

import statistics
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import numba
import numpy as np

from benchmarks.cpu_jobs import aligned, noise
from benchmarks.cpu_peers import PEERS
from benchmarks.timing import interleave
from normserve.operators.accuracy import grade
from normserve.tensors import Descriptor, DType, raw_bytes

TURN_SECONDS = 0.003
CHECKED = 100_000  # About so many elements at each end of a result are compared with the definition.


def _add_one_in_place(x):
    for i in numba.prange(x.size):
        x[i] += np.float32(1)


def _add_one(x, y):
    for i in numba.prange(x.size):
        y[i] = x[i] + np.float32(1)


_LOOPS = {loop: [numba.njit(loop), numba.njit(loop, parallel=True)] for loop in (_add_one_in_place, _add_one)}


def loops(sizes, in_place):
    """The limit: plain loops that add 1 to arrays of these many bytes, on one thread and on all. The faster counts."""
    arrays = [[aligned((size // 4,), DType.FLOAT32) for _ in range(1 if in_place else 2)] for size in sizes]
    for each in arrays:
        each[0][:] = 0

    def run(loop):
        for each in arrays:
            loop(*each)

    serial, parallel = _LOOPS[_add_one_in_place if in_place else _add_one]
    return {"loop": partial(run, parallel)} | ({"serial": partial(run, serial)} if min(sizes) < 1 << 22 else {})


def _settle():
    """Waits for the last contender's threads to stop spinning, which would take a processor from the next."""
    own = str(threading.get_native_id())
    others = [task / "stat" for task in Path("/proc/self/task").glob("*") if task.name != own]
    stop = time.perf_counter() + 0.3
    with suppress(OSError):  # A thread has ended.
        while time.perf_counter() < stop and any(") R " in stat.read_text() for stat in others):
            time.sleep(0.0005)


def race(contenders, seconds):
    """Median milliseconds. A turn is a burst of calls, so that a contender has its threads awake and its data near."""
    lasted, previous = {}, None

    def burst(name):
        nonlocal previous
        if name != previous:  # The untimed call, of no use to work that is far larger than any cache.
            previous = name
            _settle()
            if lasted.get(name, 0) > 5 * TURN_SECONDS:
                return None
        times, stop = [], time.perf_counter() + TURN_SECONDS
        while (start := time.perf_counter()) < stop or not times:
            own = contenders[name]()
            times.append(own / 1e3 if type(own) is float else time.perf_counter() - start)
        lasted[name] = statistics.median(times)
        return lasted[name] * 1e3

    times = interleave({name: partial(burst, name) for name in contenders}, seconds=seconds, min_rounds=3)
    if "serial" in times:
        times["loop"] = min(times["loop"], times.pop("serial"))
    return times


def prepare(device, model, values, layout, target):
    """Our launch with its buffers bound, as a plan holds them."""
    (_, data), *rest = values.items()
    launch = device.compile(model.lower({name: Descriptor.of(value, layout) for name, value in values.items()}))
    table = model.coefficients(dict(rest), DType.of(data))
    if table is not None:
        contents, table = raw_bytes(table), device.allocate(table.nbytes)
        table.write(contents)
    inputs = [device.borrow(raw_bytes(data)), *filter(None, [table])]
    return partial(launch, inputs, [device.borrow(raw_bytes(target))])


def _checker(job, data):
    """A function of a result and a tolerance, which says whether both its ends are right."""
    model, shape = job.model, data.shape
    items = max(1, CHECKED * len(data) // data.size)
    ends = [np.s_[:items], np.s_[-items:]][: 1 + (items < len(data))]
    if job.pointwise and data[0].size > CHECKED:  # Rows of a map are independent too.
        rows = max(1, CHECKED * job.shape[2] // data[0].size)
        skip = (slice(None),) * (job.layout.channel_axis(data.ndim) == 1)
        ends = [(slice(1), *skip, slice(rows)), (slice(-1, None), *skip, slice(-rows, None))]
    references = [model.reference({"input": data[end], **job.parameters}, job.layout)["output"] for end in ends]
    return lambda result, tolerance=None: all(
        grade(result.reshape(shape)[end], reference, tolerance=tolerance).passed
        for end, reference in zip(ends, references, strict=True)
    )


def measure(device, threads, job, seconds, peers=PEERS):
    """Milliseconds by contender. `ours` runs as the service does; `apart` is out of place where that differs."""
    data, out = noise(job.stored_shape, job.dtype), aligned(job.stored_shape, job.dtype)
    right = _checker(job, data)
    contenders = {"ours": prepare(device, job.model, {"input": data, **job.parameters}, job.layout, out)}
    contenders["ours"]()
    assert right(out), f"wrong result for {job.operator} {job.label}"
    if job.in_place:
        contenders["apart"] = contenders["ours"]
        own = noise(job.stored_shape, job.dtype)
        contenders["ours"] = prepare(device, job.model, {"input": own, **job.parameters}, job.layout, own)
        contenders["ours"]()
        assert right(own), f"wrong result in place for {job.operator} {job.label}"
    contenders |= loops([data.nbytes], job.in_place)

    for name, peer in peers.items():
        try:
            run, result = peer(job, data, threads)
            found = result()
        except Exception as error:  # Each peer has kinds of its own for an operator or a dtype that it lacks.
            if job.dtype is DType.FLOAT32:
                print(f"{name} cannot run {job.operator} {job.label}: {str(error)[-200:]}", file=sys.stderr)
            continue
        if right(found, 1e-3 if job.dtype is DType.FLOAT32 else 0.1):
            contenders[name] = run
        else:
            print(f"{name} is left out: wrong result for {job.operator} {job.label}", file=sys.stderr)
    return race(contenders, seconds)

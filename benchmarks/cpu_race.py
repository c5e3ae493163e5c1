"""Runs one job through `Client.function`, on the peers and beside the loop, checks every result, and times them."""

import statistics
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path

import numba
import numpy as np

from benchmarks.cpu_jobs import aligned, inputs_of
from benchmarks.cpu_peers import IMAGE_PEERS, PEERS, from_torch, to_torch
from benchmarks.timing import interleave
from normserve.operators.accuracy import grade
from normserve.tensors import DType, Layout

TURN_SECONDS = 0.003
SERIAL = ", one thread"
CHECKED = 100_000  # About so many elements at each end of a result are compared with the definition.


def _add_one_in_place(x):
    for i in numba.prange(x.size):
        x[i] += np.float32(1)


def _add_one(x, y):
    for i in numba.prange(x.size):
        y[i] = x[i] + np.float32(1)


def _add_both_in_place(x, residual):
    for i in numba.prange(x.size):
        residual[i] += x[i]
        x[i] += np.float32(1)


def _add_both(x, residual, y, total):
    for i in numba.prange(x.size):
        total[i] = x[i] + residual[i]
        y[i] = x[i] + np.float32(1)


def _widen(x, y):
    for i in numba.prange(x.size):
        y[i] = x[i]


@cache
def _compiled(loop, parallel):
    return numba.njit(loop, parallel=parallel)


def _contenders(name, loop, arguments):
    """The loop on all threads and, for small arrays, on one. `race` keeps the faster."""

    def run(parallel):
        for each in arguments:
            _compiled(loop, parallel)(*each)

    small = min(each[0].nbytes for each in arguments) < 1 << 22
    return {name: partial(run, True)} | ({name + SERIAL: partial(run, False)} if small else {})


def _zeros(nbytes, dtype=np.float32):
    array = aligned((nbytes,), DType.UINT8).view(dtype)
    array[:] = 0
    return array


def copying_loop(sizes):
    """The limit: a plain loop that adds 1 to arrays of these many bytes, out of place."""
    return _contenders("loop", _add_one, [(_zeros(size), _zeros(size)) for size in sizes])


def _loops(job):
    """Plain loops that move the same bytes as the job."""
    nbytes, output = job.inputs["input"].nbytes, job.outputs["output"]
    if output.nbytes != nbytes:
        arrays = _zeros(nbytes, np.uint8), _zeros(output.nbytes, f"u{output.dtype.itemsize}")
        return _contenders("loop", _widen, [arrays])
    apart, in_place = (_add_both, _add_both_in_place) if job.residual else (_add_one, _add_one_in_place)
    count = len(job.inputs)
    arrays = [_zeros(nbytes) for _ in range(2 * count)]
    found = _contenders("loop", apart, [arrays])
    return found | _contenders("loop in place", in_place, [arrays[:count]]) if job.in_place else found


def _settle():
    """Waits for the last contender's threads to stop spinning, which would take a processor from the next."""
    own = str(threading.get_native_id())
    others = [task / "stat" for task in Path("/proc/self/task").glob("*") if task.name != own]
    stop = time.perf_counter() + 0.3
    with suppress(OSError):  # A thread has ended.
        while time.perf_counter() < stop and any(") R " in stat.read_text() for stat in others):
            time.sleep(0.0005)


def describe(client):
    """The processor, the threads and the versions, for the head of a report."""
    device, packages = client.devices()[0], {"Numba": "numba", "OpenVINO": "openvino", "ONNX Runtime": "onnxruntime"}
    packages |= {"PyTorch": "torch", "OpenCV": "opencv-python-headless"}
    versions = ", ".join(f"{name} {version(packages[name])}" for name in ("Numba", *IMAGE_PEERS))
    return f"{device['name']}, {device['details']['vectors']}, {device['details']['threads']} threads. {versions}."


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
            del own  # A result that lived through the next call would double the memory that the caches must hold.
        lasted[name] = statistics.median(times)
        return lasted[name] * 1e3

    times = interleave({name: partial(burst, name) for name in contenders}, seconds=seconds, min_rounds=3)
    return {name: min(ms, times.get(f"{name}{SERIAL}", ms)) for name, ms in times.items()}


def _checker(job, inputs):
    """A function of results and a tolerance, which says whether both ends of each are right."""
    data, model, outputs = inputs[0], job.model, job.outputs
    items = max(1, CHECKED * len(data) // data.size)
    ends = [np.s_[:items], np.s_[-items:]][: 1 + (items < len(data))]
    if job.pointwise and data[0].size > CHECKED:  # Rows of a map are independent too.
        rows = max(1, CHECKED * job.shape[2] // data[0].size)
        skip = (slice(None),) * (job.layout.channel_axis(data.ndim) == 1)
        ends = [(slice(1), *skip, slice(rows)), (slice(-1, None), *skip, slice(-rows, None))]

    def reference(end):
        values = {slot: tensor.to_real(x[end]) for (slot, tensor), x in zip(job.inputs.items(), inputs, strict=True)}
        return model.reference(values | job.parameters, job.layout)

    references = [(end, reference(end)) for end in ends]
    return lambda results, tolerance=None: all(
        grade(result.reshape(tensor.shape)[end], right[slot], 0.0, tolerance, tensor.quantization).passed
        for result, (slot, tensor) in zip(results, outputs.items(), strict=True)
        for end, right in references
    )


def measure(client, job, seconds, peers=PEERS, *, loops=True, on_tensors=False):
    """Milliseconds by contender. `ours` is `Client.function` with a new output, and `in place` gives it `out`.

    `loops` adds the plain loops and the run in place. With `on_tensors`, our function gets PyTorch's tensors.
    """
    inputs, threads = inputs_of(job), client.info()["threads"]
    right, given = _checker(job, inputs), inputs
    # PyTorch has no NHWC shapes, but only channels-last views of NCHW ones.
    function = (replace(job, layout=Layout.NCHW) if on_tensors else job).function(client)
    if on_tensors:
        given = [to_torch(job, array) for array in inputs]

    def call_on(arrays, **out):
        return partial(function, arrays[0], **({"residual": arrays[1]} if job.residual else {}), **out)

    contenders = {"ours": call_on(given)}
    for _ in range(2):  # The second call is the kind that is timed.
        found = contenders["ours"]().values() if job.residual else [contenders["ours"]()]
        found = map(from_torch, found, job.outputs.values()) if on_tensors else found
        assert right(found), f"wrong result for {job.operator} {job.label}"
    if loops and job.in_place:
        own = inputs_of(job)
        contenders["in place"] = call_on(own, out=dict(zip(job.outputs, own, strict=True)) if job.residual else own[0])
        contenders["in place"]()
        assert right(own), f"wrong result in place for {job.operator} {job.label}"
    contenders |= _loops(job) if loops else {}

    exact = job.outputs["output"].dtype is DType.FLOAT32
    for name, peer in peers.items():
        try:
            run, results = peer(job, inputs, threads)
            found = list(results())
        except Exception as error:  # Each peer has kinds of its own for an operator or a dtype that it lacks.
            if exact or job.quantization:
                print(f"{name} cannot run {job.operator} {job.label}: {str(error)[-200:]}", file=sys.stderr)
            continue
        if right(found, 1e-3 if exact else 0.1):
            contenders[name] = run
        else:
            print(f"{name} is left out: wrong result for {job.operator} {job.label}", file=sys.stderr)
    return race(contenders, seconds)

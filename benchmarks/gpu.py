"""The OpenCL kernels beside a device copy, PyTorch, torch.compile and cuDNN; and whole trips from host to host.

python -m benchmarks.gpu [batch] [lrn] [statistics] [images] [residuals] [int8] [trips] [shared] [--compile]
"""

import argparse
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from benchmarks import gpu_peers
from benchmarks.arguments import chosen, parse
from benchmarks.gpu_cases import SECTIONS, Loaded, upload
from benchmarks.timing import interleave, print_table
from normserve.backends import discover
from normserve.backends.base import BackendAbsent
from normserve.tensors import raw_bytes

SECONDS = 0.15
SPIN = """kernel void spin(global float *never) {
    float x = get_global_id(0);
    for (int i = 0; i < 100000; i++) x = 0.5f * x + 1.0f;
    if (x < 0.0f) *never = x;
}"""
"""Keeps the GPU busy while the host queues the work, as for the peers. From idle, any kernel takes 4 µs longer."""


def elapsed(events):
    events[-1].wait()
    return (events[-1].profile.end - events[0].profile.start) / 1e6


def kernel_row(device, case, compiled):
    import pyopencl as cl

    spin = partial(cl.Program(device.queue.context, SPIN).build().spin, device.queue, (1,), (1,), None)

    def ours():
        spin()
        loaded.launch(loaded.inputs, loaded.outputs)
        return elapsed(device.events)

    def copy():
        spin()
        target, source = loaded.copy_target.memory, loaded.copy_source.memory
        return elapsed([cl.enqueue_copy(device.queue, target, source, byte_count=loaded.copy_bytes)])

    with Loaded(device, case) as loaded:
        peers = gpu_peers.contenders(case, loaded.streamed, loaded.results, compiled)
        ms = interleave({"ours": ours, "copy": copy, **peers}, seconds=SECONDS)
    ratios = [f"{ms[name] / ms['ours']:.2f}×" if name in ms else None for name in gpu_peers.NAMES]
    return *case.cells, ms["ours"], ms["copy"], f"{ms['copy'] / ms['ours']:.1%}", *ratios


def trip_row(device, items, pinned, jobs):
    """`jobs` threads each upload, compute in place and download, against the driver's copies of pinned memory."""
    import pyopencl as cl

    case = SECTIONS["batch"][0].with_batch(items)
    data, launch = case.streamed["input"], device.compile(case.operator.lower(case.tensors))
    table = upload(device, case.operator.coefficients(case.parameters, case.dtype))
    make = device.pin if pinned else partial(np.empty, dtype=np.uint8)
    hosts = [(make(data.nbytes), make(data.nbytes)) for _ in range(jobs)]
    for request, _ in hosts:
        request[:] = raw_bytes(data)
    repeats = 8

    def trips(host):
        for _ in range(repeats):
            buffer = upload(device, host[0])
            launch([buffer, table], [buffer])
            buffer.read(host[1])
            buffer.release()

    def ours():
        start = time.perf_counter()
        list(threads.map(trips, hosts))
        return (time.perf_counter() - start) * 1e3 / (repeats * jobs)

    bare, memory = device.pin(data.nbytes), device.allocate(data.nbytes)

    def limit():
        up = elapsed([cl.enqueue_copy(device.queue, memory.memory, bare)])
        return up + elapsed([cl.enqueue_copy(device.queue, bare, memory.memory)])

    with ThreadPoolExecutor(jobs) as threads:
        ms = interleave({"ours": ours, "limit": limit}, seconds=SECONDS, min_rounds=3)
    for _, reply in hosts:
        case.check({"input": data}, {"output": reply.view(data.dtype).reshape(data.shape)})
    rate, share = 2 * data.nbytes / ms["ours"] / 1e6, f"{ms['limit'] / ms['ours']:.0%}"
    return data.nbytes / 1e6, "pinned" if pinned else "pageable", jobs, ms["ours"], rate, ms["limit"], share


def shared_row(device, items):
    """A whole job on the host's arrays where they lie, against one that copies them in and out."""
    case = SECTIONS["batch"][0].with_batch(items)
    with Loaded(device, case) as loaded:
        request, reply = raw_bytes(loaded.streamed["input"]), raw_bytes(loaded.results["output"])

        def copied():
            loaded.inputs[0].write(request)
            loaded.launch(loaded.inputs, loaded.outputs)
            loaded.outputs[0].read(reply)

        def borrowed():
            loaded.launch([device.borrow(request), loaded.inputs[1]], [device.borrow(reply)])

        def kernel():
            loaded.launch(loaded.inputs, loaded.outputs)
            device.finish()

        ms = interleave({"borrowed": borrowed, "copied": copied, "kernel": kernel})
        reply[:] = 0
        borrowed()
        case.check(loaded.streamed, loaded.results)
    return request.size / 1e6, ms["borrowed"], ms["copied"], ms["kernel"]


def open_first():
    """The first device, with a queue that records times, and whether it is emulated."""
    adapter = discover("opencl", os.cpu_count())[0]
    import pyopencl as cl

    device = adapter.open()
    device.queue = cl.CommandQueue(device.queue.context, properties=cl.command_queue_properties.PROFILING_ENABLE)
    print(f"\n## {adapter.name}, driver {adapter.details['driver']}{gpu_peers.versions()}")
    return device, adapter.emulated


def main():
    known = [*SECTIONS, "trips", "shared"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true", help="also time torch.compile, which takes seconds a row")
    options = parse(parser, known)
    try:
        device, emulated = open_first()
    except BackendAbsent:
        return print("\nOpenCL lists no device, so its tables are left out.")
    shares_memory = device.borrow(np.zeros(64, np.uint8)) is not None
    for section in chosen(options, known):
        if section == "shared":
            if shares_memory:
                header = ["MB", "where it lies", "copied in and out", "kernel only"]
                table = (shared_row(device, items) for items in (1, 8, 32))
                print_table("Memory shared with the host: batch norm + ReLU, ms", header, table)
        elif emulated or (shares_memory and section == "trips"):
            print(f"\nThe section {section} is left out: this device cannot show it.")
        elif section == "trips":
            header = ["MB", "host memory", "jobs at once", "ms a job", "GB/s", "pinned up + down, ms", "of that rate"]
            ways = (True, 1), (True, device.concurrent_jobs), (False, 1)
            table = (trip_row(device, items, *way) for items in (1, 8, 64) for way in ways)
            print_table("Host to host: batch norm + ReLU", header, table)
        else:
            header = ["work", "shape", "input", "ms", "copy, ms", "of a copy", *gpu_peers.NAMES]
            table = (kernel_row(device, case, options.compile) for case in SECTIONS[section])
            print_table(f"Kernel only: {section} (a peer's column is its time over ours)", header, table)


if __name__ == "__main__":
    main()

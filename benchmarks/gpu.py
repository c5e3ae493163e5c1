"""The OpenCL kernels beside a device copy, PyTorch, torch.compile and cuDNN; and whole trips from host to host.

python -m benchmarks.gpu [batch] [lrn] [statistics] [trips] [--compile]
"""

import argparse
import math
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np

from benchmarks import gpu_peers
from benchmarks.timing import interleave, print_table
from normserve.backends import discover
from normserve.backends.base import BackendAbsent
from normserve.operators import OPERATORS
from normserve.operators.accuracy import grade
from normserve.tensors import Descriptor, DType, Layout, raw_bytes

DTYPES = DType.FLOAT32, DType.FLOAT16
SECONDS = 0.15


@dataclass
class Case:
    label: str
    name: str
    logical: tuple
    """The shape with channels first."""
    layout: Layout = Layout.NCHW
    attributes: dict = field(default_factory=dict)

    def __post_init__(self):
        self.operator = OPERATORS[self.name](**self.attributes)
        first, channels, *rest = self.logical
        self.shape = self.logical if self.layout is Layout.NCHW else (first, *rest, channels)
        random = np.random.default_rng(1)
        self.parameters = {slot.name: random.uniform(0.5, 2, channels).astype("f4") for slot in self.operator.slots[1:]}

    def data(self, dtype):
        return noise(dtype)[: math.prod(self.shape)].reshape(self.shape)

    def kernel(self, dtype):
        tensors = {slot: Descriptor.of(value) for slot, value in self.parameters.items()}
        return self.operator.lower({"input": Descriptor(self.shape, dtype, self.layout), **tensors})

    def check(self, data, result):
        """Items of a batch are independent, so three of them stand for the rest."""
        items = [0, len(data) // 2, -1]
        values = {"input": data[items], **self.parameters}
        reference = self.operator.reference(values, self.layout)["output"]
        if not grade(result[items], reference, self.operator.shift(values, self.layout)).passed:
            raise SystemExit(f"wrong result: {self.label} {self.shape} {data.dtype}")


def both_layouts(label, name, shapes, **attributes):
    return [Case(label, name, shape, layout, attributes) for shape in shapes for layout in Layout]


def lrn(type, beta, shapes):
    attributes = {"size": 5, "alpha": 1e-2, "beta": beta, "type": type}
    return both_layouts(f"{type}, beta {beta}", "local_response_normalization", shapes, **attributes)


def rows(label, name, shapes, **attributes):
    return [Case(label, name, shape, attributes=attributes) for shape in shapes]


RESNET, ALEXNET = (128, 256, 56, 56), (256, 96, 55, 55)
SECTIONS = {
    "batch": both_layouts(
        "batch norm + ReLU",
        "batch_normalization",
        [RESNET, ALEXNET, (1024, 2048, 7, 7), (512, 3, 224, 224)],
        epsilon=1e-5,
        activation="relu",
    ),
    "lrn": [
        *lrn("cross_map", 0.75, [RESNET, ALEXNET]),
        *lrn("cross_map", 0.6, [RESNET]),
        *lrn("in_map_1d", 0.75, [RESNET, ALEXNET]),
        *lrn("in_map_2d", 0.75, [RESNET, ALEXNET]),
    ],
    "statistics": [
        *rows("layer", "layer_normalization", [(65536, 768), (2**20, 64), (16384, 4096), (64, 2**20)], epsilon=1e-5),
        *rows("RMS", "rms_normalization", [(65536, 768), (16384, 4096)], epsilon=1e-5),
        *rows("L2", "l2_normalization", [(65536, 768), RESNET], axis=1),
        *both_layouts("instance", "instance_normalization", [RESNET, ALEXNET], epsilon=1e-5),
        *both_layouts("group, 32", "group_normalization", [(64, 320, 64, 64)], epsilon=1e-5, groups=32),
    ],
}


@cache
def noise(dtype):
    if dtype is not DType.FLOAT32:
        return dtype.round(noise(DType.FLOAT32))
    size = max(math.prod(case.shape) for cases in SECTIONS.values() for case in cases)
    return np.random.default_rng(0).standard_normal(size, np.float32)


def upload(device, array):
    if array is None:
        return None
    buffer = device.allocate(array.nbytes)
    buffer.write(raw_bytes(array))
    return buffer


def elapsed(events):
    events[-1].wait()
    return (events[-1].profile.end - events[0].profile.start) / 1e6


def kernel_row(device, case, dtype, compiled):
    import pyopencl as cl

    data, launch = case.data(dtype), device.compile(case.kernel(dtype))
    source, target = upload(device, data), device.allocate(data.nbytes)
    table = upload(device, case.operator.coefficients(case.parameters, dtype))

    def ours():
        launch([source, *filter(None, [table])], [target])
        return elapsed(device.events)

    def copy():
        return elapsed([cl.enqueue_copy(device.queue, target.memory, source.memory, byte_count=data.nbytes)])

    ours()
    result = np.empty_like(data)
    target.read(raw_bytes(result))
    case.check(data, result)
    ms = interleave({"ours": ours, "copy": copy, **gpu_peers.contenders(case, data, result, compiled)}, seconds=SECONDS)
    for buffer in filter(None, (source, target, table)):
        buffer.release()
    peers = [f"{ms[name] / ms['ours']:.2f}×" if name in ms else None for name in gpu_peers.NAMES]
    where = "×".join(map(str, case.logical)), case.layout if len(case.shape) > 2 else "", dtype
    return case.label, *where, ms["ours"], ms["copy"], f"{ms['copy'] / ms['ours']:.1%}", *peers


def trip_row(device, items, pinned, jobs):
    """`jobs` threads each upload, compute in place and download, against the driver's copies of pinned memory."""
    import pyopencl as cl

    dtype, like = DType.FLOAT32, SECTIONS["batch"][0]
    case = Case(like.label, like.name, (items, *RESNET[1:]), attributes=like.attributes)
    data, launch = case.data(dtype), device.compile(case.kernel(dtype))
    table = upload(device, case.operator.coefficients(case.parameters, dtype))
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
        case.check(data, reply.view(dtype.numpy).reshape(data.shape))
    rate, share = 2 * data.nbytes / ms["ours"] / 1e6, f"{ms['limit'] / ms['ours']:.0%}"
    return data.nbytes / 1e6, "pinned" if pinned else "pageable", jobs, ms["ours"], rate, ms["limit"], share


def open_gpu():
    """The first GPU, with a queue that records times; or None."""
    try:
        adapter = discover("opencl", os.cpu_count())[0]
    except BackendAbsent:
        return None
    if adapter.emulated:
        return None
    import pyopencl as cl

    device = adapter.open()
    device.queue = cl.CommandQueue(device.queue.context, properties=cl.command_queue_properties.PROFILING_ENABLE)
    print(f"\n## {adapter.name}, driver {adapter.details['driver']}{gpu_peers.versions()}")
    return device


def main():
    known = [*SECTIONS, "trips"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(known)}; all by default")
    parser.add_argument("--compile", action="store_true", help="also time torch.compile, which takes seconds a row")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(known):
        parser.error(f"no section {', '.join(unknown)}; choose from {', '.join(known)}")
    if not (device := open_gpu()):
        return print("\nOpenCL lists no GPU, so its tables are left out.")
    for section in options.sections or known:
        if section == "trips":
            header = ["MB", "host memory", "jobs at once", "ms a job", "GB/s", "pinned up + down, ms", "of that rate"]
            ways = (True, 1), (True, device.workers), (False, 1)
            table = (trip_row(device, items, *way) for items in (1, 8, 64) for way in ways)
            print_table("Host to host: batch norm + ReLU", header, table)
        else:
            header = ["work", "shape", "layout", "dtype", "ms", "copy, ms", "of a copy", *gpu_peers.NAMES]
            table = (kernel_row(device, case, dtype, options.compile) for case in SECTIONS[section] for dtype in DTYPES)
            print_table(f"Kernel only: {section} (a peer's column is its time over ours)", header, table)


if __name__ == "__main__":
    main()

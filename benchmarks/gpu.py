"""`Client.function` on pyopencl arrays, beside a device copy, PyTorch, torch.compile and cuDNN, by the wall clock."""

import argparse
from functools import partial

import numpy as np
import pyopencl as cl
from pyopencl.array import to_device
from pyopencl.tools import ImmediateAllocator, MemoryPool

from benchmarks import gpu_peers
from benchmarks.arguments import chosen, parse
from benchmarks.gpu_cases import SECTIONS
from benchmarks.timing import in_bursts, interleave, print_table
from normserve.client import Client

SECONDS = 0.1
NOISE = np.random.default_rng(0).integers(256, size=2**22 + 15, dtype=np.uint8)


class Bench:
    def __init__(self, client, listed, compiled):
        devices = (device for platform in cl.get_platforms() for device in platform.get_devices())
        self.queue = cl.CommandQueue(cl.Context([next(d for d in devices if d.name.strip() == listed["name"])]))
        self.client, self.emulated, self.compiled = client, listed["emulated"], compiled
        self.pool = MemoryPool(ImmediateAllocator(self.queue))

    def upload(self, array, allocator):
        """It goes as unsigned integers, since pyopencl cannot copy bfloat16."""
        return to_device(self.queue, array.view(f"u{array.itemsize}"), allocator).view(array.dtype)

    def load(self, case, streamed):
        """Runs the case once and checks it. Returns its function, its arrays on the device, and its results."""
        function = self.client.function(case.configure(self.client))
        arrays = {slot: self.upload(array, self.pool) for slot, array in streamed.items()}
        found = function(**arrays) if case.residual else {"output": function(**arrays)}
        results = {
            name: array.view(f"u{array.dtype.itemsize}").get().view(array.dtype) for name, array in found.items()
        }
        case.check(streamed, results)
        return function, arrays, results

    def copy(self, nbytes):
        source, target = self.upload(np.resize(NOISE, nbytes), self.pool), self.pool(nbytes)
        return partial(cl.enqueue_copy, self.queue, target, source.data, byte_count=nbytes)

    def calls(self):
        """Each way to call a function, from 4 KB to 411 MB: in a burst, and with a wait after every call."""

        def rows():
            layer = SECTIONS["batch"][0]
            small = SECTIONS["statistics"][0].with_batch(1)
            for case in small, *(layer.with_batch(batch) for batch in (1, 8, 128)[: 2 if self.emulated else 3]):
                streamed = case.streamed
                function, arrays, _ = self.load(case, streamed)
                x, plain = arrays["input"], self.upload(streamed["input"], None)
                pairs = {
                    "`function(x)`, with a memory pool": (partial(function, x), self.copy(x.nbytes)),
                    "`function(x, out=y)`": (partial(function, x, out=x.copy()), self.copy(x.nbytes)),
                    "`function(x)`, with no pool, beside `x.copy()`": (partial(function, plain), plain.copy),
                }
                for name, pair in pairs.items():
                    row = [x.nbytes / 1e6, name]
                    for burst in 20, 1:
                        timed = [in_bursts(call, self.queue.finish, burst) for call in pair]
                        ours, copy = interleave(dict(enumerate(timed)), seconds=SECONDS).values()
                        row += ours, f"{copy / ours:.1%}"
                    yield row

        header = ["MB", "call", "ms in a burst", "of a copy", "ms with a wait", "of a copy"]
        print_table("Calls on pyopencl arrays", header, rows())

    def kernel_row(self, case):
        case = case.with_batch(max(1, case.logical[0] // 64)) if self.emulated else case
        streamed = case.streamed
        function, arrays, results = self.load(case, streamed)
        ours = {"ours": partial(function, **arrays), "copy": self.copy(case.copy_bytes)}
        contenders = {name: in_bursts(call, self.queue.finish) for name, call in ours.items()}
        contenders |= gpu_peers.contenders(case, streamed, results, self.compiled)
        ms = interleave(contenders, seconds=SECONDS, min_rounds=3)
        self.pool.free_held()
        ratios = [f"{ms[name] / ms['ours']:.2f}×" if name in ms else None for name in gpu_peers.NAMES]
        return *case.cells, ms["ours"], ms["copy"], f"{ms['copy'] / ms['ours']:.1%}", *ratios


def main():
    known = ["calls", *SECTIONS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true", help="also time torch.compile, which takes seconds a row")
    options = parse(parser, known)
    with Client.in_process(backends="cpu,opencl", request_seconds=300, memory_budget="16GiB") as client:
        if not (listed := [device for device in client.devices() if device["backend"] == "opencl"]):
            return print("\nOpenCL lists no device, so its tables are left out.")
        bench = Bench(client, listed[0], options.compile)
        print(f"\n## {listed[0]['name']}, driver {listed[0]['details']['driver']}{gpu_peers.versions()}")
        for section in chosen(options, known):
            if section == "calls":
                bench.calls()
            elif bench.emulated and not options.sections:
                print(f"\nThe section {section} is left out, since the device is emulated. Name it to run it anyway.")
            else:
                header = ["work", "shape", "input", "ms", "copy, ms", "of a copy", *gpu_peers.NAMES]
                table = map(bench.kernel_row, SECTIONS[section])
                print_table(f"{section}, in bursts (a peer's column is its time over ours)", header, table)


if __name__ == "__main__":
    main()

"""`Client.function` on the CPU, beside its peers and a plain loop that moves the same bytes, with equal threads."""

import argparse
import itertools
import re
import time
import tracemalloc
from collections import defaultdict
from functools import partial
from statistics import median

import numba

from benchmarks import cpu_jobs as jobs
from benchmarks import layers
from benchmarks.arguments import chosen, parse
from benchmarks.avx2 import hold_to_avx2
from benchmarks.cpu_peers import IMAGE_PEERS, PEERS
from benchmarks.cpu_race import copying_loop, describe, measure, race
from benchmarks.timing import print_table
from normserve.client import Client
from normserve.operators import OPERATORS
from normserve.operators.accuracy import grade
from normserve.runtime.host import usable_processors
from normserve.tensors import DType, Layout

DTYPES = DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16
NHWC = Layout.NHWC


def headline():
    yield "batch norm + ReLU", jobs.batch_norm((32, 256, 56, 56), relu=True)
    yield "LRN size 5", jobs.lrn((64, 96, 55, 55), "cross_map", 0.75)
    yield "layer norm", jobs.layer_norm((4096, 768))
    for layout in Layout:
        yield "group norm, 32 groups", jobs.group_norm((2, 320, 64, 64), layout=layout)


def batch_norm():
    """Each combination takes every sixth layer, and starts at another one, so that every layer is measured twice."""
    every_layer = [(network, shape) for network, shapes in layers.BATCH_NORM.items() for shape in shapes]
    for index, (batch, dtype, layout) in enumerate(itertools.product((1, 32), DTYPES, Layout)):
        for network, shape in every_layer[index % 6 :: 6]:
            yield network, jobs.batch_norm((batch, *shape), dtype=dtype, layout=layout)


def lrn():
    shapes = [(1, *shape) for shapes in layers.LRN.values() for shape in shapes] + [(16, 96, 55, 55)]
    windows = "cross_map", "in_map_1d", "in_map_2d"
    for index, (window, layout, beta) in enumerate(itertools.product(windows, Layout, (0.75, 0.6))):
        for shape in shapes[index % 3 :: 3]:
            yield f"{window}, beta {beta}", jobs.lrn(shape, window, beta, layout=layout)


def statistics():
    for shape in (4096, 768), (128, 768), (65536, 64), (512, 4096), (3, 2_000_000):
        yield "layer", jobs.layer_norm(shape)
        yield "RMS", jobs.rms_norm(shape)
        yield "L2", jobs.l2_norm(shape)
    yield "L2 over channels", jobs.l2_norm((4, 512, 38, 38), axis=1)
    for layout, shape in itertools.product(Layout, [(2, 320, 64, 64), (32, 512, 7, 7), (1, 64, 256, 256)]):
        yield "group", jobs.group_norm(shape, layout=layout)
        yield "instance", jobs.instance_norm(shape, layout=layout)
    for dtype in DTYPES[1:]:
        yield "layer", jobs.layer_norm((4096, 768), dtype=dtype)
        yield "group", jobs.group_norm((2, 320, 64, 64), dtype=dtype)


def activations():
    for shape, name in itertools.product([(128, 3072), (4096, 3072)], jobs.ACTIVATIONS):
        yield name, jobs.activation(shape, name)


def images():
    for dtype in DTYPES[:2]:
        yield "image", jobs.image((128, 3, 224, 224), dtype)


def residuals():
    for dtype in DType.FLOAT32, DType.BFLOAT16:
        yield "add + RMS", jobs.with_residual(jobs.rms_norm((4096, 4096), dtype=dtype))
        yield "add + layer", jobs.with_residual(jobs.layer_norm((4096, 4096), dtype=dtype))


def integers():
    for name in "logistic", "gelu":
        yield name, jobs.quantized(jobs.activation((4096, 3072), name))
    yield "layer", jobs.quantized(jobs.layer_norm((4096, 768)))


def _percent(share):
    return share and f"{share:.0%}"


class Bench:
    def __init__(self, client, options):
        self.client, self.options = client, options

    def measure(self, job, seconds, peers):
        return measure(self.client, job, seconds * self.options.patience, peers)

    def against_peers(self, title, work, seconds, peers=PEERS, medians=False):
        """A peer does not overwrite its input, so it is compared with our new output. Each way has its own loop."""
        peers, leads, shares = {} if self.options.no_peers else peers, [], defaultdict(list)

        def rows():
            for name, job in work():
                if re.search(self.options.match, label := f"{name} {job.label}"):
                    times = self.measure(job, seconds, peers)
                    theirs = [times.get(peer) for peer in peers]
                    lead = min(filter(None, theirs)) / times["ours"] if any(theirs) else None
                    leads.append((lead, label))
                    share, in_place = times["loop"] / times["ours"], times.get("in place")
                    share_in_place = in_place and times["loop in place"] / in_place
                    shares[f"{job.dtype} {job.layout}, batch {job.shape[0]}"].append((share, share_in_place))
                    yield label, times["ours"], _percent(share), *theirs, lead, in_place, _percent(share_in_place)

        header = ["ms", "new output", "of its loop", *peers, "× best peer", "in place", "of its loop"]
        print_table(title, header, rows())
        if compared := [row for row in leads if row[0]]:
            lost = "; ".join(label for lead, label in compared if lead < 1) or "none"
            print(f"\nOf {len(compared)} rows, a peer is faster on: {lost}. The least lead is {min(compared)[0]:.2f}×.")
        if medians:
            header = ["share of the loop", "new output: median", "least", "in place: median", "least"]
            summary = (
                (group, *(_percent(pick(way)) for way in zip(*found, strict=True) for pick in (median, min)))
                for group, found in shares.items()
            )
            print_table(f"{title}, summed up", header, summary)

    def fuse(self):
        """Every convolution of ResNet-50, with weights and statistics given at each call."""
        fields = {"epsilon": jobs.EPSILON, "weights_format": "OIHW"}
        vectors = {slot: {"shape": [-1]} for slot in ("mean", "var", "gamma", "beta")}
        plan = self.client.configure("fuse_batch_normalization", weights={"shape": [-1] * 4}, **vectors, **fields)
        fuse, shapes = self.client.function(plan), layers.resnet50_weights()
        convolutions = [(jobs.noise(shape, DType.FLOAT32), jobs.vectors(shape[0], *vectors)) for shape in shapes]
        model = OPERATORS["fuse_batch_normalization"](**fields)
        for weights, parameters in convolutions:
            expected = model.reference({"weights": weights, **parameters}, Layout.NCHW)["fused_weights"]
            assert grade(fuse(weights, **parameters)["fused_weights"], expected).passed
        copies = [weights.copy() for weights, _ in convolutions]

        def ours():
            for weights, parameters in convolutions:
                fuse(weights, **parameters)

        def in_place():
            for copy, (weights, _) in zip(copies, convolutions, strict=True):
                copy[...] = weights
            start = time.perf_counter()
            for copy, (_, parameters) in zip(copies, convolutions, strict=True):
                fuse(copy, **parameters, out={"fused_weights": copy})
            return (time.perf_counter() - start) * 1e3

        contenders = {"ours": ours, "in place": in_place} | copying_loop([w.nbytes for w, _ in convolutions])
        if "PyTorch" in PEERS and not self.options.no_peers:
            import torch

            torch.set_num_threads(self.options.threads)
            tensors = [[torch.from_numpy(each) for each in (w, *p.values())] for w, p in convolutions]

            def pytorch():
                for weights, mean, var, gamma, beta in tensors:
                    torch.nn.utils.fusion.fuse_conv_bn_weights(weights, None, mean, var, jobs.EPSILON, gamma, beta)

            contenders["PyTorch"] = pytorch
        times = race(contenders, 2 * self.options.patience)
        peer = times.get("PyTorch")
        row = "ResNet-50", times["ours"], times["in place"], times["loop"], peer, peer and peer / times["ours"]
        print_table("Fuse", ["ms", "new outputs", "in place", "loop", "PyTorch", "× PyTorch"], [row])

    def bandwidth(self):
        def rows():
            for power in range(12, 30, 2):
                positions = 2**power // 4 // 16
                shape = (max(1, positions // 4096), 16, min(positions, 4096) // 8, 8)
                row = [2**power]
                for job in jobs.batch_norm(shape, relu=True), jobs.lrn(shape, "cross_map", 0.75):
                    times = self.measure(job, 0.2, {})
                    names = ("in place", "loop in place") if job.in_place else ("ours", "loop")
                    row += [2 * 2**power / times[name] / 1e6 for name in names]
                yield row

        header = ["bytes", "batch norm + ReLU", "loop, in place", "LRN", "loop, out of place"]
        print_table("Bandwidth against size, GB/s read and written", header, rows())

    def scaling(self):
        def rows():
            for name, make in {
                "batch norm": lambda n: jobs.batch_norm((16 * n, 256, 56, 56)),
                "LRN, in_map_2d": lambda n: jobs.lrn((1, 4 * n, 1800, 1800), "in_map_2d", 0.75),
                "layer norm": lambda n: jobs.layer_norm((16384 * n, 768)),
                "instance norm, NHWC": lambda n: jobs.instance_norm((1, 64, 400 * n, 500), layout=NHWC),
            }.items():
                runs, peaks = {}, []
                for factor in 1, 10:
                    job = make(factor)
                    (x,), (out,) = jobs.inputs_of(job), jobs.empty_outputs(job)
                    runs[factor] = partial(job.function(self.client), x, out=out)
                    runs[factor]()
                    tracemalloc.start()  # It sees all that a kernel uses, but for a fixed part of the stack.
                    runs[factor]()
                    peaks.append(tracemalloc.get_traced_memory()[1] / 1024)
                    tracemalloc.stop()
                times = race(runs, 0.5 * self.options.patience)
                yield name, out.nbytes / 1e7, times[1], times[10], times[10] / times[1], *peaks

        header = ["work", "MB", "ms", "ms at 10×", "ratio", "KiB beside the tensors", "KiB at 10×"]
        print_table("Ten times the size", header, rows())


SECTIONS = {
    "headline": partial(Bench.against_peers, title="Headline", work=headline, seconds=1),
    "batch-norm": partial(Bench.against_peers, title="Batch norm", work=batch_norm, seconds=0.1, medians=True),
    "fuse": Bench.fuse,
    "lrn": partial(Bench.against_peers, title="Local response normalization, size 5", work=lrn, seconds=0.15),
    "statistics": partial(Bench.against_peers, title="Statistics from the input", work=statistics, seconds=0.3),
    "activations": partial(Bench.against_peers, title="Activations", work=activations, seconds=0.3),
    "images": partial(Bench.against_peers, title="Images, to NCHW", work=images, seconds=1, peers=IMAGE_PEERS),
    "residuals": partial(Bench.against_peers, title="Residuals", work=residuals, seconds=1),
    "integers": partial(Bench.against_peers, title="int8 to int8", work=integers, seconds=0.5),
    "bandwidth": Bench.bandwidth,
    "scaling": Bench.scaling,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", default="", help="only the rows that this regular expression finds")
    parser.add_argument("--threads", type=int, default=usable_processors())
    parser.add_argument("--patience", type=float, default=1, help="a factor on the time spent on each row")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--avx2", action="store_true", help="hold all but ONNX Runtime, which cannot be, to AVX2")
    options = parse(parser, SECTIONS)
    if options.avx2:
        hold_to_avx2()

    numba.set_num_threads(options.threads)
    with Client.in_process(backends="cpu", threads=options.threads, request_seconds=300) as client:
        print(f"## CPU kernels\n\n{describe(client)}")
        bench = Bench(client, options)
        for section in chosen(options, SECTIONS):
            SECTIONS[section](bench)


if __name__ == "__main__":
    main()

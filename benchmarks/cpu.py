"""The CPU kernels beside OpenVINO, ONNX Runtime, PyTorch and a loop that only adds 1, all with the same threads."""

import argparse
import itertools
import re
import time
import tracemalloc
from functools import partial
from importlib.metadata import version

import numba

from benchmarks import cpu_jobs as jobs
from benchmarks import layers
from benchmarks.cpu_peers import PEERS
from benchmarks.cpu_race import loops, measure, prepare, race
from benchmarks.timing import print_table
from normserve.backends import discover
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
    yield "group norm, 32 groups", jobs.group_norm((2, 320, 64, 64))


def batch_norm():
    for dtype, layout, batch in itertools.product(DTYPES, Layout, (1, 32)):
        for network, shapes in layers.BATCH_NORM.items():
            for shape in shapes:
                yield network, jobs.batch_norm((batch, *shape), dtype=dtype, layout=layout)


def lrn():
    shapes = [(1, *shape) for shapes in layers.LRN.values() for shape in shapes] + [(16, 96, 55, 55)]
    for window, layout, beta in itertools.product(("cross_map", "in_map_1d", "in_map_2d"), Layout, (0.75, 0.6)):
        for shape in shapes:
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


class Bench:
    def __init__(self, device, options):
        self.device, self.options = device, options
        self.peers = {} if options.no_peers else PEERS

    def measure(self, job, seconds, peers):
        return measure(self.device, self.options.threads, job, seconds * self.options.patience, peers)

    def against_peers(self, title, work, seconds):
        leads = []

        def rows():
            for name, job in work():
                if re.search(self.options.match, label := f"{name} {job.label}"):
                    times = self.measure(job, seconds, self.peers)
                    theirs = [times.get(peer) for peer in self.peers]
                    lead = min(filter(None, theirs)) / times["ours"] if any(theirs) else None
                    leads.append((lead, label))
                    ours = times["ours"], times.get("apart", times["ours"])
                    yield label, *ours, times["loop"], *theirs, f"{times['loop'] / times['ours']:.0%}", lead

        header = ["ms", "ours", "out of place", "loop", *self.peers, "of the loop", "× best peer"]
        print_table(title, header, rows())
        if compared := [row for row in leads if row[0]]:
            lost = [label for lead, label in compared if lead < 1]
            print(f"\nA peer is faster on {len(lost)} of {len(compared)} rows. {'; '.join(lost)}")

    def fuse(self):
        """Every convolution of ResNet-50, coefficients and biases included."""
        model = OPERATORS["fuse_batch_normalization"](epsilon=jobs.EPSILON, weights_format="OIHW")
        convolutions, launches, bodies, overwrites = [], [], [], []
        for shape in layers.resnet50_weights():
            parameters = jobs.vectors(shape[0], "mean", "var", "gamma", "beta")
            values = {"weights": jobs.noise(shape, DType.FLOAT32), **parameters}
            out = jobs.aligned(shape, DType.FLOAT32)
            launches.append(prepare(self.device, model, values, Layout.NCHW, out))
            launches[-1]()
            assert grade(out, model.reference(values, Layout.NCHW)["fused_weights"]).passed
            convolutions.append((values["weights"], parameters))
            bodies.append(body := jobs.aligned(shape, DType.FLOAT32))
            overwrites.append(prepare(self.device, model, {**values, "weights": body}, Layout.NCHW, body))

        def kernels():
            for launch in launches:
                launch()

        def whole(launches=launches):
            for (_, parameters), launch in zip(convolutions, launches, strict=True):
                model.coefficients(parameters, DType.FLOAT32), model.derive(parameters), launch()

        def in_place():
            """As a request runs, in the buffer that its weights came in."""
            for body, (weights, _) in zip(bodies, convolutions, strict=True):
                body[...] = weights
            start = time.perf_counter()
            whole(overwrites)
            return (time.perf_counter() - start) * 1e3

        contenders = {"ours": whole, "in place": in_place, "kernels": kernels}
        contenders |= loops([w.nbytes for w, _ in convolutions], in_place=False)
        if "PyTorch" in self.peers:
            import torch

            torch.set_num_threads(self.options.threads)
            tensors = [[torch.from_numpy(each) for each in (w, *p.values())] for w, p in convolutions]

            def pytorch():
                for weights, mean, var, gamma, beta in tensors:
                    torch.nn.utils.fusion.fuse_conv_bn_weights(weights, None, mean, var, jobs.EPSILON, gamma, beta)

            contenders["PyTorch"] = pytorch
        times = race(contenders, 2 * self.options.patience)
        peer = times.get("PyTorch")
        row = "ResNet-50", times["ours"], times["in place"], times["kernels"], times["loop"], peer
        ratios = (
            f"{times['loop'] / times['kernels']:.0%}",
            *(peer and peer / times[way] for way in ("ours", "in place")),
        )
        header = ["ms", "out of place", "in place", "kernels alone", "loop", "PyTorch", "kernels, of the loop"]
        print_table("Fuse", [*header, "× PyTorch", "in place, × PyTorch"], [row + ratios])

    def bandwidth(self):
        def rows():
            for power in range(12, 30, 2):
                positions = 2**power // 4 // 16
                shape = (max(1, positions // 4096), 16, min(positions, 4096) // 8, 8)
                row = [2**power]
                for job in jobs.batch_norm(shape, relu=True), jobs.lrn(shape, "cross_map", 0.75):
                    times = self.measure(job, 0.2, {})
                    row += [2 * 2**power / times[name] / 1e6 for name in ("ours", "loop")]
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
                    data, out = jobs.noise(job.stored_shape, job.dtype), jobs.aligned(job.stored_shape, job.dtype)
                    runs[factor] = prepare(self.device, job.model, {"input": data, **job.parameters}, job.layout, out)
                    tracemalloc.start()  # It sees all that a kernel uses, but for a fixed part of the stack.
                    runs[factor]()
                    peaks.append(tracemalloc.get_traced_memory()[1] / 1024)
                    tracemalloc.stop()
                times = race(runs, 0.5 * self.options.patience)
                yield name, out.nbytes / 1e7, times[1], times[10], times[10] / times[1], *peaks

        header = ["work", "MB", "ms", "ms at 10×", "ratio", "KiB beside the tensors", "KiB at 10×"]
        print_table("Ten times the size", header, rows())


SECTIONS = {
    "headline": partial(Bench.against_peers, title="Headline", work=headline, seconds=2),
    "batch-norm": partial(Bench.against_peers, title="Batch normalization, in place", work=batch_norm, seconds=0.1),
    "fuse": Bench.fuse,
    "lrn": partial(Bench.against_peers, title="Local response normalization, size 5", work=lrn, seconds=0.15),
    "statistics": partial(Bench.against_peers, title="Statistics from the input", work=statistics, seconds=0.3),
    "activations": partial(Bench.against_peers, title="Activations", work=activations, seconds=0.3),
    "bandwidth": Bench.bandwidth,
    "scaling": Bench.scaling,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--match", default="", help="only the rows that this regular expression finds")
    parser.add_argument("--threads", type=int, default=usable_processors())
    parser.add_argument("--patience", type=float, default=1, help="a factor on the time spent on each row")
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no section is named {', '.join(unknown)}")

    numba.set_num_threads(options.threads)
    (adapter,) = discover("cpu", options.threads)
    packages = {"Numba": "numba", "OpenVINO": "openvino", "ONNX Runtime": "onnxruntime", "PyTorch": "torch"}
    versions = ", ".join(f"{name} {version(packages[name])}" for name in ("Numba", *PEERS))
    print(f"## CPU kernels\n\n{adapter.name}, {adapter.details['vectors']}, {options.threads} threads. {versions}.")
    bench = Bench(adapter.open(), options)
    for section in options.sections or SECTIONS:
        SECTIONS[section](bench)


if __name__ == "__main__":
    main()

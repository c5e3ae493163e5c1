"""Folding against five public ONNX optimizers: python -m benchmarks.fold [cases] [resnet] [growth] [TOOL ...]

The cases are this project's own, and were chosen to be hard. Each tool runs with its defaults, from file to file.
"""

import argparse
import multiprocessing
import os
import re
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from benchmarks.arguments import chosen, parse
from benchmarks.timing import interleave, print_table
from tests.models.fold.onnx.cases import CASES
from tests.models.onnx.models import NORM, Net, count, error_between, network, onnx, onnxruntime


def normserve(source, target):
    from normserve.models.fold import FOLD, FoldOptions

    FOLD.run(source, target, FoldOptions(no_verify=True))


def onnxscript(source, target):
    import onnx_ir
    from onnxscript.optimizer import optimize

    onnx_ir.save(optimize(onnx_ir.load(source)), target)


def onnxslim(source, target):
    from onnxslim import slim

    onnx.save(slim(onnx.load(source)), target)


def onnxsim(source, target):
    from onnxsim import simplify

    onnx.save(simplify(onnx.load(source))[0], target)


def onnxoptimizer(source, target):
    from onnxoptimizer import optimize

    onnx.save(optimize(onnx.load(source)), target)


def runtime(source, target):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = target
    onnxruntime.InferenceSession(source, options)


TOOLS = {tool.__name__: tool for tool in (normserve, onnxscript, onnxslim, onnxsim, onnxoptimizer)}
TOOLS = {name: tool for name, tool in (TOOLS | {"onnxruntime": runtime}).items() if find_spec(name)}


def silence():
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)


def worker():
    """A fresh process: a tool may crash, and its peak memory must be its own."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), silence)


def judge(tool, name, folder):
    case, source, target = CASES[name], f"{folder}/case.onnx", f"{folder}/folded.onnx"
    original = case.model()
    onnx.save(original, source)
    try:
        TOOLS[tool](source, target)
        folded = onnx.load(target)
        error = error_between(original, folded, case.spread)
    except Exception:
        return "failed"
    if error > max(case.tolerance, 1e-4):
        return "wrong"
    return "ideal" if count(folded, NORM) <= case.left else "short"


def cases(folder):
    def row(tool):
        verdicts, pool = Counter(), worker()
        for name in CASES:
            try:
                verdicts[pool.submit(judge, tool, name, folder).result()] += 1
            except BrokenProcessPool:
                verdicts["failed"] += 1
                pool = worker()
        pool.shutdown()
        return tool, *(verdicts[verdict] for verdict in ("ideal", "short", "wrong", "failed"))

    header = ["Tool", "Folds all it can", "Leaves some", "Wrong numbers", "No model that runs"]
    print_table(f"The project's own {len(CASES)} hard cases", header, map(row, TOOLS))


def peak_growth(tool, warm_up, source, target):
    """In bytes, beyond what the tool holds once it has folded a tiny model."""

    def status(field):
        return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    TOOLS[tool](warm_up, target)
    before = status("VmRSS")
    TOOLS[tool](source, target)
    return status("VmHWM") - before


def resnet(folder):
    source, tiny, target = (f"{folder}/{name}.onnx" for name in ("resnet50", "tiny", "folded"))
    onnx.save(network("resnet50"), source)
    onnx.save(CASES["conv_opset_9"].model(), tiny)
    with worker() as pool:
        contenders = {name: partial(tool, source, target) for name, tool in TOOLS.items()}
        times = pool.submit(interleave, contenders, seconds=0, min_rounds=3).result()

    def row(tool):
        with worker() as pool:
            growth = pool.submit(peak_growth, tool, tiny, source, target).result()
        left = count(onnx.load(target), NORM)
        return tool, left, times[tool], times[tool] / times["normserve"], growth / os.path.getsize(source)

    header = ["Tool", "Batch norms left", "ms", "× normserve's time", "Peak memory growth, × the model"]
    print_table("ResNet-50, unverified", header, map(row, TOOLS))


def growth(folder):
    from normserve.models.fold import FOLD, FoldOptions

    def seconds(**options):
        """Of the processor, with the children's, so that a busy machine does not bend the line."""
        start = sum(os.times()[:4])
        report = FOLD.run(f"{folder}/tower.onnx", f"{folder}/folded.onnx", FoldOptions(**options))
        assert options or report.verified == "model"
        return sum(os.times()[:4]) - start

    def row(nodes):
        net = Net()
        y, near_one = net.input(1, 4, 5, 5), net.floats([1.1, 0.9, 1, 0.8])
        for index in range(nodes // 7 * 2):
            y = net.Conv(y, net.normal(4, 4, 1, 1) / 4)
            if index % 2:
                y = net.Tanh(net.bn(y, 4, gamma=near_one))
            else:
                y = net.Tanh(net.Add(net.Mul(y, near_one.reshape(4, 1, 1)), net.normal(4, 1, 1)))
        onnx.save(net.model(y), f"{folder}/tower.onnx")
        unchecked, checked = seconds(no_verify=True), seconds()
        return nodes, unchecked, checked, checked * 1e3 / nodes

    header = ["Nodes", "Seconds, unchecked", "Seconds, checked", "ms a node, checked"]
    print_table("Time against the size of the graph", header, map(row, (2000, 6000, 20_000)))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (cases, resnet, growth)}
    given = parse(argparse.ArgumentParser(description=__doc__), [*parts, *TOOLS])
    TOOLS = {name: TOOLS[name] for name in ("normserve", *chosen(given, TOOLS))}
    with tempfile.TemporaryDirectory() as scratch:
        for part in chosen(given, parts):
            parts[part](scratch)

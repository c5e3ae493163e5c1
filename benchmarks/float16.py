"""Inspect and repair on published language models: python -m benchmarks.float16 [--folder FOLDER] [TABLE|MODEL ...]

The tables are accuracy, cost and size. Exports are kept in FOLDER, and take about 3 GB. A repair sees one sentence,
and is judged on three other texts by the tests' own strict float16, which shares no code with the product's.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np

from benchmarks.arguments import chosen, parse
from benchmarks.language_models import CHECKPOINTS, SPELLINGS, TEXTS, export
from benchmarks.timing import interleave, print_table
from tests.models.float16.strict import Arithmetic, worst_row
from tests.models.norms.spellings import Spelling
from tests.models.onnx.models import Net, onnx, onnxruntime

TOKENS = 128


def command(scratch, *arguments):
    """The report of a normserve command, its seconds, and the most memory that one of its processes held."""
    report, start = scratch / "report.json", time.perf_counter()
    program = [sys.executable, "-c", "from normserve.cli import main; main()", *arguments, "--report", report]
    _, status, usage = os.wait4(subprocess.Popen(program, stdout=subprocess.DEVNULL).pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 1):
        sys.exit(f"normserve {arguments[0]} failed")
    return json.loads(report.read_text()), time.perf_counter() - start, usage.ru_maxrss * 1024


def sample(path, index):
    return path.with_name(f"{path.name.partition('.')[0]}.{index}.npz")


@cache
def repaired(path, scratch):
    """The new model's path and the report."""
    new = scratch / path.name
    return new, command(scratch, "repair", path, "-o", new, "--sample", sample(path, 0))[0]


def optimized_session(path, saved_as=None):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.optimized_model_filepath = str(saved_as or "")
    return onnxruntime.InferenceSession(path, options)


def accuracy(path, scratch):
    new, report = repaired(path, scratch)
    feeds = [dict(np.load(sample(path, index))) for index in range(1, len(TEXTS))]
    expected = [run(**feed)[0] for run in [Arithmetic(onnx.load(path), strict=False)] for feed in feeds]

    def error(run):
        return float(max(worst_row(run(**feed)[0], right) for feed, right in zip(feeds, expected, strict=True)))

    verdicts = Counter(norm["float16"] for norm in report["norms"])
    counts = len(report["norms"]), verdicts["overflows"], sum(norm["repaired"] for norm in report["norms"])
    runs = (path, True), (new, True), (new, False)
    return *counts, *(error(Arithmetic(onnx.load(file), strict)) for file, strict in runs)


def cost(path, scratch):
    new, _ = repaired(path, scratch)
    optimized = scratch / "optimized.onnx"
    sessions = {"old": optimized_session(path), "new": optimized_session(new, optimized)}
    feed = {name: np.resize(array, (1, TOKENS)) for name, array in np.load(sample(path, 1)).items()}

    def milliseconds(session):
        start = time.thread_time()
        session.run(None, feed)
        return (time.thread_time() - start) * 1e3

    times = interleave({name: partial(milliseconds, session) for name, session in sessions.items()}, min_rounds=15)
    moved = worst_row(sessions["new"].run(None, feed)[0], sessions["old"].run(None, feed)[0])
    sessions.clear()
    # Only the product can read the runtime's fused operators in strict float16.
    report = command(scratch, "inspect", optimized, "--sample", sample(path, 1))[0]
    return times["old"], f"{times['new'] / times['old'] - 1:+.1%}", float(moved), report["float16_error"]


def past_2_gib(scratch, layers=36, width=4096):
    """A residual stack with its weights in external data, whose norms overflow, and a sample."""
    n, path = Net(), scratch / "large.onnx"
    x, weights = n.input(1, 16, width, name="x"), n.normal(width, width) / np.float32(np.sqrt(width))
    with (scratch / "large.onnx.data").open("wb") as file:
        for layer in range(layers):
            tensor = onnx.TensorProto(name=f"w{layer}", data_type=onnx.TensorProto.FLOAT, dims=weights.shape)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in {"location": "large.onnx.data", "offset": file.tell(), "length": weights.nbytes}.items():
                tensor.external_data.add(key=key, value=str(value))
            np.roll(weights, layer, axis=0).tofile(file)
            n.initializers.append(tensor)
            x = n.Add(x, n.MatMul(Spelling().write(n, x, (1, 16, width)), tensor.name))
    path.write_bytes(n.model(x).SerializeToString())
    np.savez(sample(path, 0), x=n.normal(1, 16, width) * 200)
    return path


def size(folder, scratch):
    with ProcessPoolExecutor(1) as apart:  # A child's peak memory counts that of its parent, which must stay small.
        bert = apart.submit(export, "bert", "nodes", folder).result()
    for path in (bert, past_2_gib(scratch)):
        nbytes = sum(each.stat().st_size for each in path.parent.glob(f"{path.name}*"))
        for job, *output in (("inspect",), ("repair", "-o", scratch / "repaired.onnx")):
            report, seconds, memory = command(scratch, job, path, *output, "--sample", sample(path, 0))
            error = report.get("float16_error_after", report["float16_error"])
            yield path.stem, nbytes / 1e6, job, seconds, memory / nbytes, error


TABLES = {
    "accuracy": (
        accuracy,
        "The worst token's relative error",
        ("Norms", "Overflow", "Repaired", "Strict float16, before", "After", "Float32, after"),
    ),
    "cost": (
        cost,
        f"In ONNX Runtime with all optimizations, on {TOKENS} tokens and one thread",
        ("CPU ms", "The repair adds", "Float32 error", "Strict float16 error of the optimized graph"),
    ),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build/models"))
    options = parse(parser, [*TABLES, "size", *CHECKPOINTS])
    options.folder.mkdir(parents=True, exist_ok=True)
    tables, models = chosen(options, [*TABLES, "size"]), chosen(options, CHECKPOINTS)
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        scratch = Path(name)
        if "size" in tables:  # first, while this process is small
            header = "Model", "MB", "Command", "Seconds", "Peak memory / size", "Strict float16 error"
            print_table("Time and memory", header, size(options.folder, scratch))
        for measure, title, header in (TABLES[table] for table in tables if table in TABLES):
            paths = (export(model, spelling, options.folder) for model in models for spelling in SPELLINGS)
            print_table(title, ("Model", *header), ((path.stem, *measure(path, scratch)) for path in paths))


if __name__ == "__main__":
    main()

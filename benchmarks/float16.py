"""Inspect and repair on published models: python -m benchmarks.float16 [--folder FOLDER] [TABLE|MODEL|TARGET ...]

The tables are accuracy, decoder, image, cost and size. Exports are kept in FOLDER, and take about 3 GB. A repair sees
one sentence. Its result is measured on that sentence and on three other texts by float16_runtimes.py, which shares no
code with the product. The first three tables need the extras webgpu and qnn, and the decoder needs onnxruntime-genai.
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
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.arguments import chosen, parse
from benchmarks.float16_runtimes import PLUGINS, onnx, onnxruntime, run, worst_row
from benchmarks.language_models import CHECKPOINTS, SPELLINGS, TEXTS, export, samples
from benchmarks.published_models import page, resnet
from benchmarks.timing import interleave, print_table
from tests.models.norms.spellings import Spelling
from tests.models.onnx.models import Net

TOKENS = 128
MODELS = ("flan-t5", "smollm2", "distilgpt2")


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


def accuracy(path, target, scratch):
    """What one command reports, and what the float16 files before and after it really give."""
    plain, new = scratch / "plain.onnx", scratch / "new.onnx"
    convert = "repair", path, "--sample", sample(path, 0), "--dtype", "float16"
    report = command(scratch, *convert, "-o", new, "--target", target)[0]
    nothing = [f"--exclude={norm['name']}" for norm in report["norms"]]
    command(scratch, *convert, "-o", plain, "--no-verify", *nothing)
    feeds = [dict(np.load(sample(path, index))) for index in range(len(TEXTS))]
    expected = [run("cpu", path, feed) for feed in feeds]
    before = worst_row(run(target, plain, feeds[0]), expected[0])
    after = [worst_row(run(target, new, feed), right) for feed, right in zip(feeds, expected, strict=True)]
    repaired = f"{sum(norm['repaired'] for norm in report['norms'])} of {len(report['norms'])}"
    reported = report["float16_error"], report["float16_error_after"]
    return path.stem, runtime(report), repaired, *reported, before, after[0], max(after[1:]), report["error_source"]


def runtime(report):
    [target] = report["targets"]
    return f"{target['name']} {target['version']}" + ", emulated" * bool(target["emulated"])


def decoder(folder, scratch):
    """SmolLM2 as people ship it: 4-bit weights, float16, fused operators and a KV cache."""
    path, new, tokens = folder / "q4" / "model.onnx", scratch / "q4.onnx", samples("smollm2")[0]
    if not path.exists():
        builder = "onnxruntime_genai.models.builder", "-m", CHECKPOINTS["smollm2"], "-p", "int4", "-e", "webgpu"
        places = "-o", path.parent, "-c", scratch, "--extra_options", "hf_token=false"
        subprocess.run([sys.executable, "-m", *builder, *places], check=True, stdout=sys.stderr)
    np.savez(scratch / "tokens.npz", **tokens)
    inputs = onnx.load(path, load_external_data=False).graph.input
    feed = {each.name: np.zeros((1, 3, 0, 64)) for each in inputs} | tokens
    expected = run("cpu", path, feed)
    for target in ([], ["--target", "webgpu"]):
        report = command(scratch, "repair", path, "-o", new, "--sample", scratch / "tokens.npz", *target)[0]
        kinds = Counter(node.op_type for node in onnx.load(new, load_external_data=False).graph.node)
        fused = sum(count for kind, count in kinds.items() if kind.endswith("Normalization"))
        counts = sum(norm["repaired"] for norm in report["norms"]), f"{fused} of {len(report['norms'])}"
        errors = (worst_row(run("webgpu", each, feed), expected) for each in (path, new))
        yield runtime(report) if target else "none", *counts, report["float16_error_after"], *errors


def image(folder, scratch):
    """ResNet-50, from its float32 export to a float16 file that takes raw pixels."""
    path, folded, new = resnet(False)(folder), scratch / "folded.onnx", scratch / "resnet.onnx"
    pixels, mean, std = page(224, 224)[None].transpose(0, 3, 1, 2), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    np.save(scratch / "pixels.npy", pixels)
    statistics = "--input-mean", ",".join(map(str, mean)), "--input-std", ",".join(map(str, std))
    command(scratch, "fold", path, "-o", folded, *statistics, "--input-rescale", "1/255", "--input-dtype", "uint8")
    options = "--sample", scratch / "pixels.npy", "--dtype", "float16", "--target", "webgpu"
    report = command(scratch, "repair", folded, "-o", new, *options)[0]
    normalized = (pixels / 255 - np.reshape(mean, (3, 1, 1))) / np.reshape(std, (3, 1, 1))
    expected = run("cpu", path, {"pixel_values": normalized})
    actual = run("webgpu", new, {"pixel_values": pixels}, fall_back=False)
    classes = int(expected.argmax()), int(actual.argmax())
    yield runtime(report), *classes, report["float16_error_after"], worst_row(actual, expected)


def optimized_session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(path, options)


def cost(path, scratch):
    new = scratch / "new.onnx"
    command(scratch, "repair", path, "-o", new, "--sample", sample(path, 0))
    sessions = {"old": optimized_session(path), "new": optimized_session(new)}
    feed = {name: np.resize(array, (1, TOKENS)) for name, array in np.load(sample(path, 1)).items()}

    def milliseconds(session):
        start = time.thread_time()
        session.run(None, feed)
        return (time.thread_time() - start) * 1e3

    times = interleave({name: partial(milliseconds, session) for name, session in sessions.items()}, min_rounds=15)
    moved = worst_row(sessions["new"].run(None, feed)[0], sessions["old"].run(None, feed)[0])
    return path.stem, times["old"], f"{times['new'] / times['old'] - 1:+.1%}", moved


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
        for job in ("inspect", "repair", "repair --dtype float16"):
            output = [] if job == "inspect" else ["-o", scratch / "repaired.onnx"]
            report, seconds, memory = command(scratch, *job.split(), path, *output, "--sample", sample(path, 0))
            error = report.get("float16_error_after", report["float16_error"])
            yield path.stem, nbytes / 1e6, job, seconds, memory / nbytes, error


TABLES = ("size", "accuracy", "decoder", "image", "cost")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build/models"))
    options = parse(parser, [*TABLES, *CHECKPOINTS, *PLUGINS])
    folder, tables = options.folder, chosen(options, TABLES)
    models = [name for name in CHECKPOINTS if name in options.sections] or MODELS
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as name:
        scratch = Path(name)
        if "size" in tables:  # first, while this process is small
            header = "Model", "MB", "Command", "Seconds", "Peak memory / size", "Strict float16 error"
            print_table("Time and memory", header, size(folder, scratch))
        if "accuracy" in tables:
            header = (
                "Model",
                "Target",
                "Repaired",
                "Reported before",
                "Reported after",
                "Measured before",
                "Measured after",
                "On other texts",
                "The error enters at",
            )
            paths = (export(model, "nodes", folder) for model in models)
            rows = (accuracy(path, target, scratch) for path in paths for target in chosen(options, PLUGINS))
            print_table("The worst token's relative error", header, rows)
        if "decoder" in tables:
            header = "Target", "Repaired", "Still fused", "Reported after", "On WebGPU before", "On WebGPU after"
            print_table(
                "SmolLM2 with 4-bit weights: the worst error of a token's logits", header, decoder(folder, scratch)
            )
        if "image" in tables:
            header = "Target", "Class in float32", "Class in float16", "Reported error", "Measured error"
            print_table("ResNet-50, with no node on the CPU", header, image(folder, scratch))
        if "cost" in tables:
            title = f"In ONNX Runtime with all optimizations, on {TOKENS} tokens and one thread"
            rows = (cost(export(model, each, folder), scratch) for model in models for each in SPELLINGS)
            print_table(title, ("Model", "CPU ms", "The repair adds", "Float32 error"), rows)


if __name__ == "__main__":
    main()

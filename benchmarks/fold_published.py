"""Folds published models with the command: python -m benchmarks.fold_published [--folder FOLDER] [TABLE ...]

It imports nothing of normserve, and judges each result with ONNX's checker and ONNX Runtime on real inputs.
FOLDER keeps the downloads, about 500 MB, for the next run. The exit code is 1 if any result is refused or wrong.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime

from benchmarks import published_models as published
from benchmarks.arguments import chosen, parse
from benchmarks.timing import interleave, print_table

failures = []


def judge(name, passed):
    if not passed:
        failures.append(name)
    return "yes" if passed else "NO"


def fold(source, scratch, *flags):
    """The folded model's path and the report, or None and the refusal."""
    target, report = scratch / "folded.onnx", scratch / "report.json"
    command = [sys.executable, "-m", "normserve", "fold", source, "-o", target, "--report", report, *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    return (None, done.stderr.strip()) if done.returncode else (target, json.loads(report.read_text()))


def runner(path, inputs, optimized=False):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    feed = {each.name: array for each, array in zip(session.get_inputs(), inputs, strict=True)}
    return partial(session.run, None, feed)


def with_logits(path):
    """The model with the input of its last Softmax as an output too, since a confident one would hide a difference."""
    model = onnx.load(path)
    logits = [node.input[0] for node in model.graph.node if node.op_type == "Softmax"]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in logits[-1:])
    return model.SerializeToString()


def error(expected, actual):
    """The largest difference over the largest value, in the worst output."""
    worst = 0.0
    for pair in zip(expected, actual, strict=True):
        old, new = (np.float64([list(row.values()) for row in a] if isinstance(a, list) else a) for a in pair)
        same_kind = old.shape == new.shape and np.isfinite(new).all()
        worst = max(worst, float(np.abs(new - old).max() / (np.abs(old).max() or 1)) if same_kind else np.inf)
    return worst


def operators(path):
    graphs = [onnx.load(path, load_external_data=False).graph]
    for graph in graphs:
        graphs += [each.g for node in graph.node for each in node.attribute if each.HasField("g")]
    return [node.op_type for graph in graphs for node in graph.node if node.op_type != "Constant"]


def is_valid(path):
    try:
        onnx.checker.check_model(path.resolve(), full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


def table(folder, scratch):
    def row(model):
        source, inputs = model.fetch(folder), model.inputs()
        target, report = fold(source, scratch)
        if target is None:
            return model.name, model.exporter, *[None] * 5, f"{judge(model.name, False)}: {report}"
        before, after = operators(source), operators(target)
        off = error(*(runner(with_logits(path), inputs)() for path in (source, target)))
        right = off <= model.bar and (is_valid(target) or not is_valid(source))
        norms = " → ".join(str(each.count("BatchNormalization")) for each in (before, after))
        chains = sum(chain["folded"] for chain in report["chains"])
        nodes, verified = f"{len(before)} → {len(after)}", report["verified"]
        return (
            model.name,
            model.exporter,
            norms,
            chains,
            nodes,
            verified,
            f"{off:.0e}" if off else 0,
            judge(model.name, right),
        )

    header = ["Model", "Exporter", "Batch norms", "Chains folded", "Nodes but Constants", "Verified", "Error", "Right"]
    print_table("Published models, folded with no flag", header, map(row, published.MODELS))


def text(folder, scratch):
    def chains_after_conv(path):
        nodes = onnx.load(path).graph.node
        makers = {name: node.op_type for node in nodes for name in node.output}
        return sum(
            node.op_type == "Mul"
            and "Conv" in (kinds := [makers.get(n) for n in node.input])
            and ("Constant" in kinds or None in kinds)
            for node in nodes
        )

    def found(scores, source):
        return np.flatnonzero(scores > 0.3).tolist()

    def read(scores, source):
        [alphabet] = (each.value for each in onnx.load(source).metadata_props if each.key == "character")
        symbols, best = ["", *alphabet.splitlines(), " "], scores[0].argmax(axis=-1)
        return "".join(symbols[index] for index in best[np.diff(best, prepend=-1) != 0])

    def row(model, decode):
        source, inputs = model.fetch(folder), model.inputs()
        target, _ = fold(source, scratch)
        old, new = (decode(runner(path, inputs)()[0], source) for path in (source, target))
        chains = f"{chains_after_conv(source)} → {chains_after_conv(target)}"
        return (
            model.name,
            chains,
            new if decode is read else f"{len(new):,} pixels of text",
            judge(model.name, old and old == new),
        )

    rows = [row(published.DETECTOR, found), row(published.RECOGNIZER, read)]
    print_table("PP-OCRv4 on an image of text", ["Model", "Chains after a Conv", "Result", "Same as before"], rows)


def camera(folder, scratch):
    import torch
    from huggingface_hub import hf_hub_download
    from transformers import ConvNextImageProcessorPil, ResNetForImageClassification

    pixels = published.page(224, 224)
    processor = ConvNextImageProcessorPil.from_pretrained(published.RESNET)
    with torch.no_grad():
        model = ResNetForImageClassification.from_pretrained(published.RESNET).eval()
        expected = model(**processor(pixels, do_resize=False, return_tensors="pt")).logits.numpy()
    flags = ["--preprocessor-config", hf_hub_download(published.RESNET, "preprocessor_config.json")]
    flags += ["--input-dtype", "uint8", "--input-layout", "NHWC", "--reverse-channels"]

    def row(dynamo):
        target, _ = fold(published.resnet(dynamo)(folder), scratch, *flags)
        [logits] = runner(target, [pixels[None, ..., ::-1].copy()])()
        kinds, off = operators(target), float(np.abs(logits - expected).max())
        ahead = [kind for kind in kinds[: kinds.index("Conv")] if kind != "Identity"]
        right = off <= 1e-4 and kinds.count("Sub") == 1 and is_valid(target)
        return "torch.export" if dynamo else "TorchScript", ", ".join(ahead), f"{off:.0e}", judge("camera", right)

    header = ["Exporter", "Before the first Conv", "Largest difference from transformers' logits", "Right"]
    print_table("ResNet-50 on uint8 NHWC BGR pixels", header, map(row, (True, False)))


def speed(folder, scratch):
    def row(model):
        source, inputs = model.fetch(folder), model.inputs()
        paths = {"before": source, "after": fold(source, scratch, "--no-verify")[0]}
        times = [
            interleave({name: runner(path, inputs, optimized) for name, path in paths.items()}, seconds=2)
            for optimized in (True, False)
        ]
        return model.name, *(f"{each['after'] / each['before']:.2f}" for each in times)

    header = ["Model", "Optimizations on", "Off"]
    print_table(
        "Time after the fold over time before, in ONNX Runtime on one thread", header, map(row, published.MODELS[:4])
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (table, text, camera, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build/models"))
    given = parse(parser, parts)
    given.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        for part in chosen(given, parts):
            parts[part](given.folder, Path(temporary))
    sys.exit(f"Refused or wrong: {', '.join(failures)}" if failures else 0)

"""Inspects and repairs a model that is in memory, in this process, and holds a repair to its bounds."""

import tempfile
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from normserve.models.float16 import INSPECT, REPAIR
from tests.models.float16.strict import Arithmetic, worst_row

INSPECT_HERE, REPAIR_HERE = replace(INSPECT, isolated=False), replace(REPAIR, isolated=False)


@contextmanager
def saved(model, samples):
    """The model's path and those of its samples. A bare array is the model's only input."""
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, source := Path(folder, "in.onnx"))
        paths = [Path(folder, f"{index}.npz") for index in range(len(samples))]
        for path, sample in zip(paths, samples, strict=True):
            np.savez(path, **(sample if isinstance(sample, dict) else {model.graph.input[0].name: sample}))
        yield source, paths


def inspect(model, *samples):
    with saved(model, samples) as (source, paths):
        return INSPECT_HERE.run(source, None, INSPECT.options(sample=paths))


def repair(model, *samples, **options):
    """The new model and the report. The new model must have the old one's interface, and be as valid."""
    with saved(model, samples) as (source, paths):
        target = source.with_name("out.onnx")
        report = REPAIR_HERE.run(source, target, REPAIR.options(sample=paths, **options))
        if report.failure:
            raise report.refusal(REPAIR.options())
        new = onnx.load(target)
    assert interface(new) == interface(model)
    valid = False
    with suppress(onnx.checker.ValidationError):  # ONNX Runtime has operators in ONNX's domain that ONNX lacks
        onnx.checker.check_model(model)
        valid = True
    if valid and not any(node.op_type.endswith("LayerNormalization") for node in model.graph.node if node.domain):
        onnx.checker.check_model(new, full_check=True)
    return new, report


def interface(model):
    inputs = [each for each in model.graph.input if model.ir_version >= 4]
    opsets = [(each.domain, each.version) for each in model.opset_import]
    return inputs, list(model.graph.output), opsets, model.ir_version, list(model.metadata_props)


def rows(shape, scale=1.0, seed=0, dtype=np.float32):
    """Numbers that float16 holds exactly, so that rounding the input is no part of an error."""
    values = np.random.default_rng(seed).standard_normal(shape) * scale
    return np.clip(values, -60_000, 60_000).astype(np.float16).astype(dtype)


def far_rows(shape, scale):
    """Inputs that a repair did not see, by name."""
    spike = rows(shape, seed=2)
    spike[(0,) * len(shape)], spike[(-1,) * len(shape)] = 30_000, -30_000
    return {
        "like the sample": rows(shape, scale, 1),
        "20 times larger": rows(shape, 20 * scale, 3),
        "ordinary": rows(shape, 1, 4),
        "small": rows(shape, 1e-2, 5),
        "tiny": rows(shape, 1e-4, 6),
        "one value of 30,000": spike,
        "zeros": np.zeros(shape, np.float32),
    }


def assert_within_bounds(old, new, inputs, axes=(-1,), float32_bound=1e-4, **other_inputs):
    """The bound in float16 is twice as wide for tiny rows, where subnormal results are flushed to zero."""
    reference, wide, strict = Arithmetic(old, False), Arithmetic(new, False), Arithmetic(new, True)
    for name, x in inputs.items():
        outputs = (run(x=x, **other_inputs) for run in (reference, wide, strict))
        for expected, in_float32, in_float16 in zip(*outputs, strict=True):
            assert np.isfinite(expected).all(), name
            assert worst_row(in_float32, expected, axes, least=1e-3) <= float32_bound, name
            assert worst_row(in_float16, expected, axes, least=1e-3) <= (2e-2 if name == "tiny" else 1e-2), name

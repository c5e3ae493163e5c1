"""A seeded grid of norms on WebGPU and on Qualcomm's HTP, before and after a repair that knew of neither."""

import functools

import numpy as np
import pytest

from tests.models.float16.grid import TINY, WIDTHS, exact_outputs, faults, feed_of, grid_model, in_float16, row_errors
from tests.models.float16.jobs import repair
from tests.models.float16.real_runtimes import PLUGINS, needs, on
from tests.models.float16.strict import Arithmetic
from tests.models.onnx.models import all_nodes, onnx

pytestmark = pytest.mark.slow
GRID = [*((width, 0) for width in WIDTHS), (72, 1), (576, 1), (1280, 1), (96, 2), (896, 2), (4096, 2)]
"""The width and the seed of each model. With the seed 2, the model is in float16 before it is repaired."""


@functools.cache
def repaired(width, seed):
    old, names, rows = grid_model(width, seed, np.float16 if seed == 2 else np.float32)
    new, report = repair(old, feed_of(old, [rows["noise of 700"]] * len(rows)))
    assert report.passed
    assert [norm.repaired for norm in report.norms] == [True] * len(names)
    return old, new, names, rows


def errors(width, seed, run):
    """The error of each kind of row in each norm. `run` takes the two models and their inputs, and gives outputs."""
    old, new, names, rows = repaired(width, seed)
    feed = feed_of(old, rows.values())
    outputs = zip(names, run(old, new, feed), exact_outputs(old, feed), strict=True)
    return {(name, row): e for name, *pair in outputs for row, e in zip(rows, row_errors(*pair), strict=True)}


def above(limit, found):
    return {key: error for key, error in found.items() if error > limit}


@pytest.mark.parametrize("runtime", PLUGINS)
@pytest.mark.parametrize(("width", "seed"), GRID)
def test_every_row_is_right_on_a_real_runtime(width, seed, runtime):
    needs(runtime)
    before = errors(width, seed, lambda old, new, feed: on(runtime, in_float16(old))(**feed))
    after = errors(width, seed, lambda old, new, feed: on(runtime, in_float16(new))(**feed))
    assert above(0.5, before), "the runtime must really compute in float16"
    assert faults(before, after) == {}


@pytest.mark.parametrize(("width", "seed"), [each for each in GRID if each[1] != 2])
def test_every_row_is_right_in_float32_and_in_the_worst_case(width, seed):
    assert above(1e-4, errors(width, seed, lambda old, new, feed: Arithmetic(new, False)(**feed))) == {}
    wrong = above(0.02, errors(width, seed, lambda old, new, feed: Arithmetic(new, True)(**feed)))
    # With so large an epsilon, an operator can stay one node and right in float32 only if tiny rows are not enlarged.
    limited = [(name, row) for name, row in wrong if name.endswith("Normalization, epsilon 0.001") and row in TINY]
    assert list(wrong) == limited


@pytest.mark.parametrize("width", WIDTHS)
def test_a_guard_keeps_to_the_limits_of_runtimes_and_converters(width):
    old, new, _, rows = repaired(width, 0)
    assert {node.op_type for node in all_nodes(new)}.isdisjoint({"Abs", "Min", "Neg"})
    assert max(np.abs(onnx.numpy_helper.to_array(each)).max() for each in new.graph.initializer) <= 10_000

    probed = onnx.ModelProto.FromString(new.SerializeToString())
    del probed.graph.output[:]
    divisors = {node.input[1] for node in new.graph.node if node.op_type == "Div"}
    sums = {node.output[0] for node in new.graph.node if node.op_type == "ReduceSum"}
    probed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in divisors | sums)
    for info, values in zip(probed.graph.output, Arithmetic(probed, False)(**feed_of(old, rows.values())), strict=True):
        low, high = (2**-14, 16_384) if info.name in divisors else (0, 65_504)
        assert low <= values.min() <= values.max() <= high, info.name

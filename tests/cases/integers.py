"""uint8 and int8 data, and outputs of another dtype than the data."""

from dataclasses import replace
from itertools import cycle, product
from math import inf, nan

import numpy as np

from normserve.tensors import Layout
from tests.cases.case import (
    ACTIVATIONS,
    BF16,
    F16,
    F32,
    I8,
    LAYER,
    U8,
    activation,
    batch_norm,
    given,
    statistical,
    uniform,
)
from tests.cases.statistics import with_rows

# fmt: off
SHAPES = [
    (1, 1), (37, 3), (3, 1, 7, 9), (2, 2, 5, 13), (2, 3, 17, 19), (1, 4, 33, 35), (3, 17, 3), (2, 67, 1, 5),
    (1, 3, 211, 223),
]
# fmt: on
QUANTIZATIONS = {U8: (0.03, 121), I8: (0.04, -9)}
PAIRS = [(U8, U8), (I8, I8), (U8, F32), (I8, F16), (F32, I8), (F16, U8), (F32, F16), (BF16, F32)]


def _between(case, dtype, output_dtype):
    """A case of float32 as one from `dtype` to `output_dtype`. A few results of an integer type are clamped."""
    case = case.quantized(dtype, *QUANTIZATIONS[dtype]) if dtype.is_integer else replace(case, dtype=dtype)
    return case.converting(output_dtype, *{U8: (0.02, 140), I8: (0.025, 7)}.get(output_dtype, ()))


def _every_element(rng, shape):
    return np.resize(np.arange(-128, 256), shape)


def _shapes():
    for pair, layout in product(PAIRS, Layout):
        for shape in SHAPES:
            yield _between(batch_norm("converted", shape, F32, layout), *pair)
    for pair, (count, length) in product([(I8, I8), (U8, F32), (F32, F16), (F16, U8)], [(7, 2), (3, 74), (2, 5002)]):
        for case in with_rows("converted", count, length):
            yield _between(case, *pair)
    for case in with_rows("converted", 1, 200_002):
        yield _between(case, I8, I8)
    yield _between(statistical("converted", LAYER, (67, 768)), I8, I8)
    yield _between(batch_norm("empty", (0, 3, 4, 5)), U8, I8)


def _activations():
    pairs, sizes = cycle(product((U8, I8), repeat=2)), cycle([1, 15, 385, 1031, 70_001])
    for function, pair, size in zip(ACTIVATIONS, pairs, sizes, strict=False):
        yield _between(activation("table", (size,), function, fill=uniform(-6, 6)), *pair)
    for dtype in (U8, I8):
        yield activation("every_element", (3, 131), "identity", dtype, fill=_every_element, tolerance=0)
        yield activation("every_element", (3, 131), "identity", dtype, fill=_every_element).converting(dtype, 1)
    yield _between(activation("dequantized", (5, 77), "gelu"), I8, F32)
    yield _between(batch_norm("fused-relu", (2, 3, 17, 19), activation="relu"), U8, U8)


def _rounding():
    """With a power of two as the scale nothing else rounds, so the result must be the definition's, bit for bit."""
    edges = [nan, inf, -inf, 1e30, -1e30, 2**31, -(2**31), 1e-30, -0.0, 0.24999, 0.25001]
    values = np.concatenate([np.arange(-1100, 1100) / 4, edges])
    shape, fill = given(values)
    for dtype, zero_point in ((U8, 0), (U8, 255), (U8, 101), (I8, -128), (I8, 0), (I8, 3)):
        case = activation(f"ties-zero_point{zero_point}", shape, "identity", fill=fill, tolerance=0)
        yield case.converting(dtype, 0.5, zero_point)


def _scales():
    for case in with_rows("constant", 3, 70, fill=uniform(1, 1)):
        yield _between(case, I8, I8)
    for scale in (1e-30, 1e30):  # The scale cancels in a statistic, but for epsilon.
        for case in with_rows(f"scale{scale}", 3, 70, fill=uniform(-100 * scale, 100 * scale)):
            yield case.quantized(U8, scale, 121)
    # Epsilon is the whole divisor, and past float32's range in steps. The output's scale makes the results count.
    for case in with_rows("only_epsilon", 3, 70, fill=uniform(-1e-34, 1e-34), slots=("gamma",), epsilon=1):
        yield case.quantized(I8, 1e-36).converting(I8, 2e-36)
    # A narrow range far from 0: the mean is thousands of steps away, and beta takes it back.
    vectors = {"mean": given([-300.0, 2]), "var": given([1.0, 1]), "beta": given([-300.0, 1])}
    yield _between(batch_norm("far_mean", (3, 2, 37), vectors=vectors, epsilon=0), I8, I8)


def cases():
    yield from _shapes()
    yield from _activations()
    yield from _rounding()
    yield from _scales()

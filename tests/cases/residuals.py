"""Batch, layer and RMS normalization of `input + residual`."""

from itertools import product
from math import inf, nan

from normserve.tensors import FLOATS, Layout
from tests.cases.case import BF16, F16, F32, I8, LAYER, RMS, batch_norm, normal, sprinkled, statistical, uniform

SHAPES = [(1, 1), (37, 3), (3, 1, 7, 9), (2, 2, 5, 13), (2, 3, 17, 19), (1, 4, 33, 35), (2, 67, 3), (1, 3, 211, 223)]
ROWS = [(1,), (5, 1), (9, 2), (7, 3), (131, 4), (3, 33), (5, 768), (3, 1031), (37, 4096), (3, 8209), (1, 200_003)]


def _each(label, dtype=F32, shape=(5, 77), **rest):
    yield batch_norm(label, (shape[0], 1, shape[1]), dtype, **rest)
    for operator in (LAYER, RMS):
        yield statistical(label, operator, shape, dtype, **rest)


def short_rows():
    """Rows of less than four vectors, of each length that GPU kernels take in vectors of another width."""
    for dtype, operator, width in [*product([F16], (LAYER, RMS), (5, 6, 12, 13, 31)), (BF16, RMS, 5), (F32, LAYER, 5)]:
        yield statistical("short", operator, (3, width), dtype).with_residual()


def cases():
    yield from short_rows()
    for dtype in FLOATS:
        for shape, layout in product(SHAPES, Layout):
            yield batch_norm("shape", shape, dtype, layout).with_residual()
        for shape, operator in product(ROWS, (LAYER, RMS)):
            yield statistical("shape", operator, shape, dtype).with_residual()
    for operator in (LAYER, RMS):
        yield statistical("axes", operator, (3, 5, 7), axis=1).with_residual()
        yield statistical("bare", operator, (5, 77), slots=()).with_residual()
        yield statistical("many_short_rows", operator, (70_001, 6), epsilon=1e-3).with_residual()
        for shape in ((5, 77), (1, 100_003)):
            yield statistical("huge", operator, shape, fill=normal(0, 1e30)).with_residual(normal(0, 1e30))
    # Rounding takes most of the input's digits, so normalizing the unrounded sum would be far off.
    for dtype in (F16, BF16):
        yield from (case.with_residual(uniform(200, 200)) for case in _each("rounded", dtype))
    for dtype in (F32, BF16):
        specials = _each("nan", dtype, (9, 77), fill=sprinkled([nan, inf, inf]))
        yield from (case.with_residual(sprinkled([1, -inf])) for case in specials)
    yield from (case.with_residual(sprinkled([6e4])) for case in _each("overflow", F16, fill=sprinkled([6e4])))
    yield from (case.with_residual() for case in _each("fused-relu", activation="relu"))
    yield from (case.with_residual().converting(BF16) for case in _each("narrowed"))
    yield from (case.with_residual().converting(I8, 0.03, 5) for case in _each("quantized", F16))
    yield from (case.with_residual() for case in _each("empty", shape=(0, 5)))

"""Instance, group, layer, RMS and L2 normalization."""

from itertools import cycle, product
from math import inf, nan

import numpy as np

from normserve.tensors import FLOATS, Layout
from tests.cases.case import (
    ACTIVATIONS,
    F16,
    F32,
    GROUP,
    INSTANCE,
    L2,
    LAYER,
    NCHW,
    NHWC,
    RMS,
    named,
    normal,
    sprinkled,
    statistical,
    uniform,
)

# fmt: off
INSTANCE_SHAPES = [
    (1, 1, 1), (2, 3, 1), (2, 1, 9), (3, 5, 7), (2, 8, 4, 4), (2, 17, 5, 13), (2, 3, 2, 3, 5), (2, 3, 2, 1, 3, 2),
    (1, 130, 7, 7), (2, 3, 67, 65),
]
GROUP_SHAPES = [  # with their groups
    ((3, 6), 2), ((2, 4, 1), 4), ((2, 6, 5), 1), ((2, 6, 5), 3), ((3, 15, 3, 7), 5), ((2, 32, 4, 4), 4),
    ((2, 6, 2, 1, 3, 2), 2), ((1, 320, 9, 9), 32), ((2, 4, 67, 65), 2), ((1, 2058, 3), 2),
]
AXIS_SHAPES = [  # with their axis
    ((1,), 0), ((7,), -1), ((5, 1), 1), ((9, 2), 1), ((7, 3), -1), ((5, 8), -1), ((3, 33), -1), ((5, 768), -1),
    ((3, 1031), 1), ((2, 4096), -1), ((3, 8209), -1), ((3, 5, 7), 0), ((3, 5, 7), 1), ((2, 67, 4, 8), -3),
    ((2, 3, 2, 3, 2, 5), 3),
]
# fmt: on


def with_rows(label, count, length, dtype=F32, **rest):
    """Each operator, in each layout that it has, taking `count` statistics over `length` elements each."""
    half = (1, 2 * count, length // 2)
    for layout in Layout:
        yield statistical(label, INSTANCE, (1, count, length), dtype, layout, **rest)
        yield statistical(label, GROUP, half, dtype, layout, groups=count, **rest)
    for operator in (LAYER, RMS, L2):
        yield statistical(label, operator, (count, length), dtype, **rest)
    yield statistical(label, L2, (length, count), dtype, axis=0, **rest)


def _first_is_outlier(rng, shape):
    values = rng.normal(size=shape)
    values.flat[0] = 1e4
    return values


def _ramp(rng, shape):
    """Blocks of a row differ in their means, which partial statistics must allow for when they are joined."""
    return np.linspace(-50, 100, np.prod(shape)).reshape(shape) + rng.normal(size=shape)


def _shapes():
    for dtype in FLOATS:
        for shape, layout in product(INSTANCE_SHAPES, Layout):
            yield statistical("shape", INSTANCE, shape, dtype, layout)
        for (shape, groups), layout in product(GROUP_SHAPES, Layout):
            yield statistical("shape", GROUP, shape, dtype, layout, groups=groups)
        for (shape, axis), operator in product(AXIS_SHAPES, (LAYER, RMS, L2)):
            yield statistical("shape", operator, shape, dtype, axis=axis)
        for operator in (LAYER, RMS, L2):  # the layout moves no axis
            yield statistical("shape", operator, (2, 3, 5, 7), dtype, NHWC, axis=1)
    for operator, attributes in {INSTANCE: {}, GROUP: {"groups": 2}, LAYER: {}, RMS: {}, L2: {}}.items():
        yield statistical("empty", operator, (0, 4, 5), **attributes)


def _values():
    for length in (50, 200_000):
        yield from with_rows("offset", 3, length, fill=normal(1e4), options={"tolerance": 1e-4})
        yield from with_rows("outlier", 2, length, fill=_first_is_outlier)
        yield from with_rows("ramp", 2, length, fill=_ramp)
    for length in (6, 20_002):
        for value in (0, 0.1, -12345.678):
            yield from with_rows(f"constant_{value}", 3, length, fill=uniform(value, value))
        yield from with_rows("plus_minus_300", 3, length, F16, fill=lambda rng, shape: rng.choice([-300, 300], shape))
        yield from with_rows("nan", 9, length, fill=sprinkled([nan, inf, -inf, nan]), activation="relu")
        yield from with_rows("infinity", 9, length, F16, fill=sprinkled([inf, -inf, inf]))
    yield from with_rows("zeros_without_epsilon", 3, 10, fill=uniform(0, 0), epsilon=0)
    yield from with_rows("tiny_without_epsilon", 3, 70, fill=normal(0, 1e-15), epsilon=0)
    yield from with_rows("below_epsilon", 3, 70, fill=normal(0, 0.01), epsilon=0.5)
    yield from with_rows("huge", 3, 70, fill=normal(0, 1e17))


def _activations():
    hosts = cycle([(LAYER, NCHW), (INSTANCE, NHWC), (RMS, NCHW), (INSTANCE, NCHW), (L2, NCHW)])
    for activation, (operator, layout) in zip(ACTIVATIONS, hosts, strict=False):
        label = f"fused-{named(activation)}"
        yield statistical(label, operator, (3, 5, 37), F32, layout, activation=activation)
    for layout in Layout:
        yield statistical("fused-swish", GROUP, (2, 320, 32, 32), F32, layout, groups=32, activation="swish")


def cases():
    yield from _shapes()
    yield from _values()
    yield from _activations()
    for slots in ((), ("gamma",), ("beta",)):
        yield from with_rows("_".join(["only", "input", *slots]), 5, 38, slots=slots)
    for dtype in (F32, F16):
        yield from with_rows("many_short_rows", 70_001, 6, dtype, fill=uniform(-2, 2), epsilon=1e-3)
    yield from with_rows("one_long_row", 1, 1_100_002)
    yield from with_rows("few_long_rows", 3, 140_002, F16)
